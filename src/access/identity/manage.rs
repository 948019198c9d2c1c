//! What operators do with sandboxes: create, list, revoke and reinstate them.
//!
//! A change that removes access is made even while the audit log or the store is down. A change
//! that grants access waits for its audit record.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio::time::timeout;

use super::record::{
    self, IDLE_RETENTION, SandboxKind, SandboxRecord, SandboxState, SandboxSummary, StoredToken,
    add_lifetime, has_passed,
};
use super::table::SandboxEntry;
use super::{AppliedChange, Identities, check_labels, jwt, token, unauthenticated, unsaved};
use crate::access::actor::{Actor, RoleScope};
use crate::common::limit::Limit;
use crate::common::{Labels, Params, Refusal, Sandbox, Secret};
use crate::policy::Policy;
use crate::store;

const MAX_NAME: usize = 128;
/// Past this many exchanged tokens, a new one evicts the sandbox's oldest.
const MAX_TOKENS: usize = 16;

pub struct CreateSandbox {
    pub role: String,
    pub name: Option<String>,
    pub ttl: Option<Duration>,
    pub params: Params,
    pub limits: Vec<Arc<Limit>>,
    pub labels: Labels,
}

pub struct IssuedToken {
    /// Its `expires_at` is the token's.
    pub sandbox: SandboxSummary,
    pub token: Secret,
}

impl IssuedToken {
    /// All that a client needs. `advertise` is the proxy's URL as sandboxes see it.
    #[expect(clippy::disallowed_methods, reason = "a new token is shown once")]
    pub fn response(&self, policy: &Policy, advertise: &str) -> Value {
        let (token, role) = (self.token.expose(), &self.sandbox.role);
        let placeholders = policy.placeholders(role).into_iter();
        let placeholders = placeholders.map(|it| json!({ "env": it.env, "value": it.value }));
        let mut response = json!(self.sandbox);
        let added = [
            ("token", json!(token)),
            (
                "proxy_url",
                json!(advertise.replacen("://", &format!("://sandbox:{token}@"), 1)),
            ),
            ("no_proxy", json!(policy.unlisted_loopback(Some(role)))),
            ("placeholders", placeholders.collect()),
        ];
        if let Some(fields) = response.as_object_mut() {
            fields.extend(added.map(|(name, value)| (name.to_owned(), value)));
        }
        response
    }
}

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<store::StoreError> for IdentityError {
    fn from(error: store::StoreError) -> Self {
        Self::Refused(error.into())
    }
}

impl Identities {
    pub async fn create(
        &self,
        policy: &Policy,
        request: CreateSandbox,
        operator: &Actor<'_>,
    ) -> Result<IssuedToken, IdentityError> {
        if !operator.roles.covers(&request.role) {
            let why = format!("the operator `{}` may not manage that role", operator.name);
            return Err(IdentityError::Forbidden(why));
        }
        check_labels(&request.labels).map_err(IdentityError::Invalid)?;
        let role = (policy.role(&request.role))
            .ok_or_else(|| no_role(policy, &request.role, &operator.roles))?;
        role.check_params(&request.params)
            .map_err(IdentityError::Invalid)?;
        request.name.as_deref().map(check_name).transpose()?;
        let mut record = SandboxRecord::new(SandboxKind::Issued, role, request.params, request.ttl);
        (record.limits, record.labels) = (request.limits, request.labels);
        self.check_capacity(&record)?;
        let name = (request.name).unwrap_or_else(|| format!("{}-{}", role.name, record.id));
        let token = record.add_token();
        let claim_name = |holder: Option<SandboxRecord>| match holder {
            Some(holder) if holder.state(policy) == SandboxState::Live => Err(
                IdentityError::Conflict(format!("a live sandbox is already called `{name}`")),
            ),
            _ => Ok(Some(record.clone())),
        };
        self.update_record(&name, claim_name).await?;
        let event = record.event(&name, "create", Some(operator.name));
        if let Err(unrecorded) = self.audit.commit("sandbox", &event).await {
            self.store.delete(record::KIND, &name).await?;
            return Err(unrecorded.into());
        }
        let sandbox = record.summary(&name, policy);
        Ok(IssuedToken { sandbox, token })
    }

    /// Gives the sandbox that `jwt` identifies a token of ours, which may outlive the JWT.
    pub async fn exchange(
        &self,
        policy: &Policy,
        jwt: &str,
        ttl: Option<Duration>,
    ) -> Result<IssuedToken, IdentityError> {
        let jwt = jwt::UnverifiedJwt::parse(jwt, policy)
            .ok_or_else(|| unauthenticated("this is no JWT from an issuer in the policy"))?;
        let (candidate, verified) = jwt.verify(policy, &self.jwks).await?;
        let entry = self.find_or_register(candidate).await?;
        entry.set_seen(true);
        self.audit.check_disk_quota(&entry.record.id)?;
        let (name, id, now) = (&entry.sandbox.name, &entry.record.id, SystemTime::now());
        // The sandbox itself is asking, so its token must expire.
        let latest = (entry.record.deadline(policy.role(&entry.record.role)))
            .unwrap_or(now + IDLE_RETENTION);
        let expires = ttl.map_or(latest, |ttl| latest.min(add_lifetime(now, ttl)));
        let (token, sha256) = token::generate(id);
        let add_token = |found: Option<SandboxRecord>| {
            let mut record = found
                .filter(|found| found.id == *id && found.state(policy) == SandboxState::Live)
                .ok_or_else(|| unauthenticated("this sandbox has expired or was revoked"))?;
            record.tokens.retain(|old| !has_passed(old.expires, now));
            record.tokens.truncate(MAX_TOKENS - 1);
            let new = StoredToken {
                sha256: sha256.clone(),
                expires: Some(expires),
                claims: Some(verified.claims.clone()),
                key_source: Some(verified.key_source.clone()),
            };
            record.tokens.insert(0, new);
            record.extend_retention(now);
            Ok::<_, IdentityError>(Some(record))
        };
        self.update_record(name, add_token).await?;
        let as_issued = SandboxRecord {
            expires: Some(expires),
            ..entry.record.clone()
        };
        let event = as_issued.event(name, "exchange", None);
        self.audit.commit_for(id, "sandbox", &event).await?;
        let sandbox = as_issued.summary(name, policy);
        Ok(IssuedToken { sandbox, token })
    }

    /// Up to `limit` sandboxes whose names come after `after`, in order.
    pub async fn list(
        &self,
        policy: &Policy,
        is_wanted: impl Fn(&Sandbox) -> bool,
        after: &str,
        limit: usize,
    ) -> Result<Vec<SandboxSummary>, IdentityError> {
        self.catch_up_despite_loss().await?;
        let (table, now) = (self.table.read(), SystemTime::now());
        let entries = table.after(after);
        Ok(entries
            .filter(|entry| !has_passed(entry.record.forget, now) && is_wanted(&entry.sandbox))
            .take(limit)
            .map(|entry| entry.summary(policy))
            .collect())
    }

    pub async fn describe(
        &self,
        policy: &Policy,
        roles: &RoleScope,
        name_or_id: &str,
    ) -> Result<SandboxSummary, IdentityError> {
        self.catch_up_despite_loss().await?;
        Ok(self.find(roles, name_or_id)?.summary(policy))
    }

    /// Revokes its descendants too.
    pub async fn revoke(
        &self,
        policy: &Policy,
        name_or_id: &str,
        operator: &Actor<'_>,
    ) -> Result<AppliedChange<SandboxSummary>, IdentityError> {
        let caught_up = timeout(unsaved::STORE_TIMEOUT, self.catch_up()).await;
        let revoked = match (self.find(&operator.roles, name_or_id), caught_up) {
            (Ok(entry), _) => self.revoke_family(policy, &entry, Some(operator.name)),
            (Err(unknown), Ok(Ok(()))) => return Err(unknown),
            // Restoring the store would bring the sandbox back.
            (Err(unknown), Ok(Err(store::StoreError::Lost))) => {
                let (name, record) = self.find_in_copy(name_or_id).await?;
                operator
                    .roles
                    .covers(&record.role)
                    .then_some(())
                    .ok_or(unknown)?;
                self.queue_revocation(policy, &name, record, Some(operator.name))
            }
            // Another replica may know it.
            (Err(_), Ok(Err(error))) => return Err(error.into()),
            (Err(_), Err(_)) => return Err(Refusal::StoreUnavailable.into()),
        };
        Ok(self.apply_now(revoked).await)
    }

    /// Revokes each live sandbox that is wanted, with its descendants. If the store cannot be read,
    /// it revokes those that this process knows, and the change does not count as stored.
    pub async fn revoke_all(
        &self,
        policy: &Policy,
        is_wanted: impl Fn(&Sandbox) -> bool,
        operator: &Actor<'_>,
    ) -> AppliedChange<Vec<SandboxSummary>> {
        let caught_up = timeout(unsaved::STORE_TIMEOUT, self.catch_up()).await;
        let is_chosen =
            |sandbox: &Sandbox| operator.roles.covers(&sandbox.role) && is_wanted(sandbox);
        let chosen = |entry: &&Arc<SandboxEntry>| {
            entry.sandbox.is_live() && entry.lineage().any(|it| is_chosen(&it.sandbox))
        };
        let entries = Vec::from_iter(self.table.read().after("").filter(chosen).cloned());
        let queue = |entry: &Arc<SandboxEntry>| {
            self.queue_revocation(
                policy,
                &entry.sandbox.name,
                entry.record.clone(),
                Some(operator.name),
            )
        };
        let mut change = self.apply_now(entries.iter().map(queue).collect()).await;
        change.is_stored &= matches!(caught_up, Ok(Ok(())));
        change
    }

    /// `apply_now` puts it in force.
    pub(super) fn queue_revocation(
        &self,
        policy: &Policy,
        name: &Arc<str>,
        record: SandboxRecord,
        operator: Option<&str>,
    ) -> SandboxSummary {
        let record = record.into_revoked();
        (self.unsaved.revoked.lock()).insert(name.clone(), record.clone());
        (self.audit).record("sandbox", &record.event(name, "revoke", operator));
        record.summary(name, policy)
    }

    /// Forgets an ended sandbox, so that its static token, address or JWT starts a new one.
    pub async fn reinstate(
        &self,
        policy: &Policy,
        name_or_id: &str,
        operator: &Actor<'_>,
    ) -> Result<(), IdentityError> {
        self.save_unsaved().await?;
        self.catch_up().await?;
        let entry = self.find(&operator.roles, name_or_id)?;
        let (name, record) = (&entry.sandbox.name, &entry.record);
        if record.state(policy) == SandboxState::Live {
            return Err(IdentityError::Conflict(format!("`{name}` has not ended")));
        }
        let event = record.event(name, "reinstate", Some(operator.name));
        self.audit.commit("sandbox", &event).await?;
        if let Err(error) = self.store.delete(record::KIND, name).await {
            self.audit.retract("sandbox", event);
            return Err(error.into());
        }
        Ok(self.catch_up().await?)
    }

    /// False, too, if the store cannot say.
    pub async fn has_ended(&self, id: &str) -> bool {
        let is_live = || {
            self.table
                .read()
                .get_by_id(id)
                .is_some_and(|it| it.sandbox.is_live())
        };
        !is_live() && self.catch_up().await.is_ok() && !is_live()
    }

    pub fn role_of(&self, id: &str) -> Option<Arc<str>> {
        Some(self.table.read().get_by_id(id)?.record.role.clone())
    }

    async fn find_in_copy(
        &self,
        name_or_id: &str,
    ) -> Result<(Arc<str>, SandboxRecord), store::StoreError> {
        let all = self
            .store
            .list_local_copy::<SandboxRecord>(record::KIND)
            .await?;
        let with_id = all.iter().find(|(_, record)| *record.id == *name_or_id);
        let found = with_id.or_else(|| all.iter().find(|(name, _)| name == name_or_id));
        let (name, record) = found.ok_or(store::StoreError::Lost)?;
        Ok((name.as_str().into(), record.clone()))
    }

    fn find(
        &self,
        roles: &RoleScope,
        name_or_id: &str,
    ) -> Result<Arc<SandboxEntry>, IdentityError> {
        let table = self.table.read();
        let by_id = table.get_by_id(name_or_id);
        (by_id.or_else(|| table.get_by_name(name_or_id)))
            .filter(|entry| !has_passed(entry.record.forget, SystemTime::now()))
            .filter(|entry| roles.covers(&entry.record.role))
            .ok_or_else(|| IdentityError::NotFound(format!("there is no sandbox `{name_or_id}`")))
    }
}

fn no_role(policy: &Policy, name: &str, scope: &RoleScope) -> IdentityError {
    let names = policy.roles().iter().map(|role| &*role.name);
    let names = Vec::from_iter(names.filter(|name| scope.covers(name)));
    IdentityError::Invalid(match policy.is_anonymous() {
        false if names.is_empty() => format!("there is no role `{name}`"),
        true => "the gateway's policy has no `roles`, so every client is the same sandbox".into(),
        false => format!("there is no role `{name}`; there is {}", names.join(", ")),
    })
}

/// Colons are reserved for the names that the gateway generates.
fn check_name(name: &str) -> Result<(), IdentityError> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && name.len() <= MAX_NAME && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(IdentityError::Invalid(format!(
        "a name is up to {MAX_NAME} letters, digits, dots, dashes and underscores, and starts \
         with a letter or digit"
    )))
}
