//! A request body on its way to the origin. It is counted, stops when its exchange is aborted, and
//! buffers only a few frames.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};

use super::{AbortReason, Exchange};
use crate::common::body::PollFrame;
use crate::common::{Body, BoxError, Refusal};
use crate::proxy::headers;
use crate::proxy::upload_window::{UploadWindow, WindowClaim};
use crate::secrets;

/// How many frames are read to see whether a body of no stated length is a small one.
const EARLY_FRAMES: usize = 8;

pub struct Upload {
    body: Body,
    /// Frames that have been read, and wait for the origin or for an upload limit.
    frames: VecDeque<Frame<Bytes>>,
    /// Set on HTTP/2, where the client can send data before it is read.
    window: Option<Arc<UploadWindow>>,
    /// Covers that unread data while the upload waits for the origin.
    claim: Option<WindowClaim>,
    exchange: Arc<Exchange>,
}

impl Upload {
    pub fn wrap(
        body: Body,
        window: Option<&Arc<UploadWindow>>,
        exchange: &Arc<Exchange>,
    ) -> Result<Body, Refusal> {
        if body.is_end_stream() {
            return Ok(Body::default());
        }
        let mut upload = Self {
            body,
            frames: VecDeque::new(),
            window: window.cloned(),
            claim: None,
            exchange: exchange.clone(),
        };
        if upload.window.is_some() && upload.body.size_hint().exact().is_none() {
            upload.read_early().map_err(|error| upload.fail(&error))?;
        }
        upload.claim_window()?;
        Ok(Body::new(upload))
    }

    /// A gRPC call has no Content-Length, but has usually arrived whole, and then needs only a
    /// small claim.
    fn read_early(&mut self) -> Result<(), BoxError> {
        let cx = &mut Context::from_waker(Waker::noop());
        while self.frames.len() < EARLY_FRAMES
            && !self.body.is_end_stream()
            && self.poll_read(cx)?.is_ready()
        {}
        Ok(())
    }

    fn claim_window(&mut self) -> Result<(), Refusal> {
        if let Some(window) = &self.window {
            let held: usize = self.frames.iter().map(length).sum();
            let left = match self.body.is_end_stream() {
                true => Some(0),
                false => self.body.size_hint().exact(),
            };
            let size = left.and_then(|left| left.checked_add(held as u64));
            self.claim = Some(window.claim(size)?);
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> PollFrame {
        if self.frames.is_empty() {
            self.claim = None;
            ready!(self.poll_read(cx))?;
            self.claim_window()?;
        }
        let exchange = &self.exchange;
        if let Some(frame) = self.frames.front_mut() {
            match frame.trailers_mut() {
                None => ready!(exchange.poll_send(cx, length(frame)))?,
                Some(trailers) => {
                    exchange.check()?;
                    headers::strip_request(trailers, false);
                    if let Some(service) = exchange.service_to_strip() {
                        secrets::strip_headers(trailers, service);
                    }
                }
            }
        }
        Poll::Ready(self.frames.pop_front().map(Ok))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(frame) => self.frames.push_back(frame?),
            None => self.body = Body::default(),
        }
        Poll::Ready(Ok(()))
    }

    fn fail(&self, error: &BoxError) -> Refusal {
        let refusal = error.downcast_ref().cloned();
        let cause = refusal.map_or(AbortReason::ClientClosed, AbortReason::Refused);
        let refusal = cause.refusal();
        self.exchange.abort(cause);
        refusal
    }
}

fn length(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len)
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let polled = self.poll(cx);
        if let Poll::Ready(Some(Err(error))) = &polled {
            self.fail(error);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.frames.is_empty() && self.body.is_end_stream()
    }

    /// Called only before the first frame. A body that `read_early` touched has no known length.
    fn size_hint(&self) -> SizeHint {
        match self.frames.is_empty() {
            true => self.body.size_hint(),
            false => SizeHint::new(),
        }
    }
}
