//! A person's approval of one request under one rule.

use std::sync::Arc;

use super::fingerprint::scope;
use super::{Approval, ApprovalQueue};
use crate::common::{Refusal, Target};
use crate::policy::{ApprovalRequired, Decision, Permit, Policy};
use crate::store::StoreEntry;

/// A guard on an approval. Dropping it unspent leaves the approval valid for a retry.
pub struct Consent {
    pub approval: Arc<str>,
    pub approver: Option<Arc<str>>,
    scope: String,
    /// Where to release it, and under which key. `None` for a grant, which is not used up.
    release_to: Option<(Arc<ApprovalQueue>, String)>,
}

/// Proof that a person approved a request that the policy asks about.
pub struct Approved(Decision);

impl Approved {
    pub fn permit(&self) -> &Permit {
        self.0.permit()
    }
}

impl Consent {
    pub(super) fn granted(approval: &str, approver: Option<&str>, scope: String) -> Self {
        Self {
            approval: approval.into(),
            approver: approver.map(Into::into),
            scope,
            release_to: None,
        }
    }

    /// `None` if an identical request has consumed the approval first.
    pub(super) async fn take(
        approvals: &Arc<ApprovalQueue>,
        entry: StoreEntry<Approval>,
    ) -> Result<Option<Self>, Refusal> {
        let approvals = approvals.clone();
        // In its own task, so that a client's disconnect cannot fall between the write and the
        // guard.
        let taken = tokio::spawn(async move {
            let mut consent = Self::granted(
                &entry.value.id,
                entry.value.operator.as_deref(),
                entry.value.scope.clone(),
            );
            let key = entry.key.clone();
            Ok(approvals.consume(entry).await?.then(|| {
                consent.release_to = Some((approvals, key));
                consent
            }))
        });
        taken.await.unwrap_or(Err(Refusal::StoreUnavailable))
    }

    /// Succeeds if the policy now asks under the same rule as when the person approved.
    pub fn approve(
        &self,
        policy: &Policy,
        target: &Target,
        ask: ApprovalRequired,
    ) -> Result<Approved, Refusal> {
        if scope(policy, &ask, target) != self.scope {
            let why = "the policy changed while it waited; send it again to ask under the new rule";
            return Err(Refusal::ApprovalRejected(why.into()));
        }
        Ok(Approved(Decision::Ask(ask)))
    }

    /// Uses the approval up, because the request may have reached its origin.
    pub fn spend(mut self) {
        self.release_to = None;
    }

    /// Releases the approval as dropping does, but finishes before the client is told to retry.
    pub async fn give_back(mut self) {
        if let Some(task) = self.spawn_release() {
            let _ = task.await;
        }
    }

    fn spawn_release(&mut self) -> Option<tokio::task::JoinHandle<()>> {
        let ((approvals, key), id) = (self.release_to.take()?, self.approval.clone());
        let runtime = tokio::runtime::Handle::try_current().ok()?;
        Some(runtime.spawn(async move { approvals.release(&key, &id).await }))
    }
}

impl Drop for Consent {
    fn drop(&mut self) {
        self.spawn_release();
    }
}
