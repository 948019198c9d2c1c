//! The one path from a request to an origin. Read `handle`, `clear` and `forward` as the security
//! argument.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use http::{Request, Response, StatusCode};

use super::answer::Form;
use super::body::Content;
use super::call::Call;
use super::client::Client;
use super::exchange::{Clearance, Exchange, Subject};
use super::loopback::OwnServer;
use super::on_drop::OnDrop;
use super::relay::Relay;
use super::reply::{self, Treatment};
use super::report::{self, Asked, Who};
use super::scope::Scope;
use super::upload::Upload;
use super::visitor::Visitor;
use super::{Snapshot, hop};
use crate::access::limits::Usage;
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::common::target::Host;
use crate::policy::{Auth, Decision, Permit};
use crate::secrets;
use crate::telemetry::audit::Id;

pub async fn handle(
    client: &Client,
    scope: &Scope,
    request: Request<crate::common::body::Body>,
) -> Response<Content> {
    let (arrived, _busy) = (Instant::now(), client.busy());
    let (head, body) = request.into_parts();
    if matches!(scope, Scope::Proxy)
        && let Some(server) = OwnServer::named_by(client, &head)
    {
        return rare(server.forward(client, head, body)).await;
    }
    let form = Form::of(&head, scope);
    let snapshot = client.gateway.snapshot.load_full();

    // Identify, and parse: `Target` is the only reading of host, method and path.
    let visitor = Visitor::of(client, &snapshot, &head.headers).await;
    let target = hop::check_head(&head).and_then(|()| scope.parse(&head));
    let (visitor, target) = match (visitor, target) {
        (Ok(visitor), Ok(target)) => (visitor, target),
        (ref visitor @ Err(ref refusal), ref target)
        | (ref visitor, ref target @ Err(ref refusal)) => {
            let asked = target
                .as_ref()
                .map_or(Asked::unparsed(&head, scope), Asked::target);
            let who = Who::of(client, visitor.as_ref().ok());
            let id = rare(report::refusal(&client.gateway, who, asked, refusal)).await;
            return form.refuse(refusal, id);
        }
    };
    let mut call = Call {
        id: Id::new(),
        arrived,
        client,
        snapshot,
        visitor,
        target,
        head,
        body,
        read: None,
        form,
        question: None,
        consent: None,
        hides_path: false,
    };

    let cleared = clear(&mut call).await;
    let mut consent = call.consent.take();
    let reply = match cleared {
        Err(refusal) => rare(call.refuse(refusal)).await,
        Ok((exchange, permit, treatment)) => {
            let _spend = OnDrop::new(|| {
                if let Some(consent) = consent.take_if(|_| exchange.was_sent()) {
                    consent.spend();
                }
            });
            let reply = exchange
                .answer(pin!(forward(&mut call, &exchange, permit, treatment)))
                .await;
            reply.unwrap_or_else(|refusal| form.refuse(&refusal, exchange.id))
        }
    };
    // A request that never reached its origin may be retried without asking a person again.
    if let Some(consent) = consent {
        rare(consent.give_back()).await;
    }
    reply
}

/// Everything that can refuse a request before it is recorded as going out.
async fn clear(call: &mut Call<'_>) -> Result<(Arc<Exchange>, Permit, Treatment), Refusal> {
    let places = call.visitor.places(call.gateway(), &call.snapshot)?;
    let cap = call.snapshot.cap_per_sandbox(&call.gateway().settings);
    let head_charge = call.visitor.share.head(&call.head, cap)?;

    // Decide: only the policy can make a permit.
    let permit = match call.decide().await? {
        Decision::Permit(permit) => permit,
        Decision::Ask(question) => rare(call.ask(question)).await?,
    };
    let subject = Subject::Request(
        call.target.clone(),
        call.head.headers.clone(),
        call.body_to_keep(),
    );

    // Strip: what was meant for this hop, and the sandbox's own credentials.
    call.head.uri = call.target.path_and_query().clone().into();
    hop::strip_request(&mut call.head.headers, call.target.is_websocket());
    if let Some(service) = permit.service().filter(|_| permit.auth() != Auth::Keep) {
        secrets::strip_request(&mut call.head, service)
            .map_err(|_| Refusal::BadRequest("its query is malformed".into()))?;
        if !service.strip.body.is_empty() {
            rare(call.strip_body(service)).await?;
        }
    }

    // Search what is left for leaks, and take a place under every limit.
    let guard = match permit
        .service()
        .and_then(|service| Some((service, service.leak_guard?)))
    {
        Some((service, mode)) => rare(call.guard(service, mode)).await?,
        None => None,
    };
    let ticket = call.admit(&permit).await?;

    // Reading the body may have taken minutes.
    let gateway = call.gateway();
    call.visitor.confirm(
        gateway,
        &gateway.snapshot.load(),
        &call.target.origin().host,
    )?;

    call.read = None;

    // From here the watchdog can cut the exchange, and its end is recorded however it comes.
    let clearance = Clearance {
        id: call.id,
        arrived: call.arrived,
        visitor: call.visitor.clone(),
        subject,
        hides_path: call.hides_path,
        approval: call.question.take().and_then(|question| question.approval),
        places,
        head_charge,
        ticket,
    };
    let treatment = Treatment::new(&call.snapshot, &call.target, &permit, guard);
    Ok((
        Exchange::begin(call.client, &call.snapshot, clearance, &permit),
        permit,
        treatment,
    ))
}

async fn forward(
    call: &mut Call<'_>,
    exchange: &Arc<Exchange>,
    permit: Permit,
    treatment: Treatment,
) -> Result<Response<Content>, Refusal> {
    let Call {
        client,
        snapshot,
        visitor,
        target,
        head,
        body,
        ..
    } = call;

    // Record: before any lookup, connection or byte.
    exchange.record(snapshot).await?;

    // Ask for a reply that we can read.
    treatment.prepare(&mut head.headers);

    // Inject: the last change, which uses up the permit.
    let pool = snapshot.pool(&permit);
    let upload = Upload::of(mem::take(body), client, exchange)?;
    let (keyring, sandbox) = (&snapshot.keyring, visitor.sandbox());
    let (upload, used) = secrets::inject(permit, keyring, sandbox, target, head, upload).await?;

    // Send: the pool resolves the name, vets the address and verifies the origin.
    exchange.check()?;
    exchange.sending();
    let sent = pool
        .send(exchange.sender(), target.origin(), head, upload)
        .await;
    let (reply, loan) = sent.map_err(|failure| exchange.failed(&failure))?;
    if reply.status() == StatusCode::UNAUTHORIZED {
        used.rejected();
    }

    // Mark the sandbox as having read from the service, then mask: in that order, and before any
    // of the reply reaches it.
    if let Some(service) = &treatment.mark {
        rare(visitor.mark(&client.gateway, service)).await?;
    }
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        rare(reply::upgrade(
            client, exchange, target, treatment, reply, loan,
        ))
        .await
    } else {
        reply::pass_on(exchange, &treatment, reply, loan).await
    }
}

/// The same steps for an opaque tunnel, which has nothing to strip, inject or mask.
pub async fn tunnel(
    client: &Client,
    visitor: &Visitor,
    snapshot: &Snapshot,
    permit: Permit,
    host: &Host,
    port: u16,
) -> Result<Relay, (Refusal, Id)> {
    let gateway = &*client.gateway;
    let cleared = async {
        visitor.confirm(gateway, snapshot, host)?;
        gateway
            .limits
            .check_suspended(visitor.sandbox(), &snapshot.policy)
            .await?;
        Ok(Clearance {
            id: Id::new(),
            arrived: Instant::now(),
            visitor: visitor.clone(),
            subject: Subject::Tunnel(host.clone(), port),
            hides_path: false,
            approval: None,
            places: visitor.places(gateway, snapshot)?,
            head_charge: None,
            ticket: gateway
                .limits
                .admit(
                    visitor.sandbox(),
                    &snapshot.policy,
                    &permit,
                    Usage::Connection,
                )
                .await?,
        })
    };
    let exchange = match cleared.await {
        Ok(clearance) => Exchange::begin(client, snapshot, clearance, &permit),
        Err(refusal) => {
            return Err(
                super::connect::refuse(client, Some(visitor), Some((host, port)), refusal).await,
            );
        }
    };
    let opened = async {
        exchange.record(snapshot).await?;
        let origin = snapshot
            .pool(&permit)
            .tunnel(exchange.sender(), host, port)
            .await;
        let origin = origin.map_err(|failure| exchange.failed(&failure))?;
        if let Some(service) = permit.marks() {
            visitor.mark(gateway, service).await?;
        }
        exchange.replied(StatusCode::OK);
        Ok(Relay::opaque(origin, exchange.clone()))
    };
    exchange
        .answer(pin!(opened))
        .await
        .map_err(|refusal| (refusal, exchange.id))
}
