//! An origin's reply on its way back: masked, filtered, and rid of what is not the origin's to say.

use std::sync::Arc;

use http::Response;
use http::response::Parts;
use http_body_util::BodyExt;

use super::body::{Content, Download};
use super::client::Client;
use super::connect::Handoff;
use super::exchange::Exchange;
use super::relay::Relay;
use super::{Snapshot, hop};
use crate::credential;
use crate::inspect::{leak, mcp};
use crate::mask::Masker;
use crate::policy::{Permit, ToolFilter};
use crate::refusal::Refusal;
use crate::target::Target;
use crate::upstream::{Body, Incoming, Loan};

/// What the verdict says about the reply, kept for when the permit is used up.
pub struct Treatment {
    pub masker: Masker,
    /// Which of an MCP server's tools may be listed.
    pub tools: Option<Arc<ToolFilter>>,
    /// The service, if some rule waits for the sandbox to read from it.
    pub mark: Option<Arc<str>>,
    /// For what the client sends if the reply opens a WebSocket.
    guard: Option<Box<leak::Stream>>,
}

impl Treatment {
    pub fn new(
        snapshot: &Snapshot,
        target: &Target,
        permit: &Permit,
        guard: Option<Box<leak::Stream>>,
    ) -> Self {
        Self {
            masker: snapshot.masker(&target.origin().host),
            tools: permit.mcp_filter().cloned(),
            mark: permit.marks().cloned(),
            guard,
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
    exchange: &Exchange,
    treatment: &Treatment,
    reply: Response<Incoming>,
) -> Result<(Parts, Body), Refusal> {
    let masked = treatment.masker.reply(reply, exchange.hits.clone()).await;
    let (mut head, body) = masked
        .map_err(|error| exchange.broken(error.into()))?
        .into_parts();
    let body = match treatment.tools.clone() {
        Some(tools) => Body::new(mcp::Listing::new(&mut head.headers, body, move |name| {
            tools.may_list(name)
        })?),
        None => Body::new(body.map_err(Into::into)),
    };
    exchange.ticket.reply(head.status, &head.headers);
    hop::strip_reply(&mut head.headers);
    if let Some(service) = exchange.strips_for() {
        credential::strip_reply(&mut head.headers, service);
    }
    Ok((head, body))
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
    let relay = Relay::websocket(origin, exchange.clone(), frames, treatment.guard);
    *client.handoff.lock() = Some(Handoff::Relay(Box::new(relay)));
    Ok(Response::from_parts(head, Content::empty()))
}
