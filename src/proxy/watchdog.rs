//! One task that looks over every open connection a few times a second. It keeps all the timeouts
//! and ends the streams that have lost their permission, so the data path needs no timers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::client::Client;
use super::exchange::{Cut, Exchange};
use super::{Gateway, Snapshot};
use crate::access::marks::{self, Marks};
use crate::common::refusal::Refusal;
use crate::policy::Role;
use crate::store::Cursor;

const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SWEEP: u64 = 5;
/// How long a connection may go without a request during a drain. A busy client's next request may
/// be on its way, and would be lost.
const IDLE_IN_DRAIN: Duration = Duration::from_secs(1);
/// How long a drain waits for a handshake, a head, or a tunnel's first request.
const DUE_IN_DRAIN: Duration = Duration::from_secs(10);
/// How long an ended sandbox keeps its connections, on which it is told that it has ended.
const AFTER_THE_END: Duration = Duration::from_secs(60);
/// How long a connection has to act on being told to end, before it is dropped.
const GRACE: Duration = Duration::from_millis(500);

pub async fn watch(gateway: Arc<Gateway>) {
    for tick in 0_u64.. {
        tokio::time::sleep(TICK).await;
        let (snapshot, now) = (gateway.snapshot.load_full(), Instant::now());
        for client in gateway.clients.all() {
            review(&client, &snapshot, now);
        }
        gateway.audit.flush();
        if tick % TICKS_PER_SWEEP == 0 {
            snapshot.sweep(now);
            gateway.shares.sweep(now);
            gateway.identities.end_outlived(&snapshot.policy);
            gateway.audit.note_unlisted();
        }
    }
}

/// The part of the watch that waits on the store, and so must not hold up the rest.
pub async fn follow_store(gateway: Arc<Gateway>) {
    let mut cursor = None;
    loop {
        tokio::time::sleep(2 * TICK).await;
        let snapshot = gateway.snapshot.load_full();
        if snapshot.policy.uses_marks() {
            cursor = follow_marks(&gateway, cursor).await.or(cursor);
        }
        let can_suspend = |role: &Arc<Role>| !role.limits.is_empty();
        if snapshot.policy.roles().iter().any(can_suspend) {
            for exchange in gateway
                .clients
                .all()
                .iter()
                .flat_map(|client| client.exchanges())
                .collect::<Vec<_>>()
            {
                let standing = gateway
                    .limits
                    .check_suspended(exchange.sandbox(), &snapshot.policy)
                    .await;
                if let Err(refusal @ Refusal::Suspended(_)) = standing {
                    exchange.cut(Cut::Refused(refusal));
                }
            }
        }
    }
}

/// Brings marks that were set or cleared through another process to the streams open here.
async fn follow_marks(gateway: &Gateway, cursor: Option<Cursor>) -> Option<Cursor> {
    let changes = gateway
        .store
        .changes::<Marks>(marks::KIND, cursor)
        .await
        .ok()?;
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
    Some(changes.cursor)
}

fn review(client: &Client, snapshot: &Snapshot, now: Instant) {
    let exchanges = client.exchanges();
    // A cut exchange that stays is held by a client who neither reads nor sends.
    let is_stuck =
        |exchange: &&Arc<Exchange>| exchange.review(snapshot, now) > GRACE && exchange.is_cut();
    let stuck = exchanges.iter().filter(is_stuck).count();
    let quiet = client.quiet_for(!exchanges.is_empty(), now);
    if !quiet.is_zero() {
        client.lull();
    }
    let settings = &client.gateway.settings;
    let longest = settings.idle_timeout.max(settings.head_timeout);
    if !exchanges.is_empty() {
        if stuck == exchanges.len() && !client.is_busy() {
            client.abort();
        }
    } else if quiet.saturating_sub(GRACE) > longest || client.ended_for(now) > AFTER_THE_END {
        client.abort();
    } else if quiet > patience(client) {
        client.time_out();
    }
}

/// How long a connection with nothing in flight may be silent.
fn patience(client: &Client) -> Duration {
    let due = client.gateway.settings.head_timeout;
    match (
        client.awaited.load(Relaxed),
        client.gateway.clients.are_draining(),
    ) {
        (true, false) => due,
        (true, true) => due.min(DUE_IN_DRAIN),
        (false, false) => client.gateway.settings.idle_timeout,
        (false, true) if client.unused.load(Relaxed) => DUE_IN_DRAIN,
        (false, true) => IDLE_IN_DRAIN,
    }
}
