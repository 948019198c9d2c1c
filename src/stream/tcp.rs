//! A TCP connection. Where the close itself says "that was all", as it does for HTTP/1.0 and in a
//! tunnel, one that was not shut down on purpose is reset instead.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

pub struct Tcp {
    pub socket: TcpStream,
    /// Set while the peer would take an orderly close for the end of what it was sent.
    close_means_end: Option<Arc<AtomicBool>>,
}

impl Tcp {
    pub fn new(socket: TcpStream, close_means_end: Option<Arc<AtomicBool>>) -> Self {
        Self {
            socket,
            close_means_end,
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
        Pin::new(&mut self.socket).poll_read(cx, buf)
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
