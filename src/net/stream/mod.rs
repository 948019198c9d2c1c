//! The one byte-stream type, so that TCP and any layers of TLS share the code above them.

mod tcp;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

pub use tcp::Tcp;

/// The most that is read at once. More would save few system calls and fall out of the CPU's cache.
pub const BATCH: usize = 128 * 1024;

/// How much memory one transfer may fill while it waits for its reader. Large buffers are the
/// fastest, and a sandbox gets only so many, so that its memory is bounded and nothing is refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferSize {
    Large,
    Medium,
    Small,
}

impl BufferSize {
    /// The most that is read at once.
    pub fn batch(self) -> usize {
        match self {
            Self::Large => BATCH,
            Self::Medium => 16 * 1024,
            Self::Small => 8 * 1024,
        }
    }

    /// Lets TLS take a batch whole, with its framing.
    pub fn tls(self) -> usize {
        self.batch() + self.batch() / 4
    }

    /// How much of a body its sender may send before we ask for it: an HTTP/2 stream's window.
    pub fn window(self) -> u32 {
        match self {
            Self::Large => 512 * 1024,
            Self::Medium => 64 * 1024,
            Self::Small => 16 * 1024,
        }
    }
}

/// What may change about a connection after it has gone under other layers.
pub struct Controls {
    /// The peer would take an orderly close for the end of what it was sent.
    pub close_means_end: AtomicBool,
    batch: AtomicUsize,
}

impl Controls {
    pub fn new(buffers: BufferSize) -> Arc<Self> {
        Arc::new(Self {
            close_means_end: AtomicBool::new(false),
            batch: buffers.batch().into(),
        })
    }

    pub fn set_buffers(&self, buffers: BufferSize) {
        self.batch.store(buffers.batch(), Relaxed);
    }

    /// The most that is read at once.
    pub fn batch(&self) -> usize {
        self.batch.load(Relaxed)
    }
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

/// Waits for the first byte without taking it. `None` if the stream ends first.
pub async fn peek(mut stream: Stream) -> Option<(u8, Stream)> {
    let mut read = Vec::with_capacity(2048);
    stream.read_buf(&mut read).await.ok()?;
    Some((*read.first()?, rewind(&read, stream)))
}

/// Puts bytes that were read too early back in front of `stream`.
pub fn rewind(unread: &[u8], stream: Stream) -> Stream {
    if unread.is_empty() {
        return stream;
    }
    // A copy, so that a few bytes do not pin their reader's whole buffer.
    let unread = Bytes::copy_from_slice(unread);
    Box::new(Rewound { unread, stream })
}

struct Rewound {
    unread: Bytes,
    stream: Stream,
}

impl AsyncRead for Rewound {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(count));
        if self.unread.is_empty() {
            // An empty `Bytes` would still hold the allocation.
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Rewound {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
