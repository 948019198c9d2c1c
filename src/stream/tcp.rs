//! A TCP connection. Where the close itself says "that was all", as it does for HTTP/1.0 and in a
//! tunnel, one that was not shut down on purpose is reset instead.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::io::poll_read_buf;

use super::{BATCH, pace};

/// What TLS asks for in a stream of full records. We then read several at once, which saves as
/// many acknowledgements as system calls.
const LARGE_RECORD: Range<usize> = 8 * 1024..20 * 1024;

pub struct Tcp {
    pub socket: TcpStream,
    /// Set while the peer would take an orderly close for the end of what it was sent.
    close_means_end: Option<Arc<AtomicBool>>,
    ahead: BytesMut,
}

impl Tcp {
    pub fn new(socket: TcpStream, close_means_end: Option<Arc<AtomicBool>>) -> Self {
        Self {
            socket,
            close_means_end,
            ahead: BytesMut::new(),
        }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if self
            .close_means_end
            .take()
            .is_some_and(|it| it.load(Relaxed))
        {
            let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, ahead, .. } = &mut *self;
        if ahead.is_empty() {
            if !LARGE_RECORD.contains(&buf.remaining()) {
                return Pin::new(socket)
                    .poll_read(cx, buf)
                    .map_ok(|()| pace::count_read());
            }
            ready!(socket.poll_read_ready(cx))?;
            let mut batch = BytesMut::with_capacity(BATCH);
            ready!(poll_read_buf(Pin::new(socket), cx, &mut batch))?;
            pace::count_read();
            *ahead = batch;
        }
        let (taken, _) = ahead.split_at(buf.remaining().min(ahead.len()));
        buf.put_slice(taken);
        ahead.advance(taken.len());
        if ahead.is_empty() {
            *ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match bufs {
            // `send` goes straight to the socket, and `writev` by way of the file system's layers.
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut self.socket).poll_write_vectored(cx, bufs),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_means_end = None;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
