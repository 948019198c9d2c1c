//! Creates a sandbox's record when its static token, address or JWT is first seen.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::record::{Kind, Record};
use super::table::{MAX_SANDBOXES, Member};
use super::{Identities, unauthenticated};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Params;
use crate::policy::Role;

pub const TWO_ROLES: &str = "this client matches two roles, and a sandbox has only one";

/// A sandbox that the policy accepts, which may not have a record yet.
pub struct Arrival<'a> {
    pub kind: Kind,
    pub role: &'a Role,
    /// Distinguishes it from the role's other sandboxes of the same kind.
    pub label: String,
    pub params: Params,
    pub subject: Option<String>,
}

impl Identities {
    /// Finds the sandbox, or registers it. The result may have expired or been revoked.
    pub(super) async fn admit(&self, arrival: Arrival<'_>) -> Result<Arc<Member>, Refusal> {
        let (role, kind) = (&arrival.role.name, arrival.kind.as_str());
        let name = format!("{role}:{kind}:{}", arrival.label);
        // Only a change of policy brings other parameter names.
        let is_current =
            |record: &Record| record.revoked || record.params.keys().eq(arrival.params.keys());
        let known = || (self.table.read().named(&name)).filter(|known| is_current(&known.record));
        if known().is_none() {
            let mut fresh = Record::new(arrival.kind, arrival.role, arrival.params.clone(), None);
            fresh.subject = arrival.subject.clone();
            self.check_room(&fresh)?;
            let first_sight = |found: Option<Record>| {
                Ok::<_, Refusal>(match found {
                    Some(found) if is_current(&found) => None,
                    Some(found) => Some(Record {
                        // Budgets, suspensions and marks are keyed by the id.
                        id: found.id,
                        created: found.created,
                        expires: found.expires,
                        ..fresh.clone()
                    }),
                    None => Some(fresh.clone()),
                })
            };
            let record = async {
                if let Some(record) = self.amend(&name, first_sight).await? {
                    (self.audit).note("sandbox", &record.event(&name, "start", None));
                }
                Ok(())
            };
            let outcome = self.first_sights.outcome(&name);
            outcome.get_or_init(|| record).await.clone()?;
        }
        let member = known().ok_or(Refusal::StoreUnavailable)?;
        if member.record.params != arrival.params && !member.record.revoked {
            return Err(unauthenticated(
                "this sandbox was first seen with other parameters; the role needs a \
                 `sandbox_claim` that tells such tokens apart",
            ));
        }
        Ok(member)
    }

    pub(super) fn check_room(&self, record: &Record) -> Result<(), Refusal> {
        if self.table.read().has_room_for(record) {
            return Ok(());
        }
        let why = format!("the role already has {MAX_SANDBOXES} sandboxes of this kind");
        Err(Refusal::Overloaded(why.into()))
    }
}

impl<'a> Arrival<'a> {
    pub fn plain(kind: Kind, role: &'a Role, label: String) -> Self {
        Self {
            kind,
            role,
            label,
            params: Params::new(),
            subject: None,
        }
    }
}

type Outcome = OnceCell<Result<(), Refusal>>;

/// Registrations in flight, by sandbox name. A new sandbox's first connections share one write,
/// since a thousand writes would starve the store's other users.
#[derive(Default)]
pub struct FirstSights(Mutex<HashMap<String, Weak<Outcome>>>);

impl FirstSights {
    fn outcome(&self, name: &str) -> Arc<Outcome> {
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
