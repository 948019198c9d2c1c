//! An origin's reply on its way back: masked, filtered, and rid of what is not the origin's to say.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, IF_RANGE, RANGE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::BodyExt;

use super::body::{Content, Download};
use super::client::Client;
use super::connect::Handoff;
use super::exchange::Exchange;
use super::leaks::WebSocketGuard;
use super::relay::Relay;
use super::{Snapshot, hop};
use crate::common::body::Body;
use crate::common::body::BoxError;
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::common::target::Target;
use crate::net::upstream::{Incoming, Loan};
use crate::policy::{Permit, ToolFilter};
use crate::protocols::llm::usage::HideUsage;
use crate::protocols::mcp;
use crate::scan::mask::{self, FieldNames, Fields, Masker, Rewrite, Rewritten};
use crate::secrets;

/// What the verdict says about the reply, kept for when the permit is used up.
pub struct Treatment {
    masker: Masker,
    /// The service's `mask_fields`, if it has any.
    fields: Option<FieldNames>,
    is_metered: bool,
    /// Which of an MCP server's tools may be listed.
    tools: Option<Arc<ToolFilter>>,
    /// The service, if some rule waits for the sandbox to read from it.
    pub mark: Option<Arc<str>>,
    /// For what the client sends if the reply opens a WebSocket.
    guard: Option<Box<WebSocketGuard>>,
}

impl Treatment {
    pub fn new(
        snapshot: &Snapshot,
        target: &Target,
        permit: &Permit,
        guard: Option<Box<WebSocketGuard>>,
    ) -> Self {
        let service = permit.service();
        let fields = service.map(|service| &service.mask_fields);
        Self {
            fields: fields.filter(|names| !names.is_empty()).cloned(),
            is_metered: service.is_some_and(|service| service.meter.is_some()),
            masker: snapshot.masker(&target.origin().host),
            tools: permit.mcp_filter().cloned(),
            mark: permit.marks().cloned(),
            guard,
        }
    }

    /// Asks for a reply that can be read.
    pub fn prepare(&self, request: &mut HeaderMap) {
        if self.fields.is_some() {
            // A range could begin after the field's key.
            request.remove(RANGE);
            request.remove(IF_RANGE);
        }
        if !self.masker.is_empty() || self.fields.is_some() || self.is_metered {
            mask::accept_readable(request);
        }
        if self.tools.is_some() {
            request.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
    }
}

pub async fn pass_on(
    exchange: &Arc<Exchange>,
    treatment: &Treatment,
    reply: Response<Incoming>,
    loan: Loan,
) -> Result<Response<Content>, Refusal> {
    let (head, body) = treat(exchange, treatment, reply).await?;
    let download = Download::new(body, exchange.clone(), loan);
    exchange.replied(head.status);
    Ok(Response::from_parts(head, Content::Origin(download)))
}

async fn treat(
    exchange: &Arc<Exchange>,
    treatment: &Treatment,
    reply: Response<Incoming>,
) -> Result<(Parts, Body), Refusal> {
    let is_rewritten = treatment.fields.is_some() || exchange.ticket.asked_for_usage();
    let masked = match is_rewritten {
        true => rare(rewrite(exchange, treatment, reply)).await,
        false => mask_secrets(exchange, treatment, reply).await,
    };
    let (mut head, mut body) = masked.map_err(|error| exchange.broken(error.into()))?;
    if let Some(tools) = treatment.tools.clone() {
        let may_list = move |name: &str| tools.may_list(name);
        body = Body::new(mcp::Listing::new(&mut head.headers, body, may_list)?);
    }
    exchange.ticket.reply(head.status, &head.headers);
    hop::strip_reply(&mut head.headers);
    if let Some(service) = exchange.strips_for() {
        secrets::strip_reply(&mut head.headers, service);
    }
    Ok((head, body))
}

async fn mask_secrets<B>(
    exchange: &Exchange,
    treatment: &Treatment,
    reply: Response<B>,
) -> Result<(Parts, Body), mask::Error>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
{
    let masked = treatment.masker.reply(reply, exchange.hits.clone()).await?;
    let (head, body) = masked.into_parts();
    Ok((head, Body::new(body.map_err(Into::into))))
}

/// Also masks fields and hides the usage that the gateway asked for, if the reply can hold either.
async fn rewrite(
    exchange: &Arc<Exchange>,
    treatment: &Treatment,
    reply: Response<Incoming>,
) -> Result<(Parts, Body), mask::Error> {
    let media_type = mask::media_type(reply.headers());
    let fields = (treatment.fields.as_ref()).and_then(|names| names.for_reply(&media_type));
    let hides_usage = exchange.ticket.asked_for_usage() && media_type == "text/event-stream";
    if fields.is_none() && !hides_usage {
        return mask_secrets(exchange, treatment, reply).await;
    }
    let (mut head, mut body) = mask_secrets(exchange, treatment, mask::decode(reply)?).await?;
    if let Some(names) = fields {
        body = Body::new(Rewritten::new(body, Fields::new(names)));
    }
    if hides_usage {
        exchange.ticket.filter_reply();
        head.headers.remove(CONTENT_LENGTH);
        let filter = UsageFilter {
            exchange: exchange.clone(),
            hide: HideUsage::default(),
        };
        body = Body::new(Rewritten::new(body, filter));
    }
    Ok((head, body))
}

/// Shows the meter the whole stream, and the client the stream that it asked for.
struct UsageFilter {
    exchange: Arc<Exchange>,
    hide: HideUsage,
}

impl Rewrite for UsageFilter {
    const KEEPS_LENGTH: bool = false;

    fn push(&mut self, bytes: Bytes) -> Bytes {
        self.exchange.ticket.unfiltered_bytes(&bytes);
        let mut shown = Vec::with_capacity(bytes.len());
        self.hide.push(&bytes, &mut shown);
        shown.into()
    }

    fn end(&mut self) -> Bytes {
        let mut shown = Vec::new();
        self.hide.end(&mut shown);
        shown.into()
    }
}

/// Bytes are relayed unjudged only after a real switch to the WebSocket that the rule allowed.
pub async fn upgrade(
    client: &Client,
    exchange: &Arc<Exchange>,
    target: &Target,
    treatment: Treatment,
    reply: Response<Incoming>,
    mut loan: Loan,
) -> Result<Response<Content>, Refusal> {
    let unasked = || {
        Refusal::UpstreamFailed("the origin switched to a protocol that was not asked for".into())
    };
    if !target.is_websocket() || !hop::is_websocket(reply.headers()) {
        return Err(unasked());
    }
    let origin = loan.upgrade().ok_or_else(unasked)?;
    let (mut head, _) = treat(exchange, &treatment, reply).await?;
    hop::offer_websocket(&mut head.headers);
    exchange.replied(head.status);
    let frames = treatment.masker.websocket(exchange.hits.clone());
    let frames = frames.with_fields(treatment.fields.map(Fields::new));
    let relay = Relay::websocket(origin, exchange.clone(), frames, treatment.guard);
    *client.handoff.lock() = Some(Handoff::Relay(Box::new(relay)));
    Ok(Response::from_parts(head, Content::empty()))
}
