//! A boxed byte stream, so that the same code serves plain TCP and any number of TLS layers.

mod tcp;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

pub use tcp::TcpConnection;

/// The largest read. A larger one would save few system calls and overflow the CPU's cache.
pub const BATCH: usize = 128 * 1024;

/// How much one transfer may buffer while it waits for its reader. Large buffers are the fastest. A
/// sandbox gets a limited number of them and then smaller ones, which bounds its memory without
/// refusing requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferSize {
    Large,
    Medium,
    Small,
}

impl BufferSize {
    /// The largest read.
    pub fn batch(self) -> usize {
        match self {
            Self::Large => BATCH,
            Self::Medium => 16 * 1024,
            Self::Small => 8 * 1024,
        }
    }

    /// The TLS send buffer's limit: one batch plus record overhead.
    pub fn tls_buffer_limit(self) -> usize {
        self.batch() + self.batch() / 4
    }

    /// The HTTP/2 stream window.
    pub fn stream_window(self) -> u32 {
        match self {
            Self::Large => 512 * 1024,
            Self::Medium => 64 * 1024,
            Self::Small => 16 * 1024,
        }
    }
}

/// Settings of a TCP connection that can still be changed once TLS and HTTP are layered on it.
pub struct StreamControls {
    /// The peer would take a FIN for the end of the message, so an abort must send a reset.
    pub reset_on_abort: AtomicBool,
    batch: AtomicUsize,
}

impl StreamControls {
    pub fn new(buffers: BufferSize) -> Arc<Self> {
        Arc::new(Self {
            reset_on_abort: AtomicBool::new(false),
            batch: buffers.batch().into(),
        })
    }

    pub fn set_buffers(&self, buffers: BufferSize) {
        self.batch.store(buffers.batch(), Relaxed);
    }

    pub fn batch(&self) -> usize {
        self.batch.load(Relaxed)
    }
}

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

pub type BoxedStream = Box<dyn ByteStream>;

/// Waits for the first byte without consuming it. Returns `None` if the stream ends first.
pub async fn peek(mut stream: BoxedStream) -> Option<(u8, BoxedStream)> {
    let mut read = Vec::with_capacity(2048);
    stream.read_buf(&mut read).await.ok()?;
    Some((*read.first()?, rewind(&read, stream)))
}

/// Puts bytes that were read too early back in front of `stream`.
pub fn rewind(unread: &[u8], stream: BoxedStream) -> BoxedStream {
    if unread.is_empty() {
        return stream;
    }
    // A copy, so that a few bytes do not pin their reader's whole buffer.
    let unread = Bytes::copy_from_slice(unread);
    Box::new(PrefixedStream { unread, stream })
}

struct PrefixedStream {
    unread: Bytes,
    stream: BoxedStream,
}

impl AsyncRead for PrefixedStream {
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

impl AsyncWrite for PrefixedStream {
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
