//! A request's body on its way to the origin: counted, and stopped when its exchange is cut. No more
//! than a few frames of it are held.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::client::Client;
use super::exchange::{Cut, Exchange};
use super::hop;
use super::upload_window::{Claim, UploadWindow};
use crate::common::body::{BoxError, Polled};
use crate::common::refusal::Refusal;
use crate::secrets;

/// How many frames are read to see whether a body of no stated length is a small one.
const EARLY_FRAMES: usize = 8;

pub struct Upload {
    body: crate::common::body::Body,
    /// Read, and waiting to be asked for or paid for.
    held: VecDeque<Frame<Bytes>>,
    /// If the client can send more than we ask for, as in HTTP/2.
    window: Option<Arc<UploadWindow>>,
    /// For what it may send so, while it is the origin's turn to ask for more.
    unread: Option<Claim>,
    exchange: Arc<Exchange>,
}

impl Upload {
    pub fn of(
        body: crate::common::body::Body,
        client: &Client,
        exchange: &Arc<Exchange>,
    ) -> Result<crate::common::body::Body, Refusal> {
        if body.is_end_stream() {
            return Ok(crate::common::body::Body::default());
        }
        let mut upload = Self {
            body,
            held: VecDeque::new(),
            window: client.upload_window.get().cloned(),
            unread: None,
            exchange: exchange.clone(),
        };
        if upload.window.is_some() && upload.body.size_hint().exact().is_none() {
            upload.read_early().map_err(|error| upload.fail(&error))?;
        }
        upload.await_origin()?;
        Ok(crate::common::body::Body::new(upload))
    }

    /// A gRPC call states no length, but has mostly come whole, and then counts for little.
    fn read_early(&mut self) -> Result<(), BoxError> {
        let cx = &mut Context::from_waker(Waker::noop());
        while self.held.len() < EARLY_FRAMES
            && !self.body.is_end_stream()
            && self.poll_read(cx)?.is_ready()
        {}
        Ok(())
    }

    fn await_origin(&mut self) -> Result<(), Refusal> {
        if let Some(window) = &self.window {
            let held: usize = self.held.iter().map(length).sum();
            let left = match self.body.is_end_stream() {
                true => Some(0),
                false => self.body.size_hint().exact(),
            };
            let size = left.and_then(|left| left.checked_add(held as u64));
            self.unread = Some(window.claim(size)?);
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Polled {
        if self.held.is_empty() {
            self.unread = None;
            ready!(self.poll_read(cx))?;
            self.await_origin()?;
        }
        let exchange = &self.exchange;
        if let Some(frame) = self.held.front_mut() {
            match frame.trailers_mut() {
                None => ready!(exchange.poll_send(cx, length(frame)))?,
                Some(trailers) => {
                    exchange.check()?;
                    hop::strip_request(trailers, false);
                    if let Some(service) = exchange.strips_for() {
                        secrets::strip_fields(trailers, service);
                    }
                }
            }
        }
        Poll::Ready(self.held.pop_front().map(Ok))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(frame) => self.held.push_back(frame?),
            None => self.body = crate::common::body::Body::default(),
        }
        Poll::Ready(Ok(()))
    }

    fn fail(&self, error: &BoxError) -> Refusal {
        let refusal = error.downcast_ref().cloned();
        let cause = refusal.map_or(Cut::ClientClosed, Cut::Refused);
        let refusal = cause.refusal();
        self.exchange.cut(cause);
        refusal
    }
}

fn length(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len)
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = self.poll(cx);
        if let Poll::Ready(Some(Err(error))) = &polled {
            self.fail(error);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.body.is_end_stream()
    }

    /// Asked only before the first frame. A body that was read from early had no stated length.
    fn size_hint(&self) -> SizeHint {
        match self.held.is_empty() {
            true => self.body.size_hint(),
            false => SizeHint::new(),
        }
    }
}
