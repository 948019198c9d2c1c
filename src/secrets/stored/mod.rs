//! The values that `keystile secret set` and `keystile login` keep in the store, encrypted under
//! `lease-key` and bound to the destinations that they were stored for.

mod record;
mod signal;

use std::time::SystemTime;

use anyhow::ensure;
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

pub use record::{StoredEntry, unset};
pub use signal::{SecretAction, SecretSignal, SignalFeed};

use super::binding::{StoreBinding, StoredKind};
use super::lease::{LeaseStore, SecretUnset};
use crate::common::Secret;
use crate::store::{MergeRule, Store};
use record::StoredRecord;

const KIND: &str = "stored_secret";
pub const EXPIRED: &str = "has a login that has expired";

#[derive(Clone, Copy)]
pub struct StoredSecrets<'a>(pub &'a LeaseStore);

/// A store that has lost data must not bring back a value that was removed or replaced.
pub fn merge_stored_secrets() -> MergeRule {
    MergeRule::with::<StoredRecord>(KIND, |versions| match versions.copy_is_newer {
        true => versions.stored.and(versions.copy),
        false => versions.stored,
    })
}

impl<'a> StoredSecrets<'a> {
    /// Why a policy has no value while there is no store.
    pub fn unset_without_store(binding: &StoreBinding) -> Option<SecretUnset> {
        record::select(Vec::new(), "", binding).err()
    }

    pub fn store(self) -> &'a Store {
        &self.0.store
    }

    pub async fn list(self) -> anyhow::Result<Vec<StoredEntry>> {
        let mut entries = self.store().list::<StoredRecord>(KIND).await?;
        entries.retain(|entry| entry.value.has_value());
        Ok(entries)
    }

    /// The record that a policy gets. If there is none, the error is a `SecretUnset`.
    pub async fn find(self, binding: &StoreBinding) -> anyhow::Result<StoredEntry> {
        let entries = self.store().list(KIND).await?;
        Ok(record::select(entries, &self.key(binding), binding)?)
    }

    /// The record that `put` would replace, whatever its destinations.
    pub async fn own(self, binding: &StoreBinding) -> anyhow::Result<Option<StoredEntry>> {
        let key = self.key(binding);
        let entry = self.store().get::<StoredRecord>(KIND, &key).await?;
        Ok(entry.filter(|entry| entry.value.has_value()))
    }

    /// The value that a policy gets. If it has none to use, the error is a `SecretUnset`.
    pub async fn read(self, binding: &StoreBinding) -> anyhow::Result<(StoredEntry, Secret)> {
        let entry = self.find(binding).await?;
        ensure!(!entry.value.is_expired(), unset(binding, EXPIRED));
        let why = "was stored under another `lease-key` than the state folder's";
        let value = self.decrypt(&entry).await?.ok_or(unset(binding, why))?;
        Ok((entry, value))
    }

    /// `None` if the value was stored under another key.
    pub async fn decrypt(self, entry: &StoredEntry) -> anyhow::Result<Option<Secret>> {
        let (record, key) = (&entry.value, self.0.sealing_key().await?);
        Ok((record.sealed.as_ref()).and_then(|sealed| key.decrypt(&record.context(), sealed)))
    }

    /// Fails if this state folder cannot read the value that a shared store has, since the replicas
    /// could then not read the one that replaces it.
    pub async fn ensure_writable(self, binding: &StoreBinding) -> anyhow::Result<()> {
        let entries = self.list().await?.into_iter();
        let is_at_stake = |entry: &StoredEntry| entry.value.is_named(binding);
        for entry in entries.filter(|it| self.store().is_shared() && is_at_stake(it)) {
            ensure!(
                self.decrypt(&entry).await?.is_some(),
                "the store's `{0}` is under another `lease-key`. Put the gateways' `lease-key` in \
                 the state folder; if it is lost, run `keystile secret remove {0} --id {1}`",
                binding.name,
                entry.key
            );
        }
        Ok(())
    }

    pub async fn put(
        self,
        binding: &StoreBinding,
        value: &Secret,
        expires_at: Option<SystemTime>,
    ) -> anyhow::Result<()> {
        let (key, mut record) = (self.key(binding), self.blank_record(binding));
        let sealing_key = self.0.sealing_key().await?;
        record.sealed = Some(sealing_key.encrypt(&record.context(), value)?);
        record.expires_at = expires_at;
        self.store().put(KIND, &key, &record, None).await?;
        // What was stored for an earlier, narrower version of a shared policy would go stale.
        for old in self.store().list::<StoredRecord>(KIND).await? {
            if old.key != key
                && old.value.is_named(binding)
                && (&old.value.policy, &record.policy) == (&None, &None)
                && old.value.destinations.is_subset(&record.destinations)
            {
                self.store().erase(KIND, &old.key).await?;
            }
        }
        let action = match binding.kind {
            StoredKind::Stored => SecretAction::Set,
            StoredKind::Login => SecretAction::Login,
        };
        self.signal(action, &record).await
    }

    /// Afterwards the policy of `binding`, if one is given, has no value at all.
    pub async fn remove(
        self,
        entry: &StoredEntry,
        binding: Option<&StoreBinding>,
    ) -> anyhow::Result<()> {
        self.store().erase(KIND, &entry.key).await?;
        if let Some(binding) = binding
            && self.find(binding).await.is_ok()
        {
            let (key, record) = (self.key(binding), self.blank_record(binding));
            self.store().put(KIND, &key, &record, None).await?;
        }
        let action = match entry.value.kind {
            StoredKind::Stored => SecretAction::Remove,
            StoredKind::Login => SecretAction::Logout,
        };
        self.signal(action, &entry.value).await
    }

    /// Records that the server has ended a login, unless a new one has replaced it.
    pub async fn mark_expired(self, mut entry: StoredEntry) -> anyhow::Result<()> {
        entry.value.expires_at = Some(SystemTime::now());
        let revision = Some(entry.revision);
        let swap = (self.store()).swap(KIND, &entry.key, revision, &entry.value, None);
        Ok(swap.await.map(drop)?)
    }

    async fn signal(self, action: SecretAction, record: &StoredRecord) -> anyhow::Result<()> {
        let signal = SecretSignal {
            action,
            secret: record.name.clone(),
            operator: None,
        };
        Ok(signal.send(self.store()).await?)
    }

    fn blank_record(self, binding: &StoreBinding) -> StoredRecord {
        StoredRecord {
            name: binding.name.clone(),
            kind: binding.kind,
            policy: self.project(binding),
            destinations: binding.destinations.clone(),
            set_at: SystemTime::now(),
            expires_at: None,
            sealed: None,
        }
    }

    /// A path means nothing on the other machines of a shared store.
    fn project(self, binding: &StoreBinding) -> Option<String> {
        let policy = (binding.policy.as_ref()).filter(|_| !self.store().is_shared())?;
        Some(policy.to_string_lossy().into())
    }

    /// One record for each project, or without a project for each set of destinations.
    fn key(self, binding: &StoreBinding) -> String {
        let owner = (self.project(binding)).map_or(json!(binding.destinations), Into::into);
        let identity = json!([binding.name, binding.kind, owner]).to_string();
        let mut key = hex::encode(digest(&SHA256, identity.as_bytes()));
        key.truncate(32);
        key
    }
}
