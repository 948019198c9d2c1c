//! Takes connections from the proxy's listener, up to the cap.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::client::Client;
use super::report::{self, Asked, Who};
use super::{Door, Gateway, answer, session};
use crate::refusal::Refusal;

/// Connections past the cap that are being told so; any more are just closed.
const MAX_TURNED_AWAY: usize = 16;
const PAUSE: Duration = Duration::from_millis(50);

/// Runs until it is dropped, which closes the listener.
pub async fn accept(listener: TcpListener, door: Door, gateway: Arc<Gateway>) {
    let turned_away = Arc::new(Semaphore::new(MAX_TURNED_AWAY));
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok((stream, peer)) => (
                stream,
                SocketAddr::new(peer.ip().to_canonical(), peer.port()),
            ),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE).await;
                continue;
            }
        };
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
    }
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

async fn turn_away(gateway: &Gateway, peer: SocketAddr, stream: TcpStream) {
    let refusal = Refusal::Overloaded("it has as many connections as it can take".into());
    let id = report::refusal(
        gateway,
        Who {
            peer,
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
