//! Records revocable leases in the store, so that they can be revoked after a crash.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::fetched::FetchedSecret;
use super::seal::SealingKey;
use super::source::SecretSource;
use super::telemetry::LeaseSubject;
use crate::common::Secret;
use crate::store::{Store, StoreEntry};

const KIND: &str = "lease";
const KEY_FILE: &str = "lease-key";

pub struct LeaseStore {
    pub store: Store,
    state_dir: PathBuf,
    sealing_key: OnceCell<SealingKey>,
    /// When each owning process was first seen to be missing. A failed sweep clears this.
    missing_since: Mutex<HashMap<String, Instant>>,
}

#[derive(Serialize, Deserialize)]
pub struct LeaseRecord {
    owner: String,
    pub subject: LeaseSubject,
    pub lease_id: Option<String>,
    /// Encrypted and bound to the source's address, so that it is never sent to another server.
    handle: String,
}

impl LeaseStore {
    pub fn new(store: Store, state_dir: &Path) -> Self {
        Self {
            store,
            state_dir: state_dir.into(),
            sealing_key: OnceCell::new(),
            missing_since: Mutex::default(),
        }
    }

    /// The record expires with the lease. A value that cannot be revoked is not recorded.
    pub async fn write(
        &self,
        key: &str,
        subject: &LeaseSubject,
        source: &dyn SecretSource,
        fetched: &FetchedSecret,
    ) -> anyhow::Result<()> {
        let Some(handle) = &fetched.revocation_handle else {
            return Ok(());
        };
        let (sealing_key, expires) = (self.sealing_key().await?, fetched.validity.expires_at);
        let record = LeaseRecord {
            owner: self.store.owner().into(),
            subject: subject.clone(),
            lease_id: fetched.lease_id.clone(),
            handle: sealing_key.encrypt(&source.address(), handle)?,
        };
        Ok(self.store.put(KIND, key, &record, expires).await?)
    }

    /// Returns whether this call removed the record. A record that is left behind only causes a
    /// harmless second revocation.
    pub async fn delete(&self, key: &str) -> bool {
        self.store.delete(KIND, key).await.unwrap_or(false)
    }

    /// The records of processes that no longer run.
    pub async fn orphans(&self) -> anyhow::Result<Vec<StoreEntry<LeaseRecord>>> {
        let before = std::mem::take(&mut *self.missing_since.lock());
        let mut entries = self.store.list::<LeaseRecord>(KIND).await?;
        let mut running = HashMap::from([(self.store.owner().to_owned(), true)]);
        for StoreEntry { value, .. } in &entries {
            if !running.contains_key(&value.owner) {
                let runs = self.store.is_running(&value.owner).await?;
                running.insert(value.owner.clone(), runs);
            }
        }
        let since = |owner: String| {
            let since = before.get(&owner).copied().unwrap_or_else(Instant::now);
            (owner, since)
        };
        running.retain(|_, runs| !*runs);
        let mut missed = self.missing_since.lock();
        *missed = running.into_keys().map(since).collect();
        let is_gone = |since: &Instant| since.elapsed() >= self.store.time_to_presume_dead();
        entries.retain(|entry| missed.get(&entry.value.owner).is_some_and(is_gone));
        Ok(entries)
    }

    /// `None` if the record was made under another key, or for another server.
    pub async fn decrypt_handle(
        &self,
        record: &LeaseRecord,
        source: &dyn SecretSource,
    ) -> Option<Secret> {
        (self.sealing_key().await.ok()?).decrypt(&source.address(), &record.handle)
    }

    pub(in crate::secrets) async fn sealing_key(&self) -> anyhow::Result<&SealingKey> {
        let folder = self.state_dir.clone();
        let load =
            || async { spawn_blocking(move || SealingKey::from_file(&folder, KEY_FILE)).await? };
        self.sealing_key.get_or_try_init(load).await
    }
}
