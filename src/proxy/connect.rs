//! CONNECT: opens an opaque tunnel, or steps into the stream to read the requests inside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use hyper::body::Incoming;
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio_rustls::LazyConfigAcceptor;

use super::body::Content;
use super::client::Client;
use super::relay::Relay;
use super::report::{self, Asked};
use super::session::{Scope, Stage};
use super::{answer, pipeline};
use crate::policy::Admission;
use crate::refusal::Refusal;
use crate::stream::{Stream, rewind};
use crate::target::{Host, Origin, Scheme, parse_authority};

/// The first byte of a TLS handshake record (RFC 8446 §5.1). No HTTP request starts with it.
const TLS_HANDSHAKE: u8 = 22;

/// What takes over a connection after a 200 to CONNECT, or a 101.
pub enum Handoff {
    Inspect(Host, u16),
    Relay(Box<Relay>),
}

pub async fn handle(client: &Arc<Client>, request: Request<Incoming>) -> Response<Content> {
    let gateway = &client.gateway;
    let refuse = async |asked, refusal| {
        let id = report::refusal(gateway, client.peer, asked, &refusal).await;
        answer::plain(&refusal, id)
    };
    let (host, port) = match destination(&request) {
        Ok(destination) => destination,
        Err(refusal) => return refuse(Asked::connect(None), refusal).await,
    };
    let snapshot = gateway.snapshot.load_full();
    let handoff = match snapshot.policy.admit(&host, port) {
        Admission::Refuse(refusal) => {
            return refuse(Asked::connect(Some((&host, port))), refusal).await;
        }
        Admission::Inspect => Handoff::Inspect(host.clone(), port),
        Admission::Tunnel(permit) => {
            match pipeline::tunnel(client, &snapshot, permit, &host, port).await {
                Ok(relay) => Handoff::Relay(Box::new(relay)),
                Err((refusal, id)) => return answer::plain(&refusal, id),
            }
        }
    };
    *client.handoff.lock() = Some(handoff);
    Response::new(Content::empty())
}

fn destination(request: &Request<Incoming>) -> Result<(Host, u16), Refusal> {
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
    pub async fn run(self, client: &Arc<Client>, stream: Stream) -> Option<Stage> {
        match self {
            Self::Relay(relay) => {
                relay.run(stream).await;
                None
            }
            Self::Inspect(host, port) => {
                client.awaited.store(true, Relaxed);
                client
                    .unless_told(inspect(client, stream, host, port))
                    .await?
            }
        }
    }
}

async fn inspect(client: &Client, mut stream: Stream, host: Host, port: u16) -> Option<Stage> {
    let mut first = Vec::with_capacity(2048);
    stream.read_buf(&mut first).await.ok()?;
    let stream = rewind(&first, stream);
    if *first.first()? != TLS_HANDSHAKE {
        let origin = Origin {
            scheme: Scheme::Http,
            host,
            port,
        };
        return Some(Stage::Http1(stream, Arc::new(Scope::Tunnel(origin))));
    }
    let origin = Origin {
        scheme: Scheme::Https,
        host,
        port,
    };
    let stage = intercept(client, stream, &origin).await.inspect_err(|error| {
        client.gateway.metrics.handshake_failures.inc();
        let snapshot = client.gateway.snapshot.load();
        tracing::warn!(
            "TLS with {} for {} failed: {error}. Does the client trust the CA? See `keystile env`",
            client.peer,
            snapshot.all_secrets.text(origin.host.as_str()),
        );
    });
    client.awaited.store(false, Relaxed);
    stage.ok()
}

async fn intercept(client: &Client, stream: Stream, origin: &Origin) -> anyhow::Result<Stage> {
    let interceptor = &client.gateway.interceptor;
    let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
    let (config, agrees) = match start.client_hello().server_name() {
        Some(name) => (
            interceptor.by_sni(),
            Host::parse(name).is_ok_and(|host| host == origin.host),
        ),
        None => (interceptor.for_host(origin.host.as_str())?, true),
    };
    let scope = Arc::new(if agrees {
        Scope::Tunnel(origin.clone())
    } else {
        Scope::Mismatched(origin.clone())
    });
    let stream = start.into_stream(config).await?;
    Ok(match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => Stage::Http2(Box::new(stream), scope),
        _ => Stage::Http1(Box::new(stream), scope),
    })
}
