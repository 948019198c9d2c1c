//! The accept loop, with the cap on connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::ListenerKind;
use super::transparent::original_destination;
use crate::common::Refusal;
use crate::net::netlink::Netlink;
use crate::protocols::postgres;
use crate::proxy::client::ClientConnection;
use crate::proxy::peer::{LocalUser, Peer};
use crate::proxy::report::{Reporter, RequestSummary};
use crate::proxy::{Gateway, Snapshot, refusal_format, session};

/// The listen backlog.
pub const BACKLOG: u32 = 4096;
/// How many connections past the cap get a refusal at one time. Further ones are just closed.
const MAX_REFUSING: usize = 16;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// Adds listeners to a running gateway.
#[derive(Clone)]
pub struct Listeners {
    pub gateway: Arc<Gateway>,
    pub closing: CancellationToken,
}

impl Listeners {
    pub fn add(&self, listener: std::net::TcpListener, kind: ListenerKind) {
        let Self { gateway, closing } = self.clone();
        match (listener.set_nonblocking(true)).and_then(|()| listener.try_into()) {
            Ok(listener) => drop(tokio::spawn(accept(listener, kind, gateway, closing))),
            Err(error) => tracing::warn!("cannot use a listener: {error}"),
        }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.gateway.snapshot.load_full()
    }
}

/// Runs until `closing`, and then accepts the connections that are already in the backlog.
pub async fn accept(
    listener: TcpListener,
    kind: ListenerKind,
    gateway: Arc<Gateway>,
    closing: CancellationToken,
) {
    let refusing = Arc::new(Semaphore::new(MAX_REFUSING));
    let is_exposed = (listener.local_addr()).is_ok_and(|address| !address.ip().is_loopback());
    let served = (gateway.settings.local_users.as_deref()).filter(|_| !is_exposed);
    let users = served.map(|served| UserLookup::new(served, &kind));
    let take = |stream: TcpStream, address: SocketAddr| {
        let mut peer = match gateway.settings.namespace {
            Some(_) => Peer::with_program(address),
            None => Peer::new(address),
        };
        if let Some(users) = &users {
            peer.user = users.of(&stream, address);
        }
        if has_capacity(&gateway) {
            let _ = stream.set_nodelay(true);
            ClientConnection::spawn(&gateway, peer, |client| kind.clone().serve(client, stream));
        } else if let Ok(slot) = refusing.clone().try_acquire_owned() {
            let (gateway, kind) = (gateway.clone(), kind.clone());
            tokio::spawn(async move {
                refuse_overloaded(&gateway, &kind, peer, stream).await;
                drop(slot);
            });
        }
    };
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => take(stream, peer),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    };
    closing.run_until_cancelled(accepting).await;
    // Uses the std listener, since the runtime may not have seen the readiness event yet.
    let queued = listener.into_std().into_iter().flat_map(|listener| {
        std::iter::from_fn(move || {
            let (stream, peer) = listener.accept().ok()?;
            stream.set_nonblocking(true).ok()?;
            Some((TcpStream::from_std(stream).ok()?, peer))
        })
    });
    for (stream, peer) in queued.take(BACKLOG as usize) {
        take(stream, peer);
    }
}

fn has_capacity(gateway: &Gateway) -> bool {
    let (clients, settings) = (&gateway.clients, &gateway.settings);
    let shared = !gateway.snapshot.load().policy.is_anonymous();
    let evicted = shared && clients.evict_unauthenticated(settings.max_connections.div_ceil(4));
    evicted || clients.len() < settings.max_connections
}

async fn refuse_overloaded(gateway: &Gateway, kind: &ListenerKind, peer: Peer, stream: TcpStream) {
    let refusal = Refusal::Overloaded("it has as many connections as it can take".into());
    let reporter = Reporter {
        claimed_id: None,
        gateway,
        peer: &peer,
        sandbox: None,
        summary: RequestSummary::default(),
    };
    let id = reporter.refusal(&refusal).await;
    let response = match kind {
        ListenerKind::Postgres => postgres::message::fatal(&refusal, id),
        _ => refusal_format::http1_bytes(&refusal, id),
    };
    let closing = session::close(Box::new(stream), &response);
    let _ = timeout(Duration::from_secs(1), closing).await;
}

/// Finds the user who owns a loopback client's socket. Every user of a machine can reach loopback,
/// so without a login that is the only thing that protects the secrets.
struct UserLookup<'a> {
    served: &'a [u32],
    is_transparent: bool,
    diag: io::Result<Netlink>,
}

impl<'a> UserLookup<'a> {
    fn new(served: &'a [u32], kind: &ListenerKind) -> Self {
        Self {
            served,
            is_transparent: matches!(kind, ListenerKind::Transparent),
            diag: Netlink::sock_diag(),
        }
    }

    /// The kernel answers within the call, so this does not block.
    fn of(&self, stream: &TcpStream, client: SocketAddr) -> LocalUser {
        let canonical = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        let (Ok(local), Ok(diag)) = (stream.local_addr(), &self.diag) else {
            return LocalUser::Unknown;
        };
        let redirected = self.is_transparent.then(|| original_destination(stream));
        let server = redirected.flatten().unwrap_or(local);
        match diag.tcp_socket_owner(canonical(client), canonical(server)) {
            Ok(socket) if self.served.contains(&socket.uid) => LocalUser::Served,
            Ok(_) => LocalUser::Other,
            Err(_) => LocalUser::Unknown,
        }
    }
}
