//! A TCP connection with read-ahead. Where a close marks the end of the data, as in HTTP/1.0 and in
//! tunnels, a connection that is dropped without a shutdown is reset instead.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::io::poll_read_buf;

use super::{BATCH, StreamControls};

/// rustls reads this much at first, and one record at most. After a read of this size we read a
/// whole batch ahead, which saves both system calls and ACKs.
const LARGE_READ: usize = 4096;
/// Reads with room for more than one TLS record (16 KiB) bypass the read-ahead buffer.
const MIN_DIRECT_READ: usize = 20 * 1024;

pub struct TcpConnection {
    pub socket: TcpStream,
    controls: Arc<StreamControls>,
    is_shut_down: bool,
    read_ahead: BytesMut,
    /// The size of the last read from the socket.
    last_read: usize,
}

impl TcpConnection {
    pub fn new(socket: TcpStream, controls: Arc<StreamControls>) -> Self {
        Self {
            socket,
            controls,
            is_shut_down: false,
            read_ahead: BytesMut::new(),
            last_read: 0,
        }
    }
}

impl Drop for TcpConnection {
    fn drop(&mut self) {
        if !self.is_shut_down && self.controls.reset_on_abort.load(Relaxed) {
            let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for TcpConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            socket,
            controls,
            read_ahead: ahead,
            last_read,
            ..
        } = &mut *self;
        if ahead.is_empty() {
            let room = buf.remaining();
            if *last_read < LARGE_READ || room >= MIN_DIRECT_READ || controls.batch() < BATCH {
                ready!(Pin::new(socket).poll_read(cx, buf))?;
                *last_read = room - buf.remaining();
                return Poll::Ready(Ok(()));
            }
            ready!(socket.poll_read_ready(cx))?;
            let mut batch = BytesMut::with_capacity(BATCH);
            *last_read = ready!(poll_read_buf(Pin::new(socket), cx, &mut batch))?;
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

impl AsyncWrite for TcpConnection {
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
            // send(2) is cheaper than writev(2), which passes through the file system layer.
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
        self.is_shut_down = true;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    #[expect(clippy::disallowed_methods, reason = "the test's own listener")]
    async fn small_reads_of_a_large_message_share_a_batch_that_is_not_kept() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await;
        let controls = StreamControls::new(crate::net::stream::BufferSize::Large);
        let mut tcp = TcpConnection::new(listener.accept().await.unwrap().0, controls);
        let sent: Vec<u8> = (0..4 * LARGE_READ).map(|n| (n % 251) as u8).collect();
        peer.unwrap().write_all(&sent).await.unwrap();
        let mut got = vec![0; sent.len()];
        while tcp.socket.peek(&mut got).await.unwrap() < sent.len() {}

        let (mut got, mut waiting) = (Vec::new(), Vec::new());
        for _ in 0..5 {
            let mut piece = [0; LARGE_READ];
            let length = tcp.read(&mut piece).await.unwrap();
            got.extend(&piece[..length]);
            waiting.push(tcp.read_ahead.len() / LARGE_READ);
        }
        assert_eq!((got, waiting), (sent, vec![0, 2, 1, 0, 0]));
        assert_eq!(tcp.read_ahead.capacity(), 0);
    }
}
