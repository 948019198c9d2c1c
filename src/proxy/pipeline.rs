//! The one path from a request to an origin. Read `handle` and `forward` as the security argument.

use std::sync::Arc;
use std::time::Instant;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use super::answer::Form;
use super::body::{Content, Download, Upload};
use super::client::Client;
use super::connect::Handoff;
use super::exchange::{Exchange, Subject};
use super::relay::Relay;
use super::report::{self, Asked, Who};
use super::scope::Scope;
use super::share::Place;
use super::visitor::Visitor;
use super::{Gateway, Snapshot, hop};
use crate::audit::Id;
use crate::credential;
use crate::mask::Masker;
use crate::policy::Permit;
use crate::refusal::Refusal;
use crate::target::{Host, Target};
use crate::upstream::Loan;

pub async fn handle(
    client: &Arc<Client>,
    scope: &Scope,
    request: Request<Incoming>,
) -> Response<Content> {
    let arrived = Instant::now();
    let (head, body) = request.into_parts();
    let form = Form::of(&head, scope);
    let gateway = &*client.gateway;
    let snapshot = gateway.snapshot.load_full();
    let refuse = async |visitor, asked, refusal| {
        let id = Box::pin(report::refusal(
            gateway,
            Who::of(client, visitor),
            asked,
            &refusal,
        ))
        .await;
        form.refuse(&refusal, id)
    };

    // Identify.
    let visitor = match Visitor::of(client, &snapshot, &head.headers).await {
        Ok(visitor) => visitor,
        Err(refusal) => {
            let target = scope.parse(&head).ok();
            let asked = target
                .as_ref()
                .map_or(Asked::unparsed(&head, scope), Asked::target);
            return refuse(None, asked, refusal).await;
        }
    };
    // Parse: the only reading of host, method and path.
    let target = match parse(client, scope, &head) {
        Ok(target) => target,
        Err(refusal) => {
            return refuse(Some(&visitor), Asked::unparsed(&head, scope), refusal).await;
        }
    };
    // Decide: only the policy can make a permit.
    let (permit, place) = match decide(gateway, &snapshot, &visitor, &target, &head) {
        Ok(decided) => decided,
        Err(refusal) => return refuse(Some(&visitor), Asked::target(&target), refusal).await,
    };
    // From here the watchdog can cut the exchange, and its end is recorded however it comes.
    let subject = Subject::Request(target.clone(), head.headers.clone());
    let exchange = Exchange::begin(
        client,
        visitor.clone(),
        place,
        &snapshot,
        subject,
        &permit,
        arrived,
    );
    let forwarded = forward(
        client,
        &snapshot,
        &exchange,
        &target,
        permit,
        Request::from_parts(head, body),
    );
    exchange
        .answer(forwarded)
        .await
        .unwrap_or_else(|refusal| form.refuse(&refusal, exchange.id))
}

fn parse(client: &Client, scope: &Scope, head: &Parts) -> Result<Target, Refusal> {
    hop::check_head(head, client.before_fragment.lock().take())?;
    scope.parse(head)
}

fn decide(
    gateway: &Gateway,
    snapshot: &Snapshot,
    visitor: &Visitor,
    target: &Target,
    head: &Parts,
) -> Result<(Permit, Place), Refusal> {
    visitor.confirm(gateway, snapshot, &target.origin().host)?;
    let permit = snapshot
        .policy
        .decide(visitor.caller(), target, &head.headers)?;
    Ok((
        permit,
        visitor
            .share
            .request(snapshot.cap_per_sandbox(&gateway.settings))?,
    ))
}

async fn forward(
    client: &Client,
    snapshot: &Snapshot,
    exchange: &Arc<Exchange>,
    target: &Target,
    permit: Permit,
    request: Request<Incoming>,
) -> Result<Response<Content>, Refusal> {
    // Record: before any lookup, connection or byte.
    exchange.record(snapshot).await?;

    // Strip: what was meant for this hop, and the sandbox's own credentials.
    let (mut head, body) = request.into_parts();
    head.uri = target.path_and_query().clone().into();
    hop::strip_request(&mut head.headers, target.is_websocket());
    if let Some(service) = exchange.strips_for() {
        credential::strip_request(&mut head, service)
            .map_err(|_| Refusal::BadRequest("its query is malformed".into()))?;
    }
    let masker = snapshot.masker(&target.origin().host);
    masker.prepare(&mut head.headers);

    // Inject: the last change, which uses up the permit.
    let pool = snapshot.pool(&permit);
    let request = Request::from_parts(head, Upload::of(body, exchange));
    let (request, used) = credential::inject(
        permit,
        &snapshot.keyring,
        exchange.sandbox(),
        target,
        request,
    )
    .await?;

    // Send: the pool resolves the name, vets the address and verifies the origin.
    exchange.sending();
    let (reply, loan) = pool
        .send(target.origin(), request)
        .await
        .map_err(|failure| exchange.failed(&failure))?;
    if reply.status() == StatusCode::UNAUTHORIZED {
        used.rejected();
    }

    // Mask: nothing of the reply reaches the client unsearched.
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        Box::pin(upgrade(client, exchange, target, &masker, reply, loan)).await
    } else {
        pass_on(exchange, &masker, reply, loan).await
    }
}

async fn pass_on(
    exchange: &Arc<Exchange>,
    masker: &Masker,
    mut reply: Response<Incoming>,
    loan: Loan,
) -> Result<Response<Content>, Refusal> {
    hop::check_reply(&mut reply)?;
    let masked = masker.reply(reply, exchange.hits.clone()).await;
    let mut reply = masked.map_err(|error| exchange.unmasked(&error))?;
    hop::strip_reply(reply.headers_mut());
    if let Some(service) = exchange.strips_for() {
        credential::strip_reply(reply.headers_mut(), service);
    }
    exchange.replied(reply.status());
    Ok(reply.map(|body| Content::Origin(Box::new(Download::new(body, exchange.clone(), loan)))))
}

/// Bytes are relayed unjudged only after a real switch to the WebSocket that the rule allowed.
async fn upgrade(
    client: &Client,
    exchange: &Arc<Exchange>,
    target: &Target,
    masker: &Masker,
    mut reply: Response<Incoming>,
    loan: Loan,
) -> Result<Response<Content>, Refusal> {
    let unasked = || {
        Refusal::UpstreamFailed("the origin switched to a protocol that was not asked for".into())
    };
    if !target.is_websocket() || !hop::is_websocket(reply.headers()) {
        return Err(unasked());
    }
    let origin = hyper::upgrade::on(&mut reply)
        .await
        .map_err(|_| unasked())?;
    let mut reply = pass_on(exchange, masker, reply, loan).await?;
    hop::offer_websocket(reply.headers_mut());
    let frames = masker.websocket(exchange.hits.clone());
    let relay = Relay::new(
        Box::new(TokioIo::new(origin)),
        exchange.clone(),
        Some(frames),
    );
    *client.handoff.lock() = Some(Handoff::Relay(Box::new(relay)));
    Ok(reply)
}

/// The same steps for an opaque tunnel, which has nothing to strip, inject or mask.
pub async fn tunnel(
    client: &Client,
    visitor: &Visitor,
    snapshot: &Snapshot,
    (permit, place): (Permit, Place),
    host: &Host,
    port: u16,
) -> Result<Relay, (Refusal, Id)> {
    let subject = Subject::Tunnel(host.clone(), port);
    let exchange = Exchange::begin(
        client,
        visitor.clone(),
        place,
        snapshot,
        subject,
        &permit,
        Instant::now(),
    );
    let opened = async {
        exchange.record(snapshot).await?;
        let origin = snapshot.pool(&permit).tunnel(host, port).await;
        let origin = origin.map_err(|failure| exchange.failed(&failure))?;
        exchange.replied(StatusCode::OK);
        Ok(Relay::new(origin, exchange.clone(), None))
    };
    exchange
        .answer(opened)
        .await
        .map_err(|refusal| (refusal, exchange.id))
}
