//! Ties a value to those that it was derived from. It is fetched again when one of them is
//! replaced, and is withdrawn before one of them is revoked.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::fetched::time_until;

/// How long a revocation waits for that of the values derived from it.
const DEPENDENTS_TIMEOUT: Duration = Duration::from_secs(2);

/// A session closes this long before its value expires, so that the source finds it gone.
const SESSION_MARGIN: Duration = Duration::from_secs(1);
/// Timers stand still while a laptop sleeps, so a session reads the wall clock this often.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

/// The signals of one fetched value. They outlast its renewals.
#[derive(Clone)]
pub struct Lineage {
    replaced: CancellationToken,
    /// `None` for a value that the gateway cannot revoke.
    revoked: Option<CancellationToken>,
    dependents: TaskTracker,
    parents_replaced: Vec<CancellationToken>,
    ancestors_revoked: Vec<CancellationToken>,
    /// As of the last renewal.
    expires_at: Arc<Mutex<Option<SystemTime>>>,
}

/// A login that was made with a value, and would outlast it. It counts as a dependent.
pub struct LeaseSession {
    lineage: Lineage,
    _parent: DependentGuards,
}

/// Counts a value among its parents' dependents, until it is dropped.
pub type DependentGuards = Vec<TaskTrackerToken>;

impl Lineage {
    pub fn new(is_revocable: bool) -> Self {
        Self {
            replaced: CancellationToken::new(),
            revoked: is_revocable.then(CancellationToken::new),
            dependents: TaskTracker::new(),
            parents_replaced: Vec::new(),
            ancestors_revoked: Vec::new(),
            expires_at: Arc::default(),
        }
    }

    pub fn set_expiry(&self, expires_at: Option<SystemTime>) {
        *self.expires_at.lock() = expires_at;
    }

    pub fn open_session(&self) -> LeaseSession {
        let mut lineage = Self::new(false);
        lineage.expires_at = self.expires_at.clone();
        let _parent = lineage.set_parents(std::slice::from_ref(self));
        LeaseSession { lineage, _parent }
    }

    pub fn set_parents(&mut self, parents: &[Self]) -> DependentGuards {
        let revoked =
            (parents.iter()).flat_map(|it| it.revoked.iter().chain(&it.ancestors_revoked));
        self.ancestors_revoked = revoked.cloned().collect();
        self.parents_replaced = parents.iter().map(|it| it.replaced.clone()).collect();
        parents.iter().map(|it| it.dependents.token()).collect()
    }

    pub fn is_revocable(&self) -> bool {
        self.revoked.is_some()
    }

    /// Whether a value that this one was derived from has been revoked.
    pub fn is_orphaned(&self) -> bool {
        (self.ancestors_revoked.iter()).any(CancellationToken::is_cancelled)
    }

    pub async fn orphaned(&self) {
        any_cancelled(&self.ancestors_revoked).await;
    }

    pub async fn parent_replaced(&self) {
        any_cancelled(&self.parents_replaced).await;
    }

    /// Whether letting this value expire could end one that is in use.
    pub fn sustains_dependents(&self) -> bool {
        self.is_revocable() && !self.dependents.is_empty()
    }

    pub fn mark_replaced(&self) {
        self.replaced.cancel();
    }

    /// Announces the end of this value, and waits for its dependents to be revoked.
    pub async fn end_dependents(&self) {
        self.revoked.iter().for_each(CancellationToken::cancel);
        if self.dependents.close() {
            let _ = timeout(DEPENDENTS_TIMEOUT, self.dependents.wait()).await;
        }
    }
}

impl LeaseSession {
    /// Resolves when the value is about to expire, or waits to be revoked.
    pub async fn wait_for_end(&self) {
        loop {
            let expires_at = *self.lineage.expires_at.lock();
            let left = expires_at.map_or(Duration::MAX, time_until);
            let wait = left.saturating_sub(SESSION_MARGIN).min(CLOCK_CHECK);
            if wait.is_zero() || timeout(wait, self.lineage.orphaned()).await.is_ok() {
                return;
            }
        }
    }
}

async fn any_cancelled(tokens: &[CancellationToken]) {
    if tokens.is_empty() {
        return std::future::pending().await;
    }
    select_all(tokens.iter().map(|token| Box::pin(token.cancelled()))).await;
}
