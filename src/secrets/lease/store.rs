//! Records revocable leases in the store, so that they can be revoked after a crash.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::fetched::Grant;
use super::seal::Seal;
use super::source::Issuer;
use super::telemetry::Subject;
use crate::common::secret::Secret;
use crate::store::{Entry, Store};

const KIND: &str = "lease";
const KEY_FILE: &str = "lease-key";

pub struct Ledger {
    pub store: Store,
    state_dir: PathBuf,
    seal: OnceCell<Seal>,
    /// When each owning process was first seen to be missing. A failed sweep clears this.
    missed: Mutex<HashMap<String, Instant>>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    owner: String,
    pub subject: Subject,
    pub lease_id: Option<String>,
    /// Encrypted and bound to the source's address, so that it is never sent to another server.
    handle: String,
}

impl Ledger {
    pub fn new(store: Store, state_dir: &Path) -> Self {
        Self {
            store,
            state_dir: state_dir.into(),
            seal: OnceCell::new(),
            missed: Mutex::default(),
        }
    }

    /// The record expires with the lease. A value that cannot be revoked is not recorded.
    pub async fn write(
        &self,
        key: &str,
        subject: &Subject,
        issuer: &dyn Issuer,
        grant: &Grant,
    ) -> anyhow::Result<()> {
        let Some(handle) = &grant.handle else {
            return Ok(());
        };
        let record = Record {
            owner: self.store.owner().into(),
            subject: subject.clone(),
            lease_id: grant.id.clone(),
            handle: self.seal().await?.close(&issuer.address(), handle)?,
        };
        Ok(self.store.put(KIND, key, &record, grant.term.ends).await?)
    }

    /// Returns whether this call removed the record. A record that is left behind only causes a
    /// harmless second revocation.
    pub async fn strike(&self, key: &str) -> bool {
        self.store.delete(KIND, key).await.unwrap_or(false)
    }

    /// The records of processes that no longer run.
    pub async fn orphans(&self) -> anyhow::Result<Vec<Entry<Record>>> {
        let before = std::mem::take(&mut *self.missed.lock());
        let mut entries = self.store.list::<Record>(KIND).await?;
        let mut running = HashMap::from([(self.store.owner().to_owned(), true)]);
        for Entry { value, .. } in &entries {
            if !running.contains_key(&value.owner) {
                let runs = self.store.is_running(&value.owner).await?;
                running.insert(value.owner.clone(), runs);
            }
        }
        let since = |owner: String| {
            let since = before.get(&owner).copied().unwrap_or_else(Instant::now);
            (owner, since)
        };
        let missing = running
            .into_iter()
            .filter_map(|(owner, runs)| (!runs).then_some(owner));
        let mut missed = self.missed.lock();
        *missed = missing.map(since).collect();
        let is_gone = |since: &Instant| since.elapsed() >= self.store.time_to_presume_dead();
        entries.retain(|entry| missed.get(&entry.value.owner).is_some_and(is_gone));
        Ok(entries)
    }

    /// `None` if the record was made under another key, or for another server.
    pub async fn handle(&self, record: &Record, issuer: &dyn Issuer) -> Option<Secret> {
        (self.seal().await.ok()?).open(&issuer.address(), &record.handle)
    }

    async fn seal(&self) -> anyhow::Result<&Seal> {
        let folder = self.state_dir.clone();
        let load = || async { spawn_blocking(move || Seal::from_file(&folder, KEY_FILE)).await? };
        self.seal.get_or_try_init(load).await
    }
}
