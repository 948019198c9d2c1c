//! The place of one secret's current value, for everyone or for one sandbox.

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

/// Why there is no value, in the operator's words.
pub type Cause = Arc<str>;

/// Dropping it ends its keeper, which then revokes what it holds.
pub struct Slot {
    shared: Arc<Shared>,
    _end: DropGuard,
}

/// What a slot and its keeper tell each other.
pub struct Shared {
    pub state: watch::Sender<State>,
    /// Somebody found no value.
    pub wanted: Notify,
    /// Somebody has asked for the value since the keeper last looked.
    pub used: AtomicBool,
    pub ended: CancellationToken,
}

#[derive(Default)]
pub struct State {
    pub lease: Option<Arc<Lease>>,
    /// Set while the last fetch is a failed one.
    pub failure: Option<Cause>,
    /// Nothing is fetched until somebody wants it.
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

    /// A value that is within its life.
    pub async fn lease(&self) -> Result<Arc<Lease>, Cause> {
        match self.current() {
            Some(lease) => Ok(lease),
            None => rare(self.wait(|_| true)).await,
        }
    }

    /// The same without waiting. Finding none asks for one.
    pub fn current(&self) -> Option<Arc<Lease>> {
        let Shared { state, used, .. } = &*self.shared;
        // Reading first keeps the cores from fighting over the flag.
        if !used.load(Ordering::Relaxed) {
            used.store(true, Ordering::Relaxed);
        }
        let lease = state.borrow().live().cloned();
        if lease.is_none() {
            self.shared.wanted.notify_one();
        }
        lease
    }

    /// Reports `dead` as turned down, and waits for what comes in its place.
    pub async fn replace(&self, dead: &Arc<Lease>) -> Result<Arc<Lease>, Cause> {
        dead.rejected.notify_one();
        self.wait(|lease| !Arc::ptr_eq(lease, dead)).await
    }

    /// Ends once there is a value, a failure, or no call for either.
    pub async fn settled(&self) {
        let mut state = self.shared.state.subscribe();
        let settled = |s: &State| s.lease.is_some() || s.failure.is_some() || s.resting;
        let _ = state.wait_for(settled).await;
    }

    /// Asks for a value, and ends with the first one or the first failure, however long that takes.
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
