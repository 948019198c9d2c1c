//! CONNECT: opens an opaque tunnel, or intercepts TLS to read the requests inside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use http::Request;
use rustls::server::Acceptor;
use tokio::io::copy_bidirectional;
use tokio_rustls::LazyConfigAcceptor;

use super::postgres::DialledServer;
use super::{SessionState, git};
use crate::common::{Body, Host, Origin, Refusal, Scheme, boxed_cold, parse_authority};
use crate::net::stream::{BoxedStream, peek};
use crate::policy::ConnectDecision;
use crate::proxy::authenticated::AuthenticatedSandbox;
use crate::proxy::client::ClientConnection;
use crate::proxy::loopback::LoopbackServer;
use crate::proxy::pipeline::{self, Upgrade};
use crate::proxy::report::RequestSummary;
use crate::proxy::scope::OriginScope;
use crate::telemetry::audit::RequestId;

/// The first byte of a TLS handshake record (RFC 8446 §5.1). No HTTP request starts with it.
pub const TLS_HANDSHAKE: u8 = 22;

/// What takes over a connection after a 200 to CONNECT, or a 101.
pub enum Handoff {
    Inspect {
        host: Host,
        port: u16,
        offers_http2: bool,
    },
    /// TLS on a redirected connection, whose port may be unknown.
    Transparent(Host, Option<u16>),
    Postgres(Host, u16),
    Upgrade(Upgrade),
}

pub async fn handle(
    client: &ClientConnection,
    request: Request<Body>,
) -> Result<Handoff, (Refusal, RequestId)> {
    let snapshot = client.gateway.snapshot.load_full();
    let destination = destination(&request);
    let (head, _) = request.into_parts();
    let sandbox = client.sandbox_for(&snapshot, &head.headers).await;
    match (sandbox, destination) {
        (Ok(sandbox), Ok((host, port))) => {
            let mut handoff = open(client, sandbox, &host, port).await?;
            if let Handoff::Inspect { offers_http2, .. } = &mut handoff {
                *offers_http2 = !git::is_git(&head.headers);
            }
            Ok(handoff)
        }
        (Ok(sandbox), Err(refusal)) => Err(refuse(client, Some(&sandbox), None, refusal).await),
        (Err(refusal), destination) => {
            let destination = destination.as_ref().ok().map(|(host, port)| (host, *port));
            Err(refuse(client, None, destination, refusal).await)
        }
    }
}

/// Judges a request for a connection to `host`, from any kind of listener.
pub async fn open(
    client: &ClientConnection,
    sandbox: AuthenticatedSandbox,
    host: &Host,
    port: u16,
) -> Result<Handoff, (Refusal, RequestId)> {
    let gateway = &*client.gateway;
    let named = (gateway.settings.namespace.as_ref().zip(host.ip()))
        .and_then(|(namespace, address)| namespace.name_at(address));
    let host = named.as_ref().unwrap_or(host);
    if let Some(server) = LoopbackServer::at(client, host, port) {
        let stream =
            (boxed_cold(server.connect()).await).map_err(|refusal| (refusal, RequestId::new()))?;
        return Ok(Handoff::Upgrade(Upgrade::Loopback(stream)));
    }
    let snapshot = gateway.snapshot.load_full();
    let decision = match host.as_str() {
        pipeline::http::internal::HOST => ConnectDecision::Inspect,
        _ => sandbox.judge_connect(&snapshot.policy, host, port),
    };
    let handoff = match decision {
        ConnectDecision::Refuse(refusal) => Err(refusal),
        ConnectDecision::Inspect => {
            (sandbox.admit_interception(gateway, host.as_str())).map(|()| Handoff::Inspect {
                host: host.clone(),
                port,
                offers_http2: true,
            })
        }
        ConnectDecision::Postgres => Ok(Handoff::Postgres(host.clone(), port)),
        ConnectDecision::Tunnel(_) => {
            let tunnel = pipeline::tunnel(client, sandbox.clone(), snapshot, host.clone(), port);
            Ok(Handoff::Upgrade(boxed_cold(tunnel).await?))
        }
    };
    let handoff = match handoff {
        Ok(handoff) => handoff,
        Err(refusal) => {
            return Err(refuse(client, Some(&sandbox), Some((host, port)), refusal).await);
        }
    };
    client.tunnel_owner.get_or_init(|| sandbox);
    Ok(handoff)
}

pub async fn refuse(
    client: &ClientConnection,
    sandbox: Option<&AuthenticatedSandbox>,
    destination: Option<(&Host, u16)>,
    refusal: Refusal,
) -> (Refusal, RequestId) {
    let reporter = client.reporter(sandbox, RequestSummary::connect(destination));
    let id = reporter.refusal(&refusal).await;
    (refusal, id)
}

fn destination(request: &Request<Body>) -> Result<(Host, u16), Refusal> {
    let malformed = || Refusal::BadRequest("CONNECT takes a host and a port, and no body".into());
    let uri = request.uri();
    let authority = uri.authority().filter(|_| uri.scheme().is_none());
    let (host, port) = parse_authority(authority.ok_or_else(malformed)?.as_str())?;
    let port = port.filter(|_| http_body::Body::is_end_stream(request.body()));
    Ok((host, port.ok_or_else(malformed)?))
}

impl Handoff {
    pub async fn run(self, client: &ClientConnection, stream: BoxedStream) -> Option<SessionState> {
        client.head_pending.store(true, Relaxed);
        match self {
            Self::Upgrade(upgrade) => {
                client.controls.reset_on_abort.store(true, Relaxed);
                match upgrade {
                    Upgrade::Relay(relay) => relay.run(stream).await,
                    Upgrade::Loopback(mut server) => {
                        let (_busy, mut stream) = (client.busy(), stream);
                        let _ = boxed_cold(copy_bidirectional(&mut stream, &mut server)).await;
                    }
                }
                None
            }
            Self::Postgres(host, port) => Some(SessionState::Postgres(
                stream,
                DialledServer::Named(host, port),
            )),
            Self::Inspect {
                host,
                port,
                offers_http2,
            } => {
                let inspecting = inspect(client, stream, host, port, offers_http2);
                client.until_timeout(inspecting).await?
            }
            Self::Transparent(host, port) => {
                let scope = |_| OriginScope::Transparent {
                    scheme: Scheme::Https,
                    host: Some(host.clone()),
                    port,
                };
                let intercepting = intercept(client, stream, &host, true, scope);
                client.until_timeout(intercepting).await?
            }
        }
    }
}

async fn inspect(
    client: &ClientConnection,
    stream: BoxedStream,
    host: Host,
    port: u16,
    offers_http2: bool,
) -> Option<SessionState> {
    let origin = |scheme| Origin {
        scheme,
        host: host.clone(),
        port,
    };
    let (first, stream) = peek(stream).await?;
    if first != TLS_HANDSHAKE {
        let scope = OriginScope::Tunnel(origin(Scheme::Http));
        return Some(SessionState::Http1(stream, Arc::new(scope)));
    }
    let scope = |sni_matches| match sni_matches {
        true => OriginScope::Tunnel(origin(Scheme::Https)),
        false => OriginScope::Mismatched(origin(Scheme::Https)),
    };
    intercept(client, stream, &host, offers_http2, scope).await
}

/// Accepts TLS as `host`. `scope` is told whether the client's server name matches it.
async fn intercept(
    client: &ClientConnection,
    stream: BoxedStream,
    host: &Host,
    offers_http2: bool,
    scope: impl FnOnce(bool) -> OriginScope,
) -> Option<SessionState> {
    let handshake = async {
        let interceptor = &client.gateway.interceptor;
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let (mut config, sni_matches) = match start.client_hello().server_name() {
            Some(name) if Host::parse(name).is_ok_and(|name| name == *host) => {
                (interceptor.by_sni(), true)
            }
            Some(name) => {
                let sandbox = client.tunnel_owner.get().context("it named two hosts")?;
                sandbox.admit_interception(&client.gateway, name)?;
                (interceptor.by_sni(), false)
            }
            None => (interceptor.for_host(host.as_str())?, true),
        };
        if !offers_http2 {
            Arc::make_mut(&mut config).alpn_protocols = vec![b"http/1.1".into()];
        }
        let limit = Some(client.buffers().tls_buffer_limit());
        let accepted = start.into_stream_with(config, |tls| tls.set_buffer_limit(limit));
        anyhow::Ok((accepted.await?, sni_matches))
    };
    let done = handshake.await.inspect_err(|error| {
        client.gateway.metrics.handshake_failures.inc();
        let snapshot = client.gateway.snapshot.load();
        tracing::warn!(
            "TLS with {} for {} failed: {error}. Does the client trust the CA? See `keystile env`",
            client.peer.as_str(),
            snapshot.all_secrets.mask_text(host.as_str()),
        );
    });
    let (stream, sni_matches) = done.ok()?;
    client.first_request_pending.store(true, Relaxed);
    client.head_pending.store(false, Relaxed);
    let scope = Arc::new(scope(sni_matches));
    Some(match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => SessionState::Http2(Box::new(stream), scope),
        _ => SessionState::Http1(Box::new(stream), scope),
    })
}
