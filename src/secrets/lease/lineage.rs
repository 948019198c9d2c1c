//! Ties a value to those that it was derived from. It is fetched again when one of them is
//! replaced, and is withdrawn before one of them is revoked.

use std::time::Duration;

use futures_util::future::select_all;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// How long a revocation waits for that of the values derived from it.
const DEPENDENTS_TIMEOUT: Duration = Duration::from_secs(2);

/// The signals of one fetched value. They outlast its renewals.
#[derive(Clone)]
pub struct Lineage {
    replaced: CancellationToken,
    /// `None` for a value that the gateway cannot revoke.
    revoked: Option<CancellationToken>,
    dependents: TaskTracker,
    parents_replaced: Vec<CancellationToken>,
    ancestors_revoked: Vec<CancellationToken>,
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
        }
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

async fn any_cancelled(tokens: &[CancellationToken]) {
    if tokens.is_empty() {
        return std::future::pending().await;
    }
    select_all(tokens.iter().map(|token| Box::pin(token.cancelled()))).await;
}
