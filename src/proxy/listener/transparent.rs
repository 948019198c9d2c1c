//! Connections whose client does not know of the proxy: those that a firewall redirected, and those
//! made directly to a listed host under `run`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::common::{Host, Scheme};
use crate::net::stream::{BoxedStream, TcpConnection, peek, rewind};
use crate::policy::ConnectDecision;
use crate::proxy::client::ClientConnection;
use crate::proxy::scope::OriginScope;
use crate::proxy::session::SessionState;
use crate::proxy::session::connect::{self, Handoff, TLS_HANDSHAKE};
use crate::proxy::session::postgres::DialledServer;

const MAX_CLIENT_HELLO: usize = 64 * 1024;

pub async fn redirected(client: &ClientConnection, stream: TcpConnection) -> Option<SessionState> {
    let dialled = original_destination(&stream.socket);
    let port = dialled.map(|it| it.port());
    transparent(client, stream, dialled.and_then(host_of), port).await
}

pub async fn direct(
    client: &ClientConnection,
    stream: TcpConnection,
    host: Option<Host>,
) -> Option<SessionState> {
    let dialled = stream.socket.local_addr().ok()?;
    let (namespace, port) = (client.gateway.settings.namespace.as_ref()?, dialled.port());
    let host = host.or_else(|| match dialled.ip() {
        ip if ip.is_loopback() => None,
        ip => namespace.name_at(ip).or_else(|| host_of(dialled)),
    });
    // The client's protocol is unknown, so a reset is the only way to refuse.
    client.controls.reset_on_abort.store(true, Relaxed);
    if let Some(host) = &host {
        let snapshot = client.gateway.snapshot.load_full();
        let sandbox = client.authenticate(&snapshot, None).await;
        let decision = match &sandbox {
            Ok(sandbox) => sandbox.judge_connect(&snapshot.policy, host, port),
            Err(refusal) => ConnectDecision::Refuse(refusal.clone()),
        };
        // Refuse at once, since the client may be waiting for the server to send first.
        if let ConnectDecision::Refuse(refusal) = decision {
            connect::refuse(client, sandbox.as_ref().ok(), Some((host, port)), refusal).await;
            return None;
        }
    }
    let state = transparent(client, stream, host, Some(port)).await?;
    client.controls.reset_on_abort.store(false, Relaxed);
    Some(state)
}

pub fn host_of(address: SocketAddr) -> Option<Host> {
    Host::parse(&address.ip().to_canonical().to_string()).ok()
}

/// The address that the client dialled gives only the port: the gateway resolves the name itself,
/// so a client cannot pair an allowed name with an address of its choosing.
async fn transparent(
    client: &ClientConnection,
    stream: TcpConnection,
    address: Option<Host>,
    port: Option<u16>,
) -> Option<SessionState> {
    let snapshot = client.gateway.snapshot.load_full();
    // An unknown client gets as far as its first request, whose refusal can give a reason.
    let sandbox = client.authenticate(&snapshot, None).await.ok();
    let tunnel = async |host: Option<&Host>| {
        let port = port.unwrap_or(Scheme::Https.default_port());
        let (sandbox, host) = sandbox.as_ref().zip(host)?;
        let (ConnectDecision::Tunnel(_) | ConnectDecision::Postgres) =
            sandbox.judge_connect(&snapshot.policy, host, port)
        else {
            return None;
        };
        let opened = connect::open(client, sandbox.clone(), host, port).await;
        Some(opened.ok())
    };
    // Before any read, since in some protocols the server sends first.
    if let Some(opened) = tunnel(address.as_ref()).await {
        return Some(SessionState::Handoff(Box::new(stream), opened?));
    }
    let (first, stream) = peek(Box::new(stream)).await?;
    // A PostgreSQL client begins with a length, whose first byte is zero.
    if let Some(port) = port.filter(|_| first == 0 && snapshot.policy.has_databases()) {
        let server = DialledServer::Redirected(address, port);
        return Some(SessionState::Postgres(stream, server));
    }
    if first != TLS_HANDSHAKE {
        let scope = OriginScope::Transparent {
            scheme: Scheme::Http,
            host: None,
            port,
        };
        return Some(SessionState::Http1(stream, Arc::new(scope)));
    }
    let (name, stream) = server_name(stream).await?;
    let host = name.or(address)?;
    if let Some(opened) = tunnel(Some(&host)).await {
        return Some(SessionState::Handoff(stream, opened?));
    }
    let gateway = &client.gateway;
    let admitted = match &sandbox {
        Some(sandbox) => sandbox.admit_interception(gateway, host.as_str()),
        None if gateway.interceptor.has_leaf(host.as_str()) => Ok(()),
        None => gateway.quotas.unauthenticated.admit_new_host(host.as_str()),
    };
    if let Err(refusal) = admitted {
        connect::refuse(client, sandbox.as_ref(), None, refusal).await;
        return None;
    }
    let handoff = Handoff::Transparent(host, port);
    Some(SessionState::Handoff(stream, handoff))
}

/// `None` if the client dialled the listener itself.
#[cfg(target_os = "linux")]
pub fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let (socket, local) = (socket2::SockRef::from(stream), stream.local_addr().ok()?);
    let local = SocketAddr::new(local.ip().to_canonical(), local.port());
    let dialled = if local.is_ipv4() {
        socket.original_dst_v4()
    } else {
        socket.original_dst_v6()
    };
    dialled.ok()?.as_socket().filter(|&it| it != local)
}

#[cfg(not(target_os = "linux"))]
pub fn original_destination(_: &TcpStream) -> Option<SocketAddr> {
    None
}

/// Reads the server name from a ClientHello, and returns a stream that replays those bytes.
async fn server_name(mut stream: BoxedStream) -> Option<(Option<Host>, BoxedStream)> {
    let mut acceptor = rustls::server::Acceptor::default();
    let mut read = Vec::with_capacity(2048);
    let mut fed = 0;
    while read.len() < MAX_CLIENT_HELLO {
        if fed == read.len() && stream.read_buf(&mut read).await.ok()? == 0 {
            break;
        }
        fed += acceptor.read_tls(&mut read.get(fed..)?).ok()?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let name = accepted.client_hello().server_name().map(Host::parse);
            let name = name.transpose().ok()?;
            return Some((name, rewind(&read, stream)));
        }
    }
    None
}
