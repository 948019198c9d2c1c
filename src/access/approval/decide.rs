//! The operator's side: listing pending approvals and deciding them.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use super::ApprovalQueue;
use super::preview::RequestPreview;
use super::record::{
    APPROVALS, Approval, ApprovalDetails, ApprovalGrant, ApprovalState, GRANTS, HOLDS, PREVIEWS,
    grant_key,
};
use crate::access::actor::{Actor, RoleScope};
use crate::common::Refusal;
use crate::store::{self, StoreEntry};
use crate::telemetry::audit;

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
    #[error("there is no such grant; it may have ended")]
    NoGrant,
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
    /// Lists pending approvals, each with a key that sorts in this order: every sandbox's oldest,
    /// then every sandbox's second, and so on. So no sandbox can bury another's request.
    pub async fn list(
        &self,
        roles: &RoleScope,
    ) -> Result<Vec<(String, ApprovalDetails)>, ApprovalError> {
        let pending = self.pending().await?;
        let mut waiting = Vec::from_iter(pending.into_iter().map(|entry| entry.value));
        waiting.retain(|approval| !approval.is_overdue() && approval.is_within(roles));

        let holds = if waiting.is_empty() {
            Vec::new()
        } else {
            self.store.list::<bool>(HOLDS).await?
        };
        let held = HashSet::<_>::from_iter(
            holds
                .iter()
                .filter_map(|it| Some(it.key.split_once(':')?.0)),
        );

        let mut listed = Vec::from_iter(waiting.into_iter().map(|approval| {
            let turn = approval.turn;
            let key = format!(
                "{turn:09}-{}-{}",
                audit::timestamp(approval.created),
                approval.id
            );
            let mut details = approval.into_details(None);
            details.client_waits = Some(held.contains(&*details.id));
            (key, details)
        }));
        listed.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(listed)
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
                details: Some(approval.clone()),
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
