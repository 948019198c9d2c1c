//! A reply's body on its way to the client: counted, stopped when its exchange is cut, and never
//! buffered.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;

use super::exchange::{Cut, Exchange};
use super::hop;
use crate::count::Place;
use crate::credential;
use crate::message::{BoxError, Polled};
use crate::refusal::Refusal;
use crate::upstream::{self, Loan};

/// A reply with no more than this to come is not worth counting as unread.
const SMALL_REST: u64 = 4 * 1024;

/// The body of an origin's reply.
pub struct Download {
    body: upstream::Body,
    exchange: Arc<Exchange>,
    /// For what the origin may send ahead, while it is the client's turn to ask for more.
    unread: Option<Place>,
    /// Its pieces are queued for the client, and may outlive it there.
    pub is_queued: bool,
    _loan: Loan,
}

impl Download {
    pub fn new(body: upstream::Body, exchange: Arc<Exchange>, loan: Loan) -> Result<Self, Refusal> {
        let mut download = Self {
            body,
            exchange,
            unread: None,
            is_queued: false,
            _loan: loan,
        };
        download.await_client()?;
        Ok(download)
    }

    /// Nobody may ask again once all is said to have come, so that is when the exchange is complete.
    fn await_client(&mut self) -> Result<(), Refusal> {
        let left = self.body.size_hint().exact();
        if self.body.is_end_stream() || left == Some(0) {
            self.exchange.complete();
        } else if left.is_none_or(|left| left > SMALL_REST) {
            self.unread = Some(self.exchange.unread_body(left)?);
        }
        Ok(())
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { body, exchange, .. } = self;
        self.unread = None;
        if let Poll::Ready(refusal) = exchange.poll_cut(cx) {
            return Poll::Ready(Some(Err(refusal)));
        }
        let Some(frame) = ready!(Pin::new(body).poll_frame(cx)) else {
            exchange.complete();
            return Poll::Ready(None);
        };
        // A fresh error, since hyper would pass on an origin's reset, even one that says "no error".
        let mut frame = frame.map_err(|error| exchange.broken(error))?;
        if let Some(trailers) = frame.trailers_mut() {
            hop::strip_reply(trailers);
            if let Some(service) = exchange.strips_for() {
                credential::strip_reply(trailers, service);
            }
            exchange.complete();
        } else if let Some(data) = frame.data_mut() {
            if self.is_queued {
                let _place = exchange.unread(data.len())?;
                *data = Bytes::from_owner(Queued {
                    data: mem::take(data),
                    _place,
                });
            }
            exchange.received(data);
            self.await_client()?;
        }
        Poll::Ready(Some(Ok(frame)))
    }
}

struct Queued {
    data: Bytes,
    _place: Place,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// The body of every reply to a client.
pub enum Content {
    Ours(Full<Bytes>),
    Origin(Download),
    /// From one of the sandbox's own servers.
    Loopback(upstream::Body),
}

impl Content {
    pub fn of(bytes: Vec<u8>) -> Self {
        Self::Ours(bytes.into())
    }

    pub fn empty() -> Self {
        Self::Ours(Full::default())
    }
}

impl Body for Content {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Ours(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Self::Loopback(body) => Pin::new(body).poll_frame(cx),
            Self::Origin(download) => download.poll_frame(cx).map_err(|refusal| {
                download.exchange.cut(Cut::Refused(refusal.clone()));
                refusal.into()
            }),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ours(body) => body.is_end_stream(),
            Self::Loopback(body) => body.is_end_stream(),
            Self::Origin(download) => download.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Ours(body) => body.size_hint(),
            Self::Loopback(body) => body.size_hint(),
            Self::Origin(download) => download.body.size_hint(),
        }
    }
}
