//! A request body that is checked for leaks as it streams.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::{LeakCheck, LeakCheckedStream};
use crate::common::BoxError;
use crate::common::body::PollFrame;
use crate::scan::inflate::DecoderMemory;

/// How many bytes are searched in one poll before yielding to other tasks.
const BYTES_PER_POLL: u64 = 1 << 20;

/// Yields the bytes of `body` unchanged, or fails with a `LeakFinding` and yields no more.
pub struct LeakCheckedBody<B> {
    /// `None` once the body has ended.
    body: Option<B>,
    stream: LeakCheckedStream,
    unread: Bytes,
    trailers: Option<Frame<Bytes>>,
    /// Bytes read from `body` and not yet yielded.
    buffered: u64,
    failed: bool,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> LeakCheckedBody<B> {
    /// `headers` are the request's.
    pub fn new(check: LeakCheck, headers: &HeaderMap, body: B, memory: DecoderMemory) -> Self {
        Self {
            body: (!body.is_end_stream()).then_some(body),
            stream: LeakCheckedStream::body(check, headers, memory),
            unread: Bytes::new(),
            trailers: None,
            buffered: 0,
            failed: false,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> PollFrame {
        let mut work = 0;
        loop {
            // A whole chunk is searched before any of it is sent, so a small leak sends nothing.
            while !self.unread.is_empty() {
                if work > BYTES_PER_POLL {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                work += self.stream.step(&mut self.unread)? + 1024;
            }
            if self.body.is_none() {
                self.stream.end()?;
            }
            if let Some(piece) = self.stream.pop() {
                self.buffered -= piece.len() as u64;
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            let Some(body) = &mut self.body else {
                return Poll::Ready(self.trailers.take().map(Ok));
            };
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
            let frame = frame.transpose().map_err(Into::into)?;
            if body.is_end_stream() || !frame.as_ref().is_some_and(Frame::is_data) {
                self.body = None;
            }
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => {
                    self.buffered += data.len() as u64;
                    self.unread = data;
                }
                Some(Err(frame)) => {
                    if let Some(trailers) = frame.trailers_ref() {
                        self.stream.check.check_headers(Vec::new(), trailers)?;
                    }
                    self.trailers = Some(frame);
                }
                None => {}
            }
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for LeakCheckedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        if self.failed {
            return Poll::Ready(Some(Err("the upload has failed".into())));
        }
        let polled = self.poll(cx);
        self.failed = matches!(polled, Poll::Ready(Some(Err(_))));
        polled
    }

    fn is_end_stream(&self) -> bool {
        !self.failed && self.body.is_none() && self.buffered == 0 && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = (self.body.as_ref()).map_or(Some(0), |body| body.size_hint().exact());
        let total = rest.map(|rest| rest + self.buffered);
        total.map(SizeHint::with_exact).unwrap_or_default()
    }
}
