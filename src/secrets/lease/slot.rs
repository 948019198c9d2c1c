//! Holds the current lease of one secret, either for all sandboxes or for one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Lease;
use super::unset::SecretUnset;
use crate::common::boxed_cold;

/// How long a request waits for a fetch that is under way.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Why there is no value, as a message for the operator.
pub type FetchFailure = Arc<str>;

/// Dropping a slot ends its refresh task, which then revokes the lease.
pub struct LeaseSlot {
    pub signals: Arc<SlotSignals>,
    _cancel_on_drop: DropGuard,
}

/// The state and signals that a slot shares with its refresh task.
#[derive(Default)]
pub struct SlotSignals {
    pub state: watch::Sender<SlotState>,
    /// Notified when a request finds no live lease.
    pub fetch_requested: Notify,
    /// Whether the value was requested since the refresh task last cleared this flag.
    pub used: AtomicBool,
    pub ended: CancellationToken,
}

#[derive(Default)]
pub struct SlotState {
    pub lease: Option<Arc<Lease>>,
    /// The cause, if the last fetch failed.
    pub failure: Option<FetchFailure>,
    /// When fetches began to fail.
    pub failing_since: Option<SystemTime>,
    /// Nothing is fetched until a request needs the value.
    pub is_idle: bool,
    /// Set with `failure`, if only the user can supply a value.
    pub unset: Option<Box<SecretUnset>>,
    /// The slot was invalidated since the last fetch began, so that fetch's outcome is discarded.
    pub is_stale: bool,
}

/// The state of all slots of one secret.
#[derive(Default)]
pub struct SlotSummary {
    pub live: usize,
    pub failing: usize,
    /// The failure that has lasted longest: since when, and why.
    pub oldest_failure: Option<(SystemTime, FetchFailure)>,
    /// Each value is made from a user's own.
    pub is_supplied: bool,
    /// The earliest time at which one of the live leases stops being sent.
    pub usable_until: Option<SystemTime>,
}

impl SlotSummary {
    /// The failures that are the operator's to mend. One user's bad token is not, but a failure for
    /// every user may be.
    pub fn alarming(&self) -> usize {
        match self.is_supplied && (self.failing < 2 || self.live > 0) {
            true => 0,
            false => self.failing,
        }
    }
    pub fn of<'a>(slots: impl IntoIterator<Item = &'a Arc<LeaseSlot>>) -> Self {
        let mut summary = Self::default();
        for slot in slots {
            let state = slot.signals.state.borrow();
            let until = state.live().map(|lease| lease.usable_until);
            summary.live += usize::from(until.is_some());
            summary.failing += usize::from(state.failure.is_some());
            let failure = state.failing_since.zip(state.failure.clone());
            summary.oldest_failure = summary.oldest_failure.into_iter().chain(failure).min();
            summary.usable_until = summary.usable_until.into_iter().chain(until).min();
        }
        summary
    }
}

impl SlotSignals {
    /// Records the outcome of a fetch, unless the slot was invalidated meanwhile.
    pub fn settle(&self, change: impl FnOnce(&mut SlotState)) {
        self.state.send_if_modified(|state| {
            let is_current = !state.is_stale;
            is_current.then(|| change(state)).is_some()
        });
    }

    pub fn take_stale(&self) -> bool {
        (self.state).send_if_modified(|state| std::mem::take(&mut state.is_stale))
    }

    pub async fn wait_until_stale(&self) {
        let _ = self.state.subscribe().wait_for(|it| it.is_stale).await;
    }
}

impl SlotState {
    pub fn live(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref().filter(|lease| lease.is_live())
    }
}

impl LeaseSlot {
    pub fn new(ended: CancellationToken) -> Self {
        Self {
            _cancel_on_drop: ended.clone().drop_guard(),
            signals: Arc::new(SlotSignals {
                ended,
                ..SlotSignals::default()
            }),
        }
    }

    /// Returns a live lease, waiting for a fetch if there is none.
    pub async fn lease(&self) -> Result<Arc<Lease>, FetchFailure> {
        match self.current() {
            Some(lease) if lease.gate.is_none() => Ok(lease),
            _ => boxed_cold(self.wait_to_send()).await,
        }
    }

    async fn wait_to_send(&self) -> Result<Arc<Lease>, FetchFailure> {
        loop {
            let lease = match self.current() {
                Some(lease) => lease,
                None => self.wait(|_| true).await?,
            };
            if let Some(lease) = lease.pass_gate().await {
                return Ok(lease);
            }
        }
    }

    /// Returns a live lease without waiting. If there is none, it requests a fetch.
    pub fn current(&self) -> Option<Arc<Lease>> {
        let SlotSignals { state, used, .. } = &*self.signals;
        // Loading first avoids contention between cores on the flag.
        if !used.load(Ordering::Relaxed) {
            used.store(true, Ordering::Relaxed);
        }
        let lease = state.borrow().live().cloned();
        if lease.is_none() {
            self.signals.fetch_requested.notify_one();
        }
        lease
    }

    /// Drops the current lease. Requests wait for the fetch that follows.
    pub fn invalidate(&self) {
        self.signals.state.send_modify(|state| {
            *state = SlotState {
                is_idle: state.is_idle,
                is_stale: true,
                ..SlotState::default()
            }
        });
    }

    /// Reports a lease as rejected, and waits for its replacement.
    pub async fn replace(&self, old: &Arc<Lease>) -> Result<Arc<Lease>, FetchFailure> {
        old.rejected.notify_one();
        self.wait(|lease| !Arc::ptr_eq(lease, old)).await
    }

    /// Waits until the slot has a lease, has failed, or is idle.
    pub async fn wait_until_ready(&self) {
        let mut state = self.signals.state.subscribe();
        let settled = |s: &SlotState| s.lease.is_some() || s.failure.is_some() || s.is_idle;
        let _ = state.wait_for(settled).await;
    }

    /// Requests a fetch, and waits without a timeout for the first lease or failure.
    pub async fn fetch_once(&self) {
        self.current();
        let mut state = self.signals.state.subscribe();
        let _ = (state.wait_for(|s| s.lease.is_some() || s.failure.is_some())).await;
    }

    async fn wait(
        &self,
        is_acceptable: impl Fn(&Arc<Lease>) -> bool,
    ) -> Result<Arc<Lease>, FetchFailure> {
        let outcome = |state: &SlotState| match state.live().filter(|lease| is_acceptable(lease)) {
            Some(lease) => Some(Ok(lease.clone())),
            // The failure is older than the replacement, which is being fetched.
            None if state.lease.as_ref().is_some_and(|it| it.is_replaced()) => None,
            None => state.failure.clone().map(Err),
        };
        let mut state = self.signals.state.subscribe();
        let settled = state.wait_for(|state| outcome(state).is_some());
        let settled = timeout(FETCH_TIMEOUT, settled).await.ok();
        (settled.and_then(|state| outcome(&*state.ok()?)))
            .unwrap_or_else(|| Err("its source gave no answer within 10 s".into()))
    }
}
