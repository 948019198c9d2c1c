//! Holds the current lease of one secret, either for all sandboxes or for one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Lease;
use crate::common::runtime::cold::rare;

/// How long a request waits for a fetch that is under way.
const PATIENCE: Duration = Duration::from_secs(10);

/// Why there is no value, as a message for the operator.
pub type Cause = Arc<str>;

/// Dropping a slot ends its refresh task, which then revokes the lease.
pub struct Slot {
    shared: Arc<Shared>,
    _end: DropGuard,
}

/// The state and signals that a slot shares with its refresh task.
pub struct Shared {
    pub state: watch::Sender<State>,
    /// Notified when a request finds no live lease.
    pub wanted: Notify,
    /// Whether the value was requested since the refresh task last cleared this flag.
    pub used: AtomicBool,
    pub ended: CancellationToken,
}

#[derive(Default)]
pub struct State {
    pub lease: Option<Arc<Lease>>,
    /// The cause, if the last fetch failed.
    pub failure: Option<Cause>,
    /// Nothing is fetched until a request needs the value.
    pub resting: bool,
}

/// The state of all slots of one secret.
#[derive(Default)]
pub struct SlotSummary {
    pub live: usize,
    pub failing: usize,
    /// The earliest time at which one of the live leases stops being sent.
    pub usable_until: Option<SystemTime>,
}

impl SlotSummary {
    pub fn of<'a>(slots: impl IntoIterator<Item = &'a Arc<Slot>>) -> Self {
        let mut summary = Self::default();
        for slot in slots {
            let state = slot.shared.state.borrow();
            let until = state.live().map(|lease| lease.usable);
            summary.live += usize::from(until.is_some());
            summary.failing += usize::from(state.failure.is_some());
            summary.usable_until = summary.usable_until.into_iter().chain(until).min();
        }
        summary
    }
}

impl State {
    pub fn live(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref().filter(|lease| lease.is_live())
    }
}

impl Slot {
    pub fn new(ended: CancellationToken) -> Self {
        Self {
            _end: ended.clone().drop_guard(),
            shared: Arc::new(Shared {
                state: watch::Sender::default(),
                wanted: Notify::new(),
                used: AtomicBool::new(false),
                ended,
            }),
        }
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Returns a live lease, waiting for a fetch if there is none.
    pub async fn lease(&self) -> Result<Arc<Lease>, Cause> {
        match self.current() {
            Some(lease) => Ok(lease),
            None => rare(self.wait(|_| true)).await,
        }
    }

    /// Returns a live lease without waiting. If there is none, it requests a fetch.
    pub fn current(&self) -> Option<Arc<Lease>> {
        let Shared { state, used, .. } = &*self.shared;
        // Loading first avoids contention between cores on the flag.
        if !used.load(Ordering::Relaxed) {
            used.store(true, Ordering::Relaxed);
        }
        let lease = state.borrow().live().cloned();
        if lease.is_none() {
            self.shared.wanted.notify_one();
        }
        lease
    }

    /// Reports a lease as rejected, and waits for its replacement.
    pub async fn replace(&self, dead: &Arc<Lease>) -> Result<Arc<Lease>, Cause> {
        dead.rejected.notify_one();
        self.wait(|lease| !Arc::ptr_eq(lease, dead)).await
    }

    /// Waits until the slot has a lease, has failed, or is idle.
    pub async fn settled(&self) {
        let mut state = self.shared.state.subscribe();
        let settled = |s: &State| s.lease.is_some() || s.failure.is_some() || s.resting;
        let _ = state.wait_for(settled).await;
    }

    /// Requests a fetch, and waits without a timeout for the first lease or failure.
    pub async fn tried(&self) {
        self.current();
        let mut state = self.shared.state.subscribe();
        let _ = (state.wait_for(|s| s.lease.is_some() || s.failure.is_some())).await;
    }

    async fn wait(&self, will_do: impl Fn(&Arc<Lease>) -> bool) -> Result<Arc<Lease>, Cause> {
        let outcome = |state: &State| match state.live().filter(|lease| will_do(lease)) {
            Some(lease) => Some(Ok(lease.clone())),
            None => state.failure.clone().map(Err),
        };
        let mut state = self.shared.state.subscribe();
        let settled = timeout(PATIENCE, state.wait_for(|state| outcome(state).is_some())).await;
        let settled = settled.ok().and_then(Result::ok);
        (settled.and_then(|state| outcome(&state)))
            .unwrap_or_else(|| Err("its source gave no answer within 10 s".into()))
    }
}
