//! The sandboxes that a sandbox creates for its sub-agents.
//!
//! A family has a fixed set of names, and a child takes a free one by compare-and-swap. So the cap
//! on their number is exact across replicas, and a family is found without a search.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::record::{
    self, IDLE_RETENTION, ParentLink, SandboxKind, SandboxRecord, SandboxState, SandboxSummary,
    add_lifetime,
};
use super::table::SandboxEntry;
use super::{AppliedChange, Identities, IdentityError, IssuedToken, VerifiedIdentity};
use crate::common::{Refusal, Sandbox};
use crate::policy::{Policy, Role};

/// How many live descendants a sandbox can have.
pub const MAX_DESCENDANTS: usize = 64;
/// How many generations of them.
pub const MAX_DEPTH: usize = 3;

impl Identities {
    pub async fn create_child(
        &self,
        policy: &Policy,
        creator: &VerifiedIdentity,
        role: &str,
        ttl: Option<Duration>,
    ) -> Result<IssuedToken, IdentityError> {
        let parent = creator.sandbox();
        let role = child_role(policy, parent, role)?;
        let depth = parent.ancestor_roles().len() + 1;
        if depth > MAX_DEPTH {
            let why = format!("a family has at most {MAX_DEPTH} generations of children");
            return Err(IdentityError::Conflict(why));
        }
        // The sandbox itself is asking, so the child must expire.
        let now = SystemTime::now();
        let latest = creator.deadline(policy).unwrap_or(now + IDLE_RETENTION);
        let life = ttl.into_iter().chain(role.lifetime).min();
        let expires = Some(life.map_or(latest, |life| latest.min(add_lifetime(now, life))));
        let mut record = SandboxRecord {
            expires,
            forget: expires,
            limits: parent.limits.clone(),
            labels: parent.labels.clone(),
            parent: Some(ParentLink {
                id: parent.id.clone(),
                name: parent.name.clone(),
                depth,
                login: creator.storable_proof(),
            }),
            ..SandboxRecord::new(SandboxKind::Issued, role, parent.params.clone(), None)
        };
        self.check_capacity(&record)?;
        let token = record.add_token();
        let name = self.take_name(policy, parent.root(), &record).await?;
        let event = record.event(&name, "create", None);
        if let Err(unrecorded) =
            (self.audit.commit_for(parent.family_id(), "sandbox", &event)).await
        {
            self.store.delete(record::KIND, &name).await?;
            return Err(unrecorded.into());
        }
        let sandbox = record.summary(&name, policy);
        Ok(IssuedToken { sandbox, token })
    }

    pub async fn list_descendants(
        &self,
        policy: &Policy,
        ancestor: &Sandbox,
    ) -> Result<Vec<SandboxSummary>, IdentityError> {
        self.catch_up().await?;
        let all = self.descendants(ancestor).into_iter();
        Ok(all.map(|entry| entry.summary(policy)).collect())
    }

    pub async fn revoke_descendant(
        &self,
        policy: &Policy,
        ancestor: &Sandbox,
        name_or_id: &str,
    ) -> Result<AppliedChange<SandboxSummary>, IdentityError> {
        self.catch_up().await?;
        let is_it = |it: &Arc<SandboxEntry>| {
            [&it.sandbox.id, &it.sandbox.name]
                .iter()
                .any(|it| ***it == *name_or_id)
        };
        let entry = self.descendants(ancestor).into_iter().find(is_it);
        let entry = entry
            .ok_or_else(|| IdentityError::NotFound("this sandbox has no such child".into()))?;
        let revoked = self.revoke_family(policy, &entry, None);
        Ok(self.apply_now(revoked).await)
    }

    /// Queues the revocation of a sandbox and of its descendants, and returns the first.
    pub(super) fn revoke_family(
        &self,
        policy: &Policy,
        entry: &SandboxEntry,
        operator: Option<&str>,
    ) -> SandboxSummary {
        let queue = |entry: &SandboxEntry| {
            self.queue_revocation(policy, &entry.sandbox.name, entry.record.clone(), operator)
        };
        let descendants = self.descendants(&entry.sandbox);
        let revoked = queue(entry);
        descendants.iter().for_each(|entry| drop(queue(entry)));
        revoked
    }

    /// The live ones.
    fn descendants(&self, ancestor: &Sandbox) -> Vec<Arc<SandboxEntry>> {
        let table = self.table.read();
        let family = names(ancestor.root()).filter_map(|name| table.get_by_name(&name));
        let descends = |entry: &Arc<SandboxEntry>| {
            std::iter::successors(entry.sandbox.parent(), |it| it.parent())
                .any(|it| it.id == ancestor.id)
        };
        family
            .filter(|it| it.sandbox.is_live() && descends(it))
            .collect()
    }

    async fn take_name(
        &self,
        policy: &Policy,
        root: &Sandbox,
        record: &SandboxRecord,
    ) -> Result<String, IdentityError> {
        self.catch_up().await?;
        let is_free = |holder: Option<&SandboxRecord>| {
            holder.is_none_or(|holder| holder.state(policy) != SandboxState::Live)
        };
        for name in names(root) {
            let known = self.table.read().get_by_name(&name);
            let take = |holder: Option<SandboxRecord>| {
                Ok::<_, Refusal>(is_free(holder.as_ref()).then(|| record.clone()))
            };
            if is_free(known.as_ref().map(|entry| &entry.record))
                && self.update_record(&name, take).await?.is_some()
            {
                return Ok(name);
            }
        }
        Err(IdentityError::Conflict(format!(
            "this family already has {MAX_DESCENDANTS} children; end one with DELETE /v1/children/ID"
        )))
    }
}

/// No other sandbox's name has a number after its first colon.
fn names(root: &Sandbox) -> impl Iterator<Item = String> {
    (1..=MAX_DESCENDANTS).map(|number| format!("child:{number}:{}", root.name))
}

fn child_role<'a>(
    policy: &'a Policy,
    parent: &Sandbox,
    name: &str,
) -> Result<&'a Role, IdentityError> {
    let allowed = policy
        .role(&parent.role)
        .map_or(&[][..], |role| &role.children);
    let role = (policy.role(name)).filter(|role| allowed.contains(&role.name));
    role.map(|role| &**role).ok_or_else(|| {
        IdentityError::Forbidden(match allowed {
            [] => "this sandbox's role has no `children`, so it may create none".into(),
            roles => format!(
                "this sandbox may create children only as: {}",
                roles.join(", ")
            ),
        })
    })
}
