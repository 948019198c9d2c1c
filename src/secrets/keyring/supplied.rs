//! The life of `supplied` values: they are checked and stored when a sandbox is created, required
//! by its requests, and erased when it has ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::SecretKeyring;
use super::entry::SecretEntry;
use crate::common::{Refusal, Sandbox, Secret};
use crate::secrets::lease::{MAX_SUPPLIED_BYTES, SharedTokens};
use crate::secrets::source::Grant;
use crate::secrets::supplied::check_value;
use crate::secrets::{SecretName, SourceSpec};
use crate::store::StoreError;

/// Values that have passed `check_supplied`.
pub struct CheckedValues(BTreeMap<SecretName, Secret>);

/// No message quotes what was given: a value may have been put in place of a name.
pub enum SupplyError {
    Invalid(String),
    /// `lease-key` cannot be read, or the replicas do not share it.
    Key(String),
    Refused(Refusal),
}

impl SecretKeyring {
    pub fn check_supplied(&self, given: Vec<(&str, Secret)>) -> Result<CheckedValues, SupplyError> {
        let mut values = BTreeMap::new();
        for (name, value) in given {
            let found = self.table.entries.get_key_value(name);
            let (name, _) = (found.filter(|(_, entry)| entry.spec.source == SourceSpec::Supplied))
                .ok_or_else(|| self.unknown_name_error())?;
            let invalid = |why| SupplyError::Invalid(format!("the value for `{name}`: {why}"));
            values.insert(name.clone(), check_value(&value).map_err(invalid)?);
        }
        let shared = self.shared_tokens().filter(|_| !values.is_empty());
        if shared.is_some_and(|shared| !shared.supplied.has_room_for(values.values())) {
            let limit = MAX_SUPPLIED_BYTES >> 20;
            let why = format!("the live sandboxes' supplied values take {limit} MiB; revoke some");
            return Err(SupplyError::Refused(Refusal::Overloaded(why.into())));
        }
        Ok(CheckedValues(values))
    }

    /// Stores a new sandbox's values, and returns once every replica masks them.
    pub async fn supply(&self, sandbox_id: &str, values: CheckedValues) -> Result<(), SupplyError> {
        let Some(shared) = self.shared_tokens().filter(|_| !values.0.is_empty()) else {
            return Ok(());
        };
        match shared.supplied.put(sandbox_id, &values.0).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(SupplyError::Key(
                "another replica cannot decrypt supplied values; put the same `lease-key` in \
                 every replica's state folder"
                    .into(),
            )),
            Err(error) => Err(match error.downcast::<StoreError>() {
                Ok(error) => SupplyError::Refused(error.into()),
                Err(error) => SupplyError::Key(format!("cannot encrypt the values: {error:#}")),
            }),
        }
    }

    /// The sandboxes that have values in the store, whether or not this policy has such secrets.
    pub async fn sandboxes_with_supplied(&self) -> Result<Vec<Arc<str>>, StoreError> {
        let Some(shared) = self.shared_tokens() else {
            return Ok(Vec::new());
        };
        shared.supplied.catch_up().await?;
        Ok(shared.supplied.sandbox_ids())
    }

    /// Erases an ended sandbox's values, and the grants that they began unless others use them.
    pub async fn erase_supplied(&self, sandbox_id: &str) -> anyhow::Result<()> {
        let Some(shared) = self.shared_tokens() else {
            return Ok(());
        };
        let forget = async |seeds: Vec<Secret>| {
            for seed in seeds.iter().filter(|seed| !self.is_gateway_value(seed)) {
                Grant::new(seed).forget_if_begun(shared).await?;
            }
            anyhow::Ok(())
        };
        let (mut others, exclusive) = (
            shared.supplied.values_of(sandbox_id),
            shared.supplied.exclusive_to(sandbox_id),
        );
        others.retain(|value| !exclusive.contains(value));
        forget(exclusive).await?;
        shared.supplied.erase(sandbox_id).await?;
        // Another replica may have erased the last other sandbox with such a value meanwhile.
        others.retain(|value| shared.supplied.seed_of(Grant::new(value).id()).is_none());
        forget(others).await
    }

    /// Refuses for good a sandbox that was created without a value that `entry` needs.
    pub(super) async fn require_supplied(
        &self,
        entry: &SecretEntry,
        sandbox: &Sandbox,
    ) -> Result<(), Refusal> {
        if let Some(shared) = self.shared_tokens()
            && self.first_unsupplied(entry, sandbox).is_some()
        {
            shared.supplied.catch_up().await?;
        }
        let name = self.first_unsupplied(entry, sandbox);
        name.map_or(Ok(()), |name| Err(Refusal::SecretNotSupplied(name.clone())))
    }

    pub(super) fn first_unsupplied<'a>(
        &self,
        entry: &'a SecretEntry,
        sandbox: &Sandbox,
    ) -> Option<&'a SecretName> {
        let value = |name: &str| {
            self.shared_tokens()?
                .supplied
                .get(sandbox.family_id(), name)
        };
        entry.supplied.iter().find(|name| value(name).is_none())
    }

    /// Whether a secret that all sandboxes share has this value too.
    fn is_gateway_value(&self, value: &Secret) -> bool {
        let mut slots = self.table.entries.values().filter_map(|it| it.shared());
        slots.any(|slot| {
            let state = slot.signals.state.borrow();
            (state.lease.as_ref()).is_some_and(|it| it.fields.values_to_mask().contains(value))
        })
    }

    fn unknown_name_error(&self) -> SupplyError {
        let entries = self.table.entries.iter();
        let supplied = entries.filter(|(_, entry)| entry.spec.source == SourceSpec::Supplied);
        let mut names = Vec::from_iter(supplied.map(|(name, _)| format!("`{name}`")));
        names.sort();
        SupplyError::Invalid(match names.is_empty() {
            true => "the gateway's policy has no secret with `supplied: true`".into(),
            false => format!(
                "a value is for no secret with `supplied: true`; the policy has {}",
                names.join(", ")
            ),
        })
    }

    fn shared_tokens(&self) -> Option<&SharedTokens> {
        self.table.leases.shared_tokens()
    }
}
