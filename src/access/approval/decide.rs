//! The operator's side: listing pending approvals and deciding them.

use std::time::{Duration, SystemTime};

use super::ApprovalQueue;
use super::preview::RequestPreview;
use super::record::{
    APPROVALS, Approval, ApprovalDetails, ApprovalGrant, ApprovalState, GRANTS, PREVIEWS, grant_key,
};
use crate::access::actor::{Actor, RoleScope};
use crate::common::Refusal;
use crate::store::{self, StoreEntry};

const MAX_GRANT: Duration = Duration::from_secs(24 * 3600);
const MAX_REASON: usize = 1000;

pub enum OperatorDecision {
    /// With a duration, the rule is granted to the sandbox for that long.
    Approve(Option<Duration>),
    Reject(Option<String>),
}

#[derive(Debug, thiserror::Error)]
pub enum ApprovalError {
    #[error("there is no such approval; it may have expired")]
    NotFound,
    #[error("that approval has already been decided, or has expired")]
    Decided,
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<store::StoreError> for ApprovalError {
    fn from(error: store::StoreError) -> Self {
        Self::Refused(error.into())
    }
}

impl ApprovalQueue {
    /// Lists pending approvals in the order of their ids.
    pub async fn list(
        &self,
        roles: &RoleScope,
        after: &str,
        limit: usize,
    ) -> Result<Vec<ApprovalDetails>, ApprovalError> {
        let pending = self.pending().await?;
        let mut waiting = Vec::from_iter(pending.into_iter().map(|entry| entry.value));
        waiting.retain(|approval| approval.id.as_str() > after && !approval.is_overdue());
        waiting.retain(|approval| approval.is_within(roles));
        waiting.sort_by(|a, b| a.id.cmp(&b.id));
        waiting.truncate(limit);
        let details = |approval: Approval| approval.into_details(None);
        Ok(waiting.into_iter().map(details).collect())
    }

    pub async fn describe(
        &self,
        roles: &RoleScope,
        id: &str,
    ) -> Result<ApprovalDetails, ApprovalError> {
        let approval = self.find(roles, id).await?.value;
        let preview = self.store.get::<RequestPreview>(PREVIEWS, id).await?;
        Ok(approval.into_details(preview.map(|entry| entry.value)))
    }

    pub async fn decide(
        &self,
        id: &str,
        answer: OperatorDecision,
        operator: &Actor<'_>,
    ) -> Result<ApprovalDetails, ApprovalError> {
        let (action, state, granted_until, reason) = match answer {
            OperatorDecision::Approve(Some(time)) if time.is_zero() || time > MAX_GRANT => {
                return Err(ApprovalError::Invalid(
                    "a grant lasts more than no time, and at most 24h",
                ));
            }
            OperatorDecision::Reject(Some(reason)) if reason.len() > MAX_REASON => {
                return Err(ApprovalError::Invalid(
                    "a reason is at most 1000 bytes long",
                ));
            }
            OperatorDecision::Approve(time) => {
                let until = time.map(|time| SystemTime::now() + time);
                ("approved", ApprovalState::Approved, until, None)
            }
            OperatorDecision::Reject(reason) => ("rejected", ApprovalState::Rejected, None, reason),
        };
        let entry = self.find(&operator.roles, id).await?;
        if entry.value.state != ApprovalState::Pending || entry.value.is_overdue() {
            return Err(ApprovalError::Decided);
        }
        let settle = |approval: &mut Approval| {
            approval.decide(state, Some(operator.name));
            approval.granted_until = granted_until;
            approval.reason = reason.filter(|reason| !reason.trim().is_empty());
        };
        let changed = self.update(entry, action, settle).await?;
        let approval = changed.ok_or(ApprovalError::Decided)?;
        if granted_until.is_some() {
            let key = grant_key(&approval.sandbox_id, &approval.scope);
            let grant = ApprovalGrant {
                approval: id.into(),
            };
            let stored = self.store.put(GRANTS, &key, &grant, granted_until).await;
            stored.inspect_err(|_| self.record_event("grant_failed", &approval))?;
            self.decided.notify_waiters();
        }
        Ok(approval.into_details(None))
    }

    async fn find(
        &self,
        roles: &RoleScope,
        id: &str,
    ) -> Result<StoreEntry<Approval>, ApprovalError> {
        let entries = self.store.list::<Approval>(APPROVALS).await?;
        let found = entries.into_iter().find(|entry| entry.value.id == id);
        found
            .filter(|entry| entry.value.is_within(roles))
            .ok_or(ApprovalError::NotFound)
    }
}
