//! Lists and ends the grants that are in force.

use super::record::{APPROVALS, ApprovalGrant, ApprovalState, GRANTS};
use super::{Approval, ApprovalDetails, ApprovalError, ApprovalQueue};
use crate::access::actor::{Actor, RoleScope};
use crate::store::StoreEntry;

impl ApprovalQueue {
    /// In the order of their ids, which are those of the approvals that made them.
    pub async fn grants(&self, roles: &RoleScope) -> Result<Vec<ApprovalDetails>, ApprovalError> {
        let visible = self.visible_grants(roles).await?.into_iter();
        let mut grants = Vec::from_iter(visible.map(|(_, approval)| approval.into_details(None)));
        grants.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(grants)
    }

    pub async fn end_grant(
        &self,
        id: &str,
        operator: &Actor<'_>,
    ) -> Result<ApprovalDetails, ApprovalError> {
        let mut grants = self.visible_grants(&operator.roles).await?.into_iter();
        let (key, mut approval) =
            (grants.find(|(_, it)| it.id == id)).ok_or(ApprovalError::NoGrant)?;

        // The request that it was given for may not have been sent yet.
        let mut approvals = self.store.list::<Approval>(APPROVALS).await?.into_iter();
        if let Some(unused) =
            approvals.find(|it| it.value.id == id && it.value.state == ApprovalState::Approved)
        {
            self.store.delete(APPROVALS, &unused.key).await?;
        }
        self.store.delete(GRANTS, &key).await?;
        approval.operator = Some(operator.name.into());
        self.record_event("grant_ended", &approval);
        Ok(approval.into_details(None))
    }

    /// Each with its key in the store.
    pub(super) async fn visible_grants(
        &self,
        roles: &RoleScope,
    ) -> Result<Vec<(String, Approval)>, ApprovalError> {
        let grants = self.store.list::<ApprovalGrant>(GRANTS).await?.into_iter();
        let describe = |StoreEntry {
                            key,
                            value,
                            expires,
                            ..
                        }: StoreEntry<ApprovalGrant>| {
            let approval = (value.details)
                .unwrap_or_else(|| Approval::of_bare_grant(value.approval, &key, expires));
            (key, approval)
        };
        Ok(grants
            .map(describe)
            .filter(|(_, it)| it.is_within(roles))
            .collect())
    }
}
