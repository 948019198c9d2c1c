//! Creates a sandbox's record when its static token, address or JWT is first seen.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::record::{SandboxKind, SandboxRecord};
use super::table::{MAX_SANDBOXES, SandboxEntry};
use super::{Identities, unauthenticated};
use crate::common::{Params, Refusal};
use crate::policy::Role;

pub const TWO_ROLES: &str = "this client matches two roles, and a sandbox has only one";

/// A sandbox that the policy accepts, which may not have a record yet.
pub struct SandboxCandidate<'a> {
    pub kind: SandboxKind,
    pub role: &'a Role,
    /// Distinguishes it from the role's other sandboxes of the same kind.
    pub label: String,
    pub params: Params,
    pub subject: Option<String>,
}

impl Identities {
    /// Finds the sandbox, or registers it. The result may have expired or been revoked.
    pub(super) async fn find_or_register(
        &self,
        candidate: SandboxCandidate<'_>,
    ) -> Result<Arc<SandboxEntry>, Refusal> {
        let (role, kind) = (&candidate.role.name, candidate.kind.as_str());
        let name = format!("{role}:{kind}:{}", candidate.label);
        // Only a change of policy brings other parameter names.
        let is_current = |record: &SandboxRecord| {
            record.revoked || record.params.keys().eq(candidate.params.keys())
        };
        let known =
            || (self.table.read().get_by_name(&name)).filter(|known| is_current(&known.record));
        if known().is_none() {
            let params = candidate.params.clone();
            let mut new = SandboxRecord::new(candidate.kind, candidate.role, params, None);
            new.subject = candidate.subject.clone();
            self.check_capacity(&new)?;
            let register = |found: Option<SandboxRecord>| {
                Ok::<_, Refusal>(match found {
                    Some(found) if is_current(&found) => None,
                    Some(found) => Some(SandboxRecord {
                        // Budgets, suspensions and marks are keyed by the id.
                        id: found.id,
                        created: found.created,
                        expires: found.expires,
                        ..new.clone()
                    }),
                    None => Some(new.clone()),
                })
            };
            let record = async {
                if let Some(record) = self.update_record(&name, register).await? {
                    (self.audit).record("sandbox", &record.event(&name, "start", None));
                }
                Ok(())
            };
            let outcome = self.registrations.outcome(&name);
            outcome.get_or_init(|| record).await.clone()?;
        }
        let entry = known().ok_or(Refusal::StoreUnavailable)?;
        if entry.record.params != candidate.params && !entry.record.revoked {
            return Err(unauthenticated(
                "this sandbox was first seen with other parameters; the role needs a \
                 `sandbox_claim` that tells such tokens apart",
            ));
        }
        Ok(entry)
    }

    pub(super) fn check_capacity(&self, record: &SandboxRecord) -> Result<(), Refusal> {
        if self.table.read().has_capacity_for(record) {
            return Ok(());
        }
        let why = format!("the role already has {MAX_SANDBOXES} sandboxes of this kind");
        Err(Refusal::Overloaded(why.into()))
    }
}

impl<'a> SandboxCandidate<'a> {
    pub fn plain(kind: SandboxKind, role: &'a Role, label: String) -> Self {
        Self {
            kind,
            role,
            label,
            params: Params::new(),
            subject: None,
        }
    }
}

type RegistrationOutcome = OnceCell<Result<(), Refusal>>;

/// Registrations in flight, by sandbox name. A new sandbox's first connections share one write,
/// since a thousand writes would starve the store's other users.
#[derive(Default)]
pub struct Registrations(Mutex<HashMap<String, Weak<RegistrationOutcome>>>);

impl Registrations {
    fn outcome(&self, name: &str) -> Arc<RegistrationOutcome> {
        let mut all = self.0.lock();
        let known = all.get(name).and_then(Weak::upgrade);
        known.filter(|it| !it.initialized()).unwrap_or_else(|| {
            all.retain(|_, outcome| outcome.strong_count() > 0);
            let outcome = Arc::default();
            all.insert(name.to_owned(), Arc::downgrade(&outcome));
            outcome
        })
    }
}
