//! Gathers writes, as `TCP_CORK` does, but above TLS. h2 flushes after every DATA frame, which
//! would cost each a TLS record and a system call of its own.

use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_write_buf;

/// Room for a few small responses.
const FIRST_CAPACITY: usize = 8 * 1024;

pub struct CorkedStream<S> {
    stream: S,
    unwritten: BytesMut,
    /// Once this much is unwritten, a write waits for the stream.
    limit: usize,
    is_corked: bool,
}

impl<S: AsyncWrite + Unpin> CorkedStream<S> {
    pub fn new(stream: S, limit: usize) -> Self {
        Self {
            stream,
            unwritten: BytesMut::new(),
            limit,
            is_corked: false,
        }
    }

    /// A flush does nothing until `poll_uncork`, which must be called before the task waits.
    pub fn cork(&mut self) {
        self.is_corked = true;
    }

    pub fn poll_uncork(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_corked = false;
        self.poll_drain(cx)
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let stream = Pin::new(&mut self.stream);
            if ready!(poll_write_buf(stream, cx, &mut self.unwritten))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        // A quiet connection holds no buffer.
        self.unwritten = BytesMut::new();
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CorkedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CorkedStream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.unwritten.len() >= self.limit {
            ready!(self.poll_drain(cx))?;
        }
        let (before, limit) = (self.unwritten.len(), self.limit);
        let offered: usize = bufs.iter().map(|buf| buf.len()).sum();
        if limit.min(before + offered) > self.unwritten.capacity() {
            let is_small = before + offered <= FIRST_CAPACITY;
            let capacity = if is_small { FIRST_CAPACITY } else { limit };
            // `reserve` would double it, past the limit.
            let earlier = mem::replace(&mut self.unwritten, BytesMut::with_capacity(capacity));
            self.unwritten.extend_from_slice(&earlier);
        }
        for buf in bufs {
            let room = limit - self.unwritten.len();
            (self.unwritten).extend_from_slice(buf.get(..room).unwrap_or(buf));
        }
        Poll::Ready(Ok(self.unwritten.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.is_corked {
            true => Poll::Ready(Ok(())),
            false => self.poll_drain(cx),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn flushed_writes_wait_for_the_uncork_or_the_limit() {
        let mut corked = CorkedStream::new(Vec::new(), 4);
        corked.cork();
        for (piece, written) in [("ab", ""), ("c", ""), ("def", "abcd")] {
            corked.write_all(piece.as_bytes()).await.unwrap();
            corked.flush().await.unwrap();
            assert_eq!(corked.stream, written.as_bytes());
        }
        poll_fn(|cx| corked.poll_uncork(cx)).await.unwrap();
        assert_eq!(corked.stream, b"abcdef");
        assert_eq!(corked.unwritten.capacity(), 0);
    }

    #[tokio::test]
    async fn a_slow_reader_stops_the_writer_and_loses_nothing() {
        let sent: Vec<u8> = (0..100_000).map(|n| (n % 251) as u8).collect();
        let (near, mut far) = duplex(100);
        let mut corked = CorkedStream::new(near, 20_000);
        corked.cork();
        let mut rest = &sent[..];
        assert!(corked.write_all_buf(&mut rest).now_or_never().is_none());
        assert!(sent.len() - rest.len() <= 20_100);
        assert!(corked.unwritten.capacity() <= 20_000);

        let mut got = Vec::new();
        let write = async {
            corked.write_all(rest).await.unwrap();
            corked.shutdown().await
        };
        tokio::try_join!(write, far.read_to_end(&mut got)).unwrap();
        assert_eq!(got, sent);
    }
}
