//! A person's yes to one request under one rule.

use std::sync::Arc;

use super::fingerprint::scope;
use super::{Approval, Approvals};
use crate::common::refusal::Refusal;
use crate::common::target::Target;
use crate::policy::{Permit, Policy, Question};
use crate::store::Entry;

/// Unless it is spent, dropping it leaves the approval good for a retry.
pub struct Consent {
    pub approval: Arc<str>,
    scope: String,
    /// Where to give it back, and under which key. A grant is not used up.
    taken_from: Option<(Arc<Approvals>, String)>,
}

impl Consent {
    pub(super) fn granted(approval: &str, scope: String) -> Self {
        Self {
            approval: approval.into(),
            scope,
            taken_from: None,
        }
    }

    /// `None` if a copy of the request got there first.
    pub(super) async fn take(
        approvals: &Arc<Approvals>,
        entry: Entry<Approval>,
    ) -> Result<Option<Self>, Refusal> {
        let approvals = approvals.clone();
        // In a task of its own: a client that leaves now must not part the write from its guard.
        let taken = tokio::spawn(async move {
            let mut consent = Self::granted(&entry.value.id, entry.value.scope.clone());
            let key = entry.key.clone();
            Ok(approvals.consume(entry).await?.then(|| {
                consent.taken_from = Some((approvals, key));
                consent
            }))
        });
        taken.await.unwrap_or(Err(Refusal::StoreUnavailable))
    }

    /// The permit, if the question that the policy asks now is the one that was answered.
    pub fn permit(
        &self,
        policy: &Policy,
        target: &Target,
        question: Question,
    ) -> Result<Permit, Refusal> {
        if scope(policy, &question, target) != self.scope {
            let why = "the policy changed while it waited; send it again to ask under the new rule";
            return Err(Refusal::ApprovalRejected(why.into()));
        }
        Ok(question.approved())
    }

    /// The request may have reached its origin.
    pub fn spend(mut self) {
        self.taken_from = None;
    }

    /// As dropping it does, but done before the client is told to retry.
    pub async fn give_back(mut self) {
        if let Some(task) = self.start_giving_back() {
            let _ = task.await;
        }
    }

    fn start_giving_back(&mut self) -> Option<tokio::task::JoinHandle<()>> {
        let ((approvals, key), id) = (self.taken_from.take()?, self.approval.clone());
        let runtime = tokio::runtime::Handle::try_current().ok()?;
        Some(runtime.spawn(async move { approvals.give_back(&key, &id).await }))
    }
}

impl Drop for Consent {
    fn drop(&mut self) {
        self.start_giving_back();
    }
}
