//! Revocations and blocks take effect in memory first, and wait here until the store has them, so
//! that neither a full disk nor an outage keeps an operator from stopping a sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::record::{self, SandboxKind, SandboxRecord};
use super::{BlockedHost, Identities, blocklist};
use crate::common::text;
use crate::store;

/// How long an operator waits for each call to the store before it is left to a retry.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct UnsavedChanges {
    /// Revoked records, by name.
    pub revoked: Mutex<BTreeMap<Arc<str>, SandboxRecord>>,
    pub blocks: Mutex<BTreeMap<String, BlockedHost>>,
    /// Keeps a late save from undoing an unblocking or a reinstatement.
    save_lock: tokio::sync::Mutex<()>,
}

/// A change that is in force in this process.
pub struct AppliedChange<T> {
    pub value: T,
    /// While false, other replicas lack the change and a restart would lose it.
    pub is_stored: bool,
}

impl UnsavedChanges {
    pub fn len(&self) -> usize {
        let revoked = self.revoked.lock().len();
        revoked + self.blocks.lock().len()
    }
}

impl Identities {
    /// Applies all unsaved changes to the tables, and tries to store them.
    pub(super) async fn apply_now<T>(&self, value: T) -> AppliedChange<T> {
        for (name, record) in self.unsaved.revoked.lock().iter() {
            self.table.write().revoke(name, record, &self.audit);
        }
        for block in self.unsaved.blocks.lock().values() {
            self.blocks.write().insert(block.clone());
        }
        let failure = match timeout(STORE_TIMEOUT, self.save_unsaved()).await {
            Ok(saved) => saved.err().map(|error| error.to_string()),
            Err(_) => Some("the store does not answer".into()),
        };
        if let Some(why) = &failure {
            tracing::error!("a revocation or block is in force here, but not yet stored: {why}");
        } else {
            self.refresh().await;
            let _ = timeout(STORE_TIMEOUT, self.store.save_copy()).await;
        }
        let is_stored = failure.is_none();
        AppliedChange { value, is_stored }
    }

    pub(super) async fn retry_unsaved(&self) {
        loop {
            sleep(RETRY_INTERVAL).await;
            if self.unsaved.len() > 0 && self.save_unsaved().await.is_ok() {
                tracing::info!("the store now has every revocation and block");
            }
        }
    }

    /// Makes a last attempt to store the unsaved changes, at shutdown.
    pub async fn close(&self) {
        if let Err(error) = self.save_unsaved().await {
            let revoked = Vec::from_iter(self.unsaved.revoked.lock().keys().map(Arc::to_string));
            let blocks = Vec::from_iter(self.unsaved.blocks.lock().keys().cloned());
            let names = text::printable(&[revoked, blocks].concat().join(", "));
            tracing::error!(
                "revoke or block these again, as they were never stored: {names}: {error}"
            );
        }
    }

    pub(super) async fn save_unsaved(&self) -> Result<(), store::StoreError> {
        let _save_lock = self.unsaved.save_lock.lock().await;
        let store = self.store.despite_loss();
        let revoked = self.unsaved.revoked.lock().clone();
        for (name, record) in revoked {
            // The writes are unconditional, so a sandbox cannot delay them by changing its record.
            if record.kind != SandboxKind::Issued {
                store.put(record::KIND, &name, &record, None).await?;
            } else if (store.get::<SandboxRecord>(record::KIND, &name).await?)
                .is_none_or(|stored| stored.value.id == record.id)
            {
                store.erase(record::KIND, &name).await?;
            }
            // Waits out any read of the store that began before the write, and so may lack it.
            let _no_reader = self.position.lock().await;
            self.unsaved.revoked.lock().remove(&name);
        }
        let blocks = self.unsaved.blocks.lock().clone();
        for (host, block) in blocks {
            store.put(blocklist::KIND, &host, &block, None).await?;
            let _no_reader = self.position.lock().await;
            self.unsaved.blocks.lock().remove(&host);
        }
        Ok(())
    }
}
