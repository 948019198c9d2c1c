//! A request's body on its way to the origin: counted, stopped when its exchange is cut, and never
//! buffered.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::Version;
use http_body::{Body, Frame, SizeHint};

use super::body::Polled;
use super::exchange::{Cut, Exchange};
use super::hop;
use crate::count::Place;
use crate::credential;
use crate::message::BoxError;
use crate::refusal::Refusal;
use crate::upstream::{self, READ_AHEAD};

pub struct Upload {
    body: upstream::Body,
    /// Read, and waiting to be asked for or paid for.
    next: Option<Result<Frame<Bytes>, BoxError>>,
    /// Whether the client can send more than we ask for, as in HTTP/2.
    sends_ahead: bool,
    /// For what it may send so, while it is the origin's turn to ask for more.
    unread: Option<Place>,
    exchange: Arc<Exchange>,
}

impl Upload {
    pub fn of(
        body: upstream::Body,
        version: Version,
        exchange: &Arc<Exchange>,
    ) -> Result<upstream::Body, Refusal> {
        if body.is_end_stream() {
            return Ok(upstream::Body::default());
        }
        let mut upload = Self {
            body,
            next: None,
            sends_ahead: version == Version::HTTP_2,
            unread: None,
            exchange: exchange.clone(),
        };
        if upload.sends_ahead && upload.body.size_hint().exact().is_none() {
            // A gRPC call states no length, but has mostly come whole, and so counts for little.
            let _ = upload.poll_next(&mut Context::from_waker(Waker::noop()));
        }
        upload.await_origin()?;
        Ok(upstream::Body::new(upload))
    }

    fn await_origin(&mut self) -> Result<(), Refusal> {
        if self.sends_ahead {
            let left = match self.body.is_end_stream() {
                true => 0,
                false => self.body.size_hint().exact().unwrap_or(u64::MAX),
            };
            let ahead = left.min(READ_AHEAD.into()) as usize;
            self.unread = Some(self.exchange.unread(ahead + self.next_length())?);
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Polled {
        if self.next.is_none() {
            self.unread = None;
            ready!(self.poll_next(cx));
            self.await_origin()?;
        }
        let (length, exchange) = (self.next_length(), &self.exchange);
        if let Some(Ok(frame)) = &mut self.next {
            match frame.trailers_mut() {
                None => ready!(exchange.poll_send(cx, length))?,
                Some(trailers) => {
                    exchange.check()?;
                    hop::strip_request(trailers, false);
                    if let Some(service) = exchange.strips_for() {
                        credential::strip_fields(trailers, service);
                    }
                }
            }
        }
        Poll::Ready(self.next.take())
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if self.next.is_none() {
            self.body = upstream::Body::default();
        }
        Poll::Ready(())
    }

    fn next_length(&self) -> usize {
        let frame = self.next.as_ref().and_then(|next| next.as_ref().ok());
        frame.and_then(Frame::data_ref).map_or(0, Bytes::len)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = self.poll(cx);
        if let Poll::Ready(Some(Err(error))) = &polled {
            let refusal = error.downcast_ref().cloned();
            (self.exchange).cut(refusal.map_or(Cut::ClientClosed, Cut::Refused));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.next.is_none() && self.body.is_end_stream()
    }

    /// Asked only before the first frame. A body that was read from early had no stated length.
    fn size_hint(&self) -> SizeHint {
        match self.next {
            None => self.body.size_hint(),
            Some(_) => SizeHint::new(),
        }
    }
}
