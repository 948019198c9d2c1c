//! Stage 6: the response is free of secrets. A session writes no other body to a client.

mod download;
mod filters;
mod interim;

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};

pub use filters::ResponseFilters;
pub use interim::InterimResponses;

use super::relay::Relay;
use crate::common::body::PollFrame;
use crate::common::{BoxError, Refusal, boxed_cold};
use crate::net::stream::BoxedStream;
use crate::net::upstream::{OriginBody, PooledConnection};
use crate::proxy::exchange::Exchange;
use crate::proxy::headers;
use crate::proxy::loopback::{LoopbackBody, LoopbackParts};
use crate::proxy::quota::MemoryCharge;
use download::{Download, hold_until_written};

/// The body of every response to a client.
pub struct Masked(Source);

enum Source {
    Gateway(Bytes),
    Origin(Download),
    Loopback(crate::common::Body),
    /// No body: the connection leaves HTTP after the headers.
    Upgrade(Upgrade),
}

/// What takes over a client's connection after a 101, or after a 200 to CONNECT.
pub enum Upgrade {
    Relay(Box<Relay>),
    /// A connection to one of the sandbox's own servers.
    Loopback(BoxedStream),
}

/// A response as the origin sent it. The only way to read it is through [`Self::mask`].
pub struct OriginResponse {
    response: Response<OriginBody>,
    connection: PooledConnection,
    filters: ResponseFilters,
    exchange: Arc<Exchange>,
}

impl OriginResponse {
    pub(super) fn new(
        response: Response<OriginBody>,
        connection: PooledConnection,
        filters: ResponseFilters,
        exchange: Arc<Exchange>,
    ) -> Self {
        Self {
            response,
            connection,
            filters,
            exchange,
        }
    }

    pub async fn mask(mut self) -> Result<Response<Masked>, Refusal> {
        if self.response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return boxed_cold(self.upgrade()).await;
        }
        let (head, body) = self.filters.apply(&self.exchange, self.response).await?;
        let download = Download::new(body, self.exchange.clone(), self.connection);
        self.exchange.record_status(head.status);
        Ok(Response::from_parts(head, Masked(Source::Origin(download))))
    }

    /// Bytes are relayed unjudged only after a real switch to the WebSocket that the rule allowed.
    async fn upgrade(mut self) -> Result<Response<Masked>, Refusal> {
        let why = "the origin switched to a protocol that was not asked for";
        let is_allowed =
            self.filters.is_websocket && headers::is_websocket(self.response.headers());
        let origin = is_allowed.then(|| self.connection.upgrade()).flatten();
        let origin = origin.ok_or_else(|| Refusal::UpstreamFailed(why.into()))?;
        let (mut head, _) = self.filters.apply(&self.exchange, self.response).await?;
        headers::offer_websocket(&mut head.headers);
        self.exchange.record_status(head.status);
        let upgrade = Upgrade::Relay(self.filters.websocket_relay(origin, self.exchange).into());
        Ok(Response::from_parts(head, Masked(Source::Upgrade(upgrade))))
    }
}

impl Masked {
    /// A body that the gateway wrote itself, such as a refusal.
    pub fn own(bytes: Vec<u8>) -> Self {
        Self(Source::Gateway(bytes.into()))
    }

    /// The sandbox's own server was sent no secret, so its response needs no masking.
    pub fn loopback(body: LoopbackBody) -> Self {
        Self(match body.into_parts() {
            LoopbackParts::Body(body) => Source::Loopback(body),
            LoopbackParts::WebSocket(stream) => Source::Upgrade(Upgrade::Loopback(stream)),
        })
    }

    pub fn take_upgrade(&mut self) -> Option<Upgrade> {
        match mem::replace(&mut self.0, Source::Gateway(Bytes::new())) {
            Source::Upgrade(upgrade) => return Some(upgrade),
            other => self.0 = other,
        }
        None
    }

    /// HTTP/2 queues a body's frames, so they count against the sandbox's quota until written.
    /// `charge` is called with the length of a body of the gateway's own.
    pub fn prepare_for_http2(
        &mut self,
        is_head: bool,
        charge: impl FnOnce(usize) -> Result<MemoryCharge, Refusal>,
    ) -> Result<(), Refusal> {
        match &mut self.0 {
            Source::Gateway(bytes) if is_head => bytes.clear(),
            Source::Gateway(bytes) => {
                let charge = charge(bytes.len())?;
                hold_until_written(bytes, charge);
            }
            Source::Origin(download) => download.is_queued = true,
            Source::Loopback(_) | Source::Upgrade(_) => {}
        }
        Ok(())
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        match &mut self.0 {
            Source::Gateway(bytes) if !bytes.is_empty() => {
                Poll::Ready(Some(Ok(Frame::data(mem::take(bytes)))))
            }
            Source::Gateway(_) | Source::Upgrade(_) => Poll::Ready(None),
            Source::Loopback(body) => Pin::new(body).poll_frame(cx),
            Source::Origin(download) => download.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Source::Gateway(bytes) => bytes.is_empty(),
            Source::Loopback(body) => body.is_end_stream(),
            Source::Origin(download) => download.body.is_end_stream(),
            Source::Upgrade(_) => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Gateway(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Loopback(body) => body.size_hint(),
            Source::Origin(download) => download.body.size_hint(),
            Source::Upgrade(_) => SizeHint::with_exact(0),
        }
    }
}
