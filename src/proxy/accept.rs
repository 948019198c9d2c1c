//! Takes connections from the proxy's listener, up to the cap.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::local_user::UserLookup;
use super::peer::Peer;
use super::report::{self, Asked, Who};
use super::{Door, Gateway, Snapshot, answer, session};
use crate::common::refusal::Refusal;

/// How many connections the system may hold for us to accept.
pub const BACKLOG: u32 = 4096;
/// Connections past the cap that are being told so; any more are just closed.
const MAX_TURNED_AWAY: usize = 16;
const PAUSE: Duration = Duration::from_millis(50);

/// Adds listeners to a running gateway.
#[derive(Clone)]
pub struct Listeners {
    pub gateway: Arc<Gateway>,
    pub closing: CancellationToken,
}

impl Listeners {
    pub fn add(&self, listener: std::net::TcpListener, door: Door) {
        let Self { gateway, closing } = self.clone();
        match (listener.set_nonblocking(true)).and_then(|()| listener.try_into()) {
            Ok(listener) => drop(tokio::spawn(accept(listener, door, gateway, closing))),
            Err(error) => tracing::warn!("cannot use a listener: {error}"),
        }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.gateway.snapshot.load_full()
    }
}

/// Runs until `closing`, and then takes those that the system has already said yes to.
pub async fn accept(
    listener: TcpListener,
    door: Door,
    gateway: Arc<Gateway>,
    closing: CancellationToken,
) {
    let turned_away = Arc::new(Semaphore::new(MAX_TURNED_AWAY));
    let is_exposed = (listener.local_addr()).is_ok_and(|address| !address.ip().is_loopback());
    let served = (gateway.settings.local_users.as_deref()).filter(|_| !is_exposed);
    let users = served.map(|served| UserLookup::new(served, &door));
    let take = |stream: TcpStream, address: SocketAddr| {
        let mut peer = match gateway.settings.namespace {
            Some(_) => Peer::local(address),
            None => Peer::new(address),
        };
        if let Some(users) = &users {
            peer.user = users.of(&stream, address);
        }
        if has_room(&gateway) {
            let _ = stream.set_nodelay(true);
            Client::spawn(&gateway, peer, |client| door.clone().serve(client, stream));
        } else if let Ok(turn) = turned_away.clone().try_acquire_owned() {
            let gateway = gateway.clone();
            tokio::spawn(async move {
                turn_away(&gateway, peer, stream).await;
                drop(turn);
            });
        }
    };
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => take(stream, peer),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    };
    closing.run_until_cancelled(accepting).await;
    // Past the runtime, which may not have heard of them yet.
    let queued = listener.into_std().into_iter().flat_map(|listener| {
        std::iter::from_fn(move || {
            let (stream, peer) = listener.accept().ok()?;
            stream.set_nonblocking(true).ok()?;
            Some((TcpStream::from_std(stream).ok()?, peer))
        })
    });
    queued
        .take(BACKLOG as usize)
        .for_each(|(stream, peer)| take(stream, peer));
}

fn has_room(gateway: &Gateway) -> bool {
    let Gateway {
        clients,
        settings,
        snapshot,
        ..
    } = gateway;
    let shared = !snapshot.load().policy.roles().is_empty();
    let made_room = shared && clients.evict_stranger(settings.max_connections.div_ceil(4));
    made_room || clients.len() < settings.max_connections
}

async fn turn_away(gateway: &Gateway, peer: Peer, stream: TcpStream) {
    let refusal = Refusal::Overloaded("it has as many connections as it can take".into());
    let id = report::refusal(
        gateway,
        Who {
            peer: &peer,
            sandbox: None,
        },
        Asked::default(),
        &refusal,
    )
    .await;
    let reply = answer::on_the_wire(&refusal, id);
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        session::close(Box::new(stream), &reply),
    )
    .await;
}
