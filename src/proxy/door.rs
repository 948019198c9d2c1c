//! The ways in. Each learns who is calling and where to, then hands over to the same code.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustls::ServerConfig;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::connect::{self, Handoff, TLS_HANDSHAKE};
use super::inbound::PublishedPort;
use super::namespace::Namespace;
use super::scope::Scope;
use super::session::{self, Stage};
use super::socks;
use super::visitor::Visitor;
use crate::common::runtime::cold::rare;
use crate::common::target::{Host, Scheme};
use crate::net::stream::{Stream, Tcp, peek, rewind};
use crate::policy::Admission;

const MAX_CLIENT_HELLO: usize = 64 * 1024;
/// After this, a connection goes on without the name of its program.
const PROGRAM_LOOKUP: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Door {
    /// HTTP proxy requests and SOCKS5, under TLS if there is a configuration.
    Proxy(Option<Arc<ServerConfig>>),
    /// Connections that a firewall redirected.
    Transparent,
    /// Under `run`, connections to a listed host's own port. The listener may stand for one host.
    Direct(Option<Host>),
    /// Under `run`, connections from the host into the sandbox.
    Published(Arc<PublishedPort>),
}

impl Door {
    pub async fn serve(self, client: Arc<Client>, stream: TcpStream) {
        let stream = Tcp::new(stream, client.controls.clone());
        let first = Box::pin(client.unless_late(async {
            if let Some(namespace) = &client.gateway.settings.namespace
                && !matches!(self, Self::Published(_))
            {
                rare(find_program(&client, &**namespace, &stream.socket)).await;
            }
            match self {
                Self::Proxy(tls) => proxy(&client, stream, tls).await,
                Self::Transparent => {
                    let dialled = redirected_from(&stream.socket);
                    let address = dialled.and_then(host_of);
                    transparent(&client, stream, address, dialled.map(|it| it.port())).await
                }
                Self::Direct(host) => rare(direct(&client, stream, host)).await,
                Self::Published(port) => {
                    rare(port.serve(&client, stream)).await;
                    None
                }
            }
        }));
        if let Some(stage) = first.await.flatten() {
            session::serve(&client, stage).await;
        }
    }
}

/// Before the first read, since a client that has its answer may be gone.
async fn find_program(client: &Client, namespace: &dyn Namespace, stream: &TcpStream) {
    if let (Ok(peer), Ok(local)) = (stream.peer_addr(), stream.local_addr())
        && let Ok(Ok(path)) = timeout(PROGRAM_LOOKUP, namespace.program(peer, local)).await
    {
        client.peer.set_program(path.to_string_lossy().into_owned());
    }
}

async fn proxy(client: &Client, stream: Tcp, tls: Option<Arc<ServerConfig>>) -> Option<Stage> {
    let stream: Stream = match tls {
        None => Box::new(stream),
        Some(config) => {
            let accepted = TlsAcceptor::from(config).accept(stream).await;
            let failed = |error: &_| {
                tracing::warn!(
                    "TLS with {} failed: {error}. Its proxy URL must start with https://",
                    client.peer
                )
            };
            Box::new(accepted.inspect_err(failed).ok()?)
        }
    };
    match peek(stream).await? {
        (socks::VERSION, stream) => socks(client, stream).await,
        (_, stream) => Some(Stage::Http1(stream, Arc::new(Scope::Proxy))),
    }
}

async fn socks(client: &Client, mut stream: Stream) -> Option<Stage> {
    let greeting = socks::greeting(&mut stream).await.ok()?;
    let snapshot = client.gateway.snapshot.load_full();
    let visitor = Visitor::identify(client, &snapshot, greeting.password()).await;
    if let Err(refusal) = &visitor {
        connect::refuse(client, None, None, refusal.clone()).await;
    }
    socks::send(&mut stream, &greeting.answer(visitor.is_ok()))
        .await
        .ok()?;
    let visitor = visitor.ok()?;
    let opened = match socks::destination(&mut stream).await.ok()? {
        Ok((host, port)) => connect::open(client, visitor, &host, port).await,
        Err(refusal) => Err(connect::refuse(client, Some(&visitor), None, refusal).await),
    };
    let refusal = opened.as_ref().err().map(|(refusal, _)| refusal);
    socks::send(&mut stream, &socks::reply(refusal))
        .await
        .ok()?;
    Some(Stage::Handed(stream, opened.ok()?))
}

async fn direct(client: &Client, stream: Tcp, host: Option<Host>) -> Option<Stage> {
    let dialled = stream.socket.local_addr().ok()?;
    let (namespace, port) = (client.gateway.settings.namespace.as_ref()?, dialled.port());
    let host = host.or_else(|| match dialled.ip() {
        ip if ip.is_loopback() => None,
        ip => namespace.name_at(ip).or_else(|| host_of(dialled)),
    });
    // The client's protocol is unknown, so a reset is the only way to say no.
    client.controls.close_means_end.store(true, Relaxed);
    if let Some(host) = &host {
        let snapshot = client.gateway.snapshot.load_full();
        let visitor = Visitor::identify(client, &snapshot, None).await;
        let admission = match &visitor {
            Ok(visitor) => visitor.admit(&snapshot.policy, host, port),
            Err(refusal) => Admission::Refuse(refusal.clone()),
        };
        // At once, since the client may be waiting for the server to speak.
        if let Admission::Refuse(refusal) = admission {
            connect::refuse(client, visitor.as_ref().ok(), Some((host, port)), refusal).await;
            return None;
        }
    }
    let stage = transparent(client, stream, host, Some(port)).await?;
    client.controls.close_means_end.store(false, Relaxed);
    Some(stage)
}

fn host_of(address: SocketAddr) -> Option<Host> {
    Host::parse(&address.ip().to_string()).ok()
}

/// The address that the client dialled gives only the port: the gateway resolves the name itself,
/// so a client cannot pair an allowed name with an address of its choosing.
async fn transparent(
    client: &Client,
    stream: Tcp,
    address: Option<Host>,
    port: Option<u16>,
) -> Option<Stage> {
    let snapshot = client.gateway.snapshot.load_full();
    // A stranger is let in as far as its first request, whose refusal can say why.
    let visitor = Visitor::identify(client, &snapshot, None).await.ok();
    let tunnel = async |host: Option<&Host>| {
        let port = port.unwrap_or(Scheme::Https.default_port());
        let (visitor, host) = visitor.as_ref().zip(host)?;
        let Admission::Tunnel(_) = visitor.admit(&snapshot.policy, host, port) else {
            return None;
        };
        Some(
            connect::open(client, visitor.clone(), host, port)
                .await
                .ok(),
        )
    };
    // Before any reading, since in some protocols the server speaks first.
    if let Some(opened) = tunnel(address.as_ref()).await {
        return Some(Stage::Handed(Box::new(stream), opened?));
    }
    let (first, stream) = peek(Box::new(stream)).await?;
    if first != TLS_HANDSHAKE {
        let scope = Scope::Transparent {
            scheme: Scheme::Http,
            host: None,
            port,
        };
        return Some(Stage::Http1(stream, Arc::new(scope)));
    }
    let (name, stream) = server_name(stream).await?;
    let host = name.or(address)?;
    if let Some(opened) = tunnel(Some(&host)).await {
        return Some(Stage::Handed(stream, opened?));
    }
    let gateway = &client.gateway;
    let may_intercept = match &visitor {
        Some(visitor) => visitor.may_intercept(gateway, host.as_str()),
        None if gateway.interceptor.has_leaf(host.as_str()) => Ok(()),
        None => gateway.shares.strangers.new_host(host.as_str()),
    };
    if let Err(refusal) = may_intercept {
        connect::refuse(client, visitor.as_ref(), None, refusal).await;
        return None;
    }
    Some(Stage::Handed(stream, Handoff::Transparent(host, port)))
}

/// `None` if the client dialled the listener itself.
#[cfg(target_os = "linux")]
pub(super) fn redirected_from(stream: &TcpStream) -> Option<SocketAddr> {
    let (socket, local) = (socket2::SockRef::from(stream), stream.local_addr().ok()?);
    let local = SocketAddr::new(local.ip().to_canonical(), local.port());
    let dialled = if local.is_ipv4() {
        socket.original_dst_v4()
    } else {
        socket.original_dst_v6()
    };
    dialled
        .ok()?
        .as_socket()
        .filter(|&dialled| dialled != local)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn redirected_from(_: &TcpStream) -> Option<SocketAddr> {
    None
}

/// Reads the name from a ClientHello, and puts the bytes back.
async fn server_name(mut stream: Stream) -> Option<(Option<Host>, Stream)> {
    let mut acceptor = rustls::server::Acceptor::default();
    let mut read = Vec::with_capacity(2048);
    let mut fed = 0;
    while read.len() < MAX_CLIENT_HELLO {
        if fed == read.len() && stream.read_buf(&mut read).await.ok()? == 0 {
            break;
        }
        fed += acceptor.read_tls(&mut read.get(fed..)?).ok()?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let name = accepted
                .client_hello()
                .server_name()
                .map(Host::parse)
                .transpose()
                .ok()?;
            return Some((name, rewind(&read, stream)));
        }
    }
    None
}
