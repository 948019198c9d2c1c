//! The client's stream as h2 sees it: tracked by `frames`, and filtered by `header_filter`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::corked_stream::CorkedStream;
use super::frames::FrameTracker;
use super::header_filter::HeaderFilter;
use crate::net::stream::BoxedStream;

pub struct TrackedStream<'a> {
    pub stream: &'a Mutex<CorkedStream<BoxedStream>>,
    pub frames: &'a Mutex<FrameTracker>,
    pub filter: Box<HeaderFilter>,
}

impl TrackedStream<'_> {
    fn track_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let mut frames = self.frames.lock();
        frames.is_blocked = written.is_pending();
        frames.has_written |= written.is_ready();
        written
    }
}

impl AsyncRead for TrackedStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = &mut *self;
        this.filter.poll_read(cx, buf, |cx, buf| {
            let before = buf.filled().len();
            ready!(Pin::new(&mut *this.stream.lock()).poll_read(cx, buf))?;
            this.frames.lock().read(buf.filled().split_at(before).1);
            Poll::Ready(Ok(()))
        })
    }
}

impl AsyncWrite for TrackedStream<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream.lock()).poll_write(cx, buf);
        self.track_write(written)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream.lock()).poll_write_vectored(cx, bufs);
        self.track_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.lock().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_shutdown(cx)
    }
}
