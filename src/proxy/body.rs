//! A reply's body on its way to the client: counted, stopped when its exchange is cut, and never
//! buffered.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::exchange::{Cut, Exchange};
use super::hop;
use super::session::FRAME_OVERHEAD;
use super::share::Charge;
use crate::common::body::{BoxError, Polled};
use crate::common::refusal::Refusal;
use crate::net::upstream::Loan;
use crate::secrets;

/// The body of an origin's reply.
pub struct Download {
    body: crate::common::body::Body,
    exchange: Arc<Exchange>,
    /// Its pieces are queued for the client, and may outlive it there.
    pub is_queued: bool,
    _loan: Loan,
}

impl Download {
    pub fn new(body: crate::common::body::Body, exchange: Arc<Exchange>, loan: Loan) -> Self {
        let download = Self {
            body,
            exchange,
            is_queued: false,
            _loan: loan,
        };
        download.note_end();
        download
    }

    /// Nobody may ask again once all is said to have come, so that is when the exchange is complete.
    fn note_end(&self) {
        if self.body.is_end_stream() || self.body.size_hint().exact() == Some(0) {
            self.exchange.complete();
        }
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { body, exchange, .. } = self;
        if let Poll::Ready(refusal) = exchange.poll_cut(cx) {
            return Poll::Ready(Some(Err(refusal)));
        }
        if exchange.is_queue_full() {
            return Poll::Pending;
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
                secrets::strip_reply(trailers, service);
            }
            exchange.complete();
        } else if let Some(data) = frame.data_mut() {
            if self.is_queued {
                exchange.enqueue(data.len() + FRAME_OVERHEAD);
                *data = Bytes::from_owner(Queued {
                    data: mem::take(data),
                    exchange: exchange.clone(),
                });
            }
            exchange.received(data);
            self.note_end();
        }
        Poll::Ready(Some(Ok(frame)))
    }
}

/// Keeps its request in flight, and so within the sandbox's cap, until it is written.
struct Queued {
    data: Bytes,
    exchange: Arc<Exchange>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.exchange.dequeue(self.data.len() + FRAME_OVERHEAD);
    }
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// The body of a reply of the gateway's own.
#[derive(Default)]
pub struct OwnBody(Bytes);

struct Charged {
    data: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl OwnBody {
    /// Until it is written.
    pub fn charge_to(&mut self, mut charge: Charge, overhead: usize) -> Result<(), Refusal> {
        charge.set(self.0.len() + overhead)?;
        self.0 = Bytes::from_owner(Charged {
            data: mem::take(&mut self.0),
            _charge: charge,
        });
        Ok(())
    }
}

/// The body of every reply to a client.
pub enum Content {
    Ours(OwnBody),
    Origin(Download),
    /// From one of the sandbox's own servers.
    Loopback(crate::common::body::Body),
}

impl Content {
    pub fn of(bytes: Vec<u8>) -> Self {
        Self::Ours(OwnBody(bytes.into()))
    }

    pub fn empty() -> Self {
        Self::Ours(OwnBody::default())
    }
}

impl Body for Content {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Ours(OwnBody(bytes)) if bytes.is_empty() => Poll::Ready(None),
            Self::Ours(OwnBody(bytes)) => Poll::Ready(Some(Ok(Frame::data(mem::take(bytes))))),
            Self::Loopback(body) => Pin::new(body).poll_frame(cx),
            Self::Origin(download) => download.poll_frame(cx).map_err(|refusal| {
                download.exchange.cut(Cut::Refused(refusal.clone()));
                refusal.into()
            }),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ours(OwnBody(bytes)) => bytes.is_empty(),
            Self::Loopback(body) => body.is_end_stream(),
            Self::Origin(download) => download.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Ours(OwnBody(bytes)) => SizeHint::with_exact(bytes.len() as u64),
            Self::Loopback(body) => body.size_hint(),
            Self::Origin(download) => download.body.size_hint(),
        }
    }
}
