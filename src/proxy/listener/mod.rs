//! The listeners. Each kind finds the client's identity and destination, then starts a session.

mod accept;
mod published;
pub mod socks;
mod transparent;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub use accept::{BACKLOG, Listeners, accept};
pub use published::PublishedPort;

use super::client::ClientConnection;
use super::namespace::Namespace;
use super::scope::OriginScope;
use super::session::postgres::DialledServer;
use super::session::{self, SessionState, connect};
use crate::common::{Host, boxed_cold};
use crate::net::stream::{BoxedStream, TcpConnection, peek};
use crate::net::tls::ProxyTls;

/// After this time, a connection goes on without the path of its program.
const PROGRAM_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum ListenerKind {
    /// HTTP proxy requests and SOCKS5, under TLS if there is a configuration.
    Proxy(Option<Arc<ProxyTls>>),
    /// Connections that a firewall redirected.
    Transparent,
    /// Under `run`, connections to a listed host's own port. `Some` if it serves only one host.
    Direct(Option<Host>),
    /// PostgreSQL clients.
    Postgres,
    /// Under `run`, connections from the host into the sandbox.
    Published(Arc<PublishedPort>),
}

impl ListenerKind {
    async fn serve(self, client: Arc<ClientConnection>, stream: TcpStream) {
        let stream = TcpConnection::new(stream, client.controls.clone());
        let first = Box::pin(client.until_timeout(async {
            if let Some(namespace) = &client.gateway.settings.namespace
                && !matches!(self, Self::Published(_))
            {
                boxed_cold(find_program(&client, &**namespace, &stream.socket)).await;
            }
            match self {
                Self::Proxy(tls) => proxy(&client, stream, tls).await,
                Self::Transparent => transparent::redirected(&client, stream).await,
                Self::Direct(host) => boxed_cold(transparent::direct(&client, stream, host)).await,
                Self::Postgres => {
                    let address = stream.socket.local_addr().ok();
                    let server = DialledServer::Listener(address.and_then(transparent::host_of));
                    Some(SessionState::Postgres(Box::new(stream), server))
                }
                Self::Published(port) => {
                    boxed_cold(port.serve(&client, stream)).await;
                    None
                }
            }
        }));
        if let Some(state) = first.await.flatten() {
            session::serve(&client, state).await;
        }
    }
}

/// Runs before the first read, since a client that has its response may already have exited.
async fn find_program(client: &ClientConnection, namespace: &dyn Namespace, stream: &TcpStream) {
    if let (Ok(peer), Ok(local)) = (stream.peer_addr(), stream.local_addr())
        && let Ok(Ok(path)) = timeout(PROGRAM_LOOKUP_TIMEOUT, namespace.program(peer, local)).await
    {
        client.peer.set_program(path.to_string_lossy().into_owned());
    }
}

async fn proxy(
    client: &ClientConnection,
    stream: TcpConnection,
    tls: Option<Arc<ProxyTls>>,
) -> Option<SessionState> {
    let stream: BoxedStream = match tls {
        None => Box::new(stream),
        Some(tls) => {
            let config = match client
                .gateway
                .snapshot
                .load()
                .policy
                .role_index()
                .takes_certificates()
            {
                true => tls.asking_for_certificate.clone(),
                false => tls.plain.clone(),
            };
            let accepted = TlsAcceptor::from(config).accept(stream).await;
            let (peer, hint) = (
                client.peer.as_str(),
                "Its proxy URL must start with https://",
            );
            let failed = |error: &_| tracing::warn!("TLS with {peer} failed: {error}. {hint}");
            let stream = accepted.inspect_err(failed).ok()?;
            if let Some(chain) = stream.get_ref().1.peer_certificates() {
                client.certificates.get_or_init(|| chain.into());
            }
            Box::new(stream)
        }
    };
    match peek(stream).await? {
        (socks::VERSION, stream) => socks(client, stream).await,
        (_, stream) => Some(SessionState::Http1(stream, Arc::new(OriginScope::Proxy))),
    }
}

async fn socks(client: &ClientConnection, mut stream: BoxedStream) -> Option<SessionState> {
    let greeting = socks::greeting(&mut stream).await.ok()?;
    let snapshot = client.gateway.snapshot.load_full();
    let sandbox = client.authenticate(&snapshot, greeting.password()).await;
    if let Err(refusal) = &sandbox {
        connect::refuse(client, None, None, refusal.clone()).await;
    }
    let status = greeting.status(sandbox.is_ok());
    socks::send(&mut stream, &status).await.ok()?;
    let sandbox = sandbox.ok()?;
    let opened = match socks::destination(&mut stream).await.ok()? {
        Ok((host, port)) => connect::open(client, sandbox, &host, port).await,
        Err(refusal) => Err(connect::refuse(client, Some(&sandbox), None, refusal).await),
    };
    let reply = socks::reply(opened.as_ref().err().map(|(refusal, _)| refusal));
    socks::send(&mut stream, &reply).await.ok()?;
    Some(SessionState::Handoff(stream, opened.ok()?))
}
