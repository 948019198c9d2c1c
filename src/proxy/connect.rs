//! CONNECT: opens an opaque tunnel, or steps into the stream to read the requests inside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use http::{Request, Response};
use rustls::server::Acceptor;
use tokio_rustls::LazyConfigAcceptor;

use super::body::Content;
use super::client::Client;
use super::loopback::OwnServer;
use super::relay::Relay;
use super::report::{self, Asked, Who};
use super::scope::Scope;
use super::session::Stage;
use super::visitor::Visitor;
use super::{answer, pipeline};
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::common::target::{Host, Origin, Scheme, parse_authority};
use crate::net::stream::{Stream, peek};
use crate::policy::Admission;
use crate::telemetry::audit::Id;

/// The first byte of a TLS handshake record (RFC 8446 §5.1). No HTTP request starts with it.
pub const TLS_HANDSHAKE: u8 = 22;

/// What takes over a connection after a 200 to CONNECT, or a 101.
pub enum Handoff {
    Inspect(Host, u16),
    /// TLS on a redirected connection, whose port may be unknown.
    Transparent(Host, Option<u16>),
    Relay(Box<Relay>),
    /// To one of the sandbox's own servers.
    Loopback(Stream),
}

pub async fn handle(
    client: &Client,
    request: Request<crate::common::body::Body>,
) -> Response<Content> {
    let snapshot = client.gateway.snapshot.load_full();
    let destination = destination(&request);
    let (head, _) = request.into_parts();
    let opened = match (
        Visitor::of(client, &snapshot, &head.headers).await,
        destination,
    ) {
        (Ok(visitor), Ok((host, port))) => open(client, visitor, &host, port).await,
        (Ok(visitor), Err(refusal)) => Err(refuse(client, Some(&visitor), None, refusal).await),
        (Err(refusal), destination) => {
            let destination = destination.as_ref().ok().map(|(host, port)| (host, *port));
            Err(refuse(client, None, destination, refusal).await)
        }
    };
    match opened {
        Ok(handoff) => {
            *client.handoff.lock() = Some(handoff);
            Response::new(Content::empty())
        }
        Err((refusal, id)) => answer::plain(&refusal, id),
    }
}

/// Judges a sandbox's wish for a connection to `host`, by whichever door it came.
pub async fn open(
    client: &Client,
    visitor: Visitor,
    host: &Host,
    port: u16,
) -> Result<Handoff, (Refusal, Id)> {
    let gateway = &*client.gateway;
    let named = (gateway.settings.namespace.as_ref().zip(host.ip()))
        .and_then(|(namespace, address)| namespace.name_at(address));
    let host = named.as_ref().unwrap_or(host);
    if let Some(server) = OwnServer::at(client, host, port) {
        let connected = rare(server.connect()).await;
        return (connected.map(Handoff::Loopback)).map_err(|refusal| (refusal, Id::new()));
    }
    let snapshot = gateway.snapshot.load_full();
    let admitted = match visitor.admit(&snapshot.policy, host, port) {
        Admission::Refuse(refusal) => Err(refusal),
        Admission::Inspect => visitor.may_intercept(gateway, host.as_str()).map(|()| None),
        Admission::Tunnel(permit) => Ok(Some(permit)),
    };
    let handoff = match admitted {
        Err(refusal) => {
            return Err(refuse(client, Some(&visitor), Some((host, port)), refusal).await);
        }
        Ok(None) => Handoff::Inspect(host.clone(), port),
        Ok(Some(permit)) => {
            let relay = rare(pipeline::tunnel(
                client, &visitor, &snapshot, permit, host, port,
            ));
            Handoff::Relay(Box::new(relay.await?))
        }
    };
    client.visitor.get_or_init(|| visitor);
    Ok(handoff)
}

pub async fn refuse(
    client: &Client,
    visitor: Option<&Visitor>,
    destination: Option<(&Host, u16)>,
    refusal: Refusal,
) -> (Refusal, Id) {
    let id = report::refusal(
        &client.gateway,
        Who::of(client, visitor),
        Asked::connect(destination),
        &refusal,
    )
    .await;
    (refusal, id)
}

fn destination(request: &Request<crate::common::body::Body>) -> Result<(Host, u16), Refusal> {
    let malformed = || Refusal::BadRequest("CONNECT takes a host and a port, and no body".into());
    let authority = request
        .uri()
        .authority()
        .filter(|_| request.uri().scheme().is_none());
    let (host, port) = parse_authority(authority.ok_or_else(malformed)?.as_str())?;
    let port = port.filter(|_| http_body::Body::is_end_stream(request.body()));
    Ok((host, port.ok_or_else(malformed)?))
}

impl Handoff {
    pub async fn run(self, client: &Client, stream: Stream) -> Option<Stage> {
        client.awaited.store(true, Relaxed);
        match self {
            Self::Relay(relay) => {
                client.controls.close_means_end.store(true, Relaxed);
                relay.run(stream).await;
                None
            }
            Self::Loopback(mut server) => {
                let (_busy, mut stream) = (client.busy(), stream);
                client.controls.close_means_end.store(true, Relaxed);
                let _ = rare(tokio::io::copy_bidirectional(&mut stream, &mut server)).await;
                None
            }
            Self::Inspect(host, port) => {
                client
                    .unless_late(inspect(client, stream, host, port))
                    .await?
            }
            Self::Transparent(host, port) => {
                let scope = |_| Scope::Transparent {
                    scheme: Scheme::Https,
                    host: Some(host.clone()),
                    port,
                };
                client
                    .unless_late(intercept(client, stream, &host, scope))
                    .await?
            }
        }
    }
}

async fn inspect(client: &Client, stream: Stream, host: Host, port: u16) -> Option<Stage> {
    let origin = |scheme| Origin {
        scheme,
        host: host.clone(),
        port,
    };
    let (first, stream) = peek(stream).await?;
    if first != TLS_HANDSHAKE {
        return Some(Stage::Http1(
            stream,
            Arc::new(Scope::Tunnel(origin(Scheme::Http))),
        ));
    }
    let scope = |agrees| {
        if agrees {
            Scope::Tunnel(origin(Scheme::Https))
        } else {
            Scope::Mismatched(origin(Scheme::Https))
        }
    };
    intercept(client, stream, &host, scope).await
}

/// Answers TLS as `host`. `scope` is told whether the client's server name agrees with it.
async fn intercept(
    client: &Client,
    stream: Stream,
    host: &Host,
    scope: impl FnOnce(bool) -> Scope,
) -> Option<Stage> {
    let handshake = async {
        let interceptor = &client.gateway.interceptor;
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let (config, agrees) = match start.client_hello().server_name() {
            Some(name) if Host::parse(name).is_ok_and(|name| name == *host) => {
                (interceptor.by_sni(), true)
            }
            Some(name) => {
                let visitor = client.visitor.get().context("it named two hosts")?;
                visitor.may_intercept(&client.gateway, name)?;
                (interceptor.by_sni(), false)
            }
            None => (interceptor.for_host(host.as_str())?, true),
        };
        let limit = Some(client.buffers().tls());
        let accepted = start.into_stream_with(config, |tls| tls.set_buffer_limit(limit));
        anyhow::Ok((accepted.await?, agrees))
    };
    let done = handshake.await.inspect_err(|error| {
        client.gateway.metrics.handshake_failures.inc();
        tracing::warn!(
            "TLS with {} for {} failed: {error}. Does the client trust the CA? See `keystile env`",
            client.peer,
            client
                .gateway
                .snapshot
                .load()
                .all_secrets
                .text(host.as_str()),
        );
    });
    let (stream, agrees) = done.ok()?;
    client.unused.store(true, Relaxed);
    client.awaited.store(false, Relaxed);
    let scope = Arc::new(scope(agrees));
    Some(match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => Stage::Http2(Box::new(stream), scope),
        _ => Stage::Http1(Box::new(stream), scope),
    })
}
