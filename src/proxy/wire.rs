//! Watches an HTTP/1 connection for what hyper does not tell: that a head has begun, that its
//! target had a fragment, and that hyper is about to answer a broken head with a bare status.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::client::Client;
use crate::stream::Stream;

pub struct Wire {
    pub stream: Stream,
    /// hyper's own reply was withheld, so that ours can say why.
    pub owes_reply: bool,
    client: Arc<Client>,
    /// The count of requests when every reply was last known to be out.
    answered: u64,
}

impl Wire {
    pub fn new(stream: Stream, client: Arc<Client>) -> Self {
        Self {
            stream,
            owes_reply: false,
            answered: client.requests(),
            client,
        }
    }

    fn is_between_requests(&self) -> bool {
        self.answered == self.client.requests()
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let read = buf.filled().get(start..).unwrap_or_default();
        if !read.is_empty() && self.is_between_requests() {
            self.client.awaited.store(true, Relaxed);
            if let Some((line, [b'#', ..])) =
                memchr::memchr2(b'#', b'\n', read).map(|end| read.split_at(end))
            {
                self.client
                    .before_fragment
                    .lock()
                    .get_or_insert_with(|| line.to_vec());
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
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
        if self.is_between_requests() {
            self.owes_reply = true;
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        if !self.client.is_busy() {
            self.answered = self.client.requests();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
