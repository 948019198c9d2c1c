//! One task that checks every open connection five times a second. It enforces all timeouts and
//! aborts exchanges that are no longer permitted, so the data path needs no timers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::client::ClientConnection;
use super::exchange::{AbortReason, Exchange};
use super::{Gateway, Snapshot};
use crate::access::marks::{self, Marks};
use crate::common::Refusal;
use crate::policy::Role;
use crate::store::ChangeCursor;

const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SWEEP: u64 = 5;
/// The idle timeout during a drain. Closing at once could lose a busy client's next request.
const IDLE_TIMEOUT_IN_DRAIN: Duration = Duration::from_secs(1);
/// How long a drain waits for a handshake, request headers, or a tunnel's first request.
const HEAD_TIMEOUT_IN_DRAIN: Duration = Duration::from_secs(10);
/// How long an ended sandbox keeps its connections, so that its requests get a clear refusal.
const KEEP_AFTER_REVOCATION: Duration = Duration::from_secs(60);
/// How long a connection has to close by itself before its task is aborted.
const GRACE: Duration = Duration::from_millis(500);

pub async fn watchdog(gateway: Arc<Gateway>) {
    for tick in 0_u64.. {
        tokio::time::sleep(TICK).await;
        let (snapshot, now) = (gateway.snapshot.load_full(), Instant::now());
        for client in gateway.clients.all() {
            check_connection(&client, &snapshot, now);
        }
        gateway.audit.flush();
        if tick % TICKS_PER_SWEEP == 0 {
            snapshot.pools.close_idle(now);
            gateway.quotas.sweep(now);
            gateway.identities.end_outlived(&snapshot.policy);
            gateway.audit.record_suppressed();
        }
    }
}

/// The checks that wait on the store, in their own task so that they cannot delay the rest.
pub async fn watch_store(gateway: Arc<Gateway>) {
    let mut cursor = None;
    loop {
        tokio::time::sleep(2 * TICK).await;
        let snapshot = gateway.snapshot.load_full();
        if snapshot.policy.uses_marks() {
            cursor = follow_marks(&gateway, cursor).await.or(cursor);
        }
        let can_suspend = |role: &Arc<Role>| !role.limits.is_empty();
        if snapshot.policy.roles().iter().any(can_suspend) {
            let clients = gateway.clients.all();
            for exchange in Vec::from_iter(clients.iter().flat_map(|client| client.exchanges())) {
                let (limits, policy) = (&gateway.limits, &snapshot.policy);
                let checked = limits.check_suspended(exchange.sandbox(), policy).await;
                if let Err(refusal @ Refusal::Suspended(_)) = checked {
                    exchange.abort(AbortReason::Refused(refusal));
                }
            }
        }
    }
}

/// Copies the marks that another process has set or cleared.
async fn follow_marks(gateway: &Gateway, cursor: Option<ChangeCursor>) -> Option<ChangeCursor> {
    let (store, quotas) = (&gateway.store, &gateway.quotas);
    let changes = store.changes::<Marks>(marks::KIND, cursor).await.ok()?;
    for quota in changes.deleted.iter().filter_map(|id| quotas.find(id)) {
        quota.marks.store(Arc::default());
    }
    for entry in changes.put {
        if let Some(quota) = quotas.find(&entry.key) {
            quota.add_marks(entry.value);
        }
    }
    Some(changes.cursor)
}

fn check_connection(client: &ClientConnection, snapshot: &Snapshot, now: Instant) {
    let exchanges = client.exchanges();
    // An aborted exchange stays open only if its client neither reads nor sends.
    let is_stuck = |exchange: &&Arc<Exchange>| {
        exchange.watchdog_check(snapshot, now) > GRACE && exchange.is_aborted()
    };
    let stuck = exchanges.iter().filter(is_stuck).count();
    let idle = client.idle_for(!exchanges.is_empty(), now);
    if !idle.is_zero() {
        client.set_idle();
    }
    let settings = &client.gateway.settings;
    let longest = settings.idle_timeout.max(settings.head_timeout);
    if !exchanges.is_empty() {
        if stuck == exchanges.len() && !client.is_busy() {
            client.abort();
        }
    } else if idle.saturating_sub(GRACE) > longest || client.ended_for(now) > KEEP_AFTER_REVOCATION
    {
        client.abort();
    } else if idle > idle_timeout(client) {
        client.time_out();
    }
}

/// How long a connection with no request in flight may stay idle.
fn idle_timeout(client: &ClientConnection) -> Duration {
    let head_timeout = client.gateway.settings.head_timeout;
    let is_draining = client.gateway.clients.are_draining();
    match (client.head_pending.load(Relaxed), is_draining) {
        (true, false) => head_timeout,
        (true, true) => head_timeout.min(HEAD_TIMEOUT_IN_DRAIN),
        (false, false) => client.gateway.settings.idle_timeout,
        (false, true) if client.first_request_pending.load(Relaxed) => HEAD_TIMEOUT_IN_DRAIN,
        (false, true) => IDLE_TIMEOUT_IN_DRAIN,
    }
}
