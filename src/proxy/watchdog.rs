//! One task that looks over every open connection a few times a second. It keeps all the timeouts
//! and ends the streams that have lost their permission, so the data path needs no timers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::client::{Client, Order};
use super::exchange::Exchange;
use super::{Gateway, Snapshot};
use crate::marks::{self, Marks};

const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SWEEP: u64 = 5;
/// How long a connection may go without a request.
const IDLE: Duration = Duration::from_secs(10 * 60);
/// How long a connection has to act on being told to end, before it is dropped.
const GRACE: Duration = Duration::from_millis(500);

pub async fn watch(gateway: Arc<Gateway>) {
    for tick in 0_u64.. {
        tokio::time::sleep(TICK).await;
        let (snapshot, now) = (gateway.snapshot.load_full(), Instant::now());
        for client in gateway.clients.all() {
            review(&client, &snapshot, now);
        }
        if tick % TICKS_PER_SWEEP == 0 {
            snapshot.sweep(now);
            gateway.shares.sweep(now);
            gateway.audit.note_unlisted();
        }
    }
}

/// Brings marks that were set or cleared through another process to the streams open here.
pub async fn follow_marks(gateway: Arc<Gateway>) {
    let mut cursor = None;
    loop {
        tokio::time::sleep(TICK).await;
        if !gateway.snapshot.load().policy.uses_marks() {
            continue;
        }
        let Ok(changes) = gateway.store.changes::<Marks>(marks::KIND, cursor).await else {
            continue;
        };
        cursor = Some(changes.cursor);
        for share in changes
            .deleted
            .iter()
            .filter_map(|id| gateway.shares.find(id))
        {
            share.marks.store(Arc::default());
        }
        for entry in changes.put {
            if let Some(share) = gateway.shares.find(&entry.key) {
                share.add_marks(entry.value);
            }
        }
    }
}

fn review(client: &Client, snapshot: &Snapshot, now: Instant) {
    let exchanges = client.exchanges();
    // A cut exchange that stays is held by a client who neither reads nor sends.
    let is_stuck =
        |exchange: &&Arc<Exchange>| exchange.review(snapshot, now) > GRACE && exchange.is_cut();
    let stuck = exchanges.iter().filter(is_stuck).count();
    let quiet = client.quiet_for(!exchanges.is_empty(), now);
    if !exchanges.is_empty() {
        if stuck == exchanges.len() {
            client.abort();
        }
    } else if quiet > IDLE + GRACE {
        client.abort();
    } else if client.awaited.load(Relaxed) && quiet > client.gateway.settings.head_timeout {
        client.tell(Order::TimeOut);
    } else if quiet > IDLE {
        client.tell(Order::Finish);
    }
}
