//! State that outlasts a process and is shared between processes: JSON records by kind and key.
//!
//! A backend offers a read, a conditional write and a feed of changes. Everything else is built on
//! those three, so that it behaves alike on every backend. `recovery` deals with a loss of data.

mod backend;
mod embedded;
mod error;
mod location;
mod lock;
mod process_lock;
mod record;
mod recovery;
mod remote;
#[cfg(test)]
pub mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

pub use error::StoreError;
pub use location::StoreLocation;
pub use record::{ChangeCursor, StoreChanges, StoreEntry};
pub use recovery::{MergeRule, MergeVersions};

use backend::Backend;
use embedded::SqliteBackend;
use record::{BackendResult, Precondition, StoreWrite, Watermark, WatermarkCheck, decode};
use recovery::Recovery;
use remote::RedisBackend;

#[derive(Clone)]
pub struct Store {
    shared: Arc<StoreState>,
    on_loss: OnLoss,
}

struct StoreState {
    owner: String,
    backend: Backend,
    /// The latest write that this process, or the local copy, has seen in the store.
    seen: Mutex<Watermark>,
    /// Set from when a loss is detected until it is accepted and the local copy is merged.
    lost: AtomicBool,
    loss_detected: Notify,
    epoch: AtomicU64,
    recovery: OnceLock<Recovery>,
}

/// How calls behave while the store is flagged as having lost data.
#[derive(Clone, Copy, PartialEq)]
enum OnLoss {
    Fail,
    Proceed,
    /// Proceed, without recording writes in the local copy.
    Merge,
}

impl Store {
    pub async fn open(location: &StoreLocation, state_dir: &Path) -> Result<Self, StoreError> {
        let owner = format!("{:032x}", fastrand::u128(..));
        let backend = match location {
            StoreLocation::Embedded => {
                Backend::Embedded(SqliteBackend::open(state_dir, &owner).await?)
            }
            StoreLocation::Redis(url) => Backend::Remote(RedisBackend::open(url, &owner).await?),
        };
        let shared = Arc::new(StoreState {
            owner,
            backend,
            seen: Mutex::default(),
            lost: AtomicBool::new(false),
            loss_detected: Notify::new(),
            epoch: AtomicU64::new(0),
            recovery: OnceLock::new(),
        });
        let on_loss = OnLoss::Fail;
        Ok(Self { shared, on_loss })
    }

    /// From here on this process no longer counts as running, and every call fails.
    pub async fn close(&self) {
        self.save_copy().await;
        if let Some(recovery) = self.shared.recovery.get() {
            recovery.close().await;
        }
        self.shared.backend.close().await;
    }

    /// Whether the store has come back empty or older, and no operator has accepted that.
    pub fn is_lost(&self) -> bool {
        self.shared.lost.load(Relaxed)
    }

    /// A handle that works during a loss of data. Use it only for changes that remove access.
    pub fn despite_loss(&self) -> Self {
        self.with(OnLoss::Proceed)
    }

    fn with(&self, on_loss: OnLoss) -> Self {
        let shared = self.shared.clone();
        Self { shared, on_loss }
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: &'static str,
        key: &str,
    ) -> Result<Option<StoreEntry<T>>, StoreError> {
        let entry = self.raw_get(kind, key).await?;
        entry.map(|entry| decode(kind, entry)).transpose()
    }

    /// Lists the records of a kind, sorted by key.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: &'static str,
    ) -> Result<Vec<StoreEntry<T>>, StoreError> {
        let mut entries = self.changes(kind, None).await?.put;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(entries)
    }

    pub async fn put<T: Serialize>(
        &self,
        kind: &'static str,
        key: &str,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<(), StoreError> {
        let write = StoreWrite::put(kind, key, Precondition::Anything, value, expires)?;
        self.write(write).await.map(drop)
    }

    /// Writes only if the record is at the `expected` revision, or absent for `None`.
    pub async fn swap<T: Serialize>(
        &self,
        kind: &'static str,
        key: &str,
        expected: Option<u64>,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<bool, StoreError> {
        let expect = expected.map_or(Precondition::Absent, Precondition::Revision);
        let write = StoreWrite::put(kind, key, expect, value, expires)?;
        Ok(self.write(write).await?.is_some())
    }

    /// Of several callers, exactly one learns that the record was there.
    pub async fn delete(&self, kind: &'static str, key: &str) -> Result<bool, StoreError> {
        let write = StoreWrite::delete(kind, key, Precondition::Present);
        Ok(self.write(write).await?.is_some())
    }

    /// Records a deletion even if the record is absent, so that no merge can restore it.
    pub async fn erase(&self, kind: &'static str, key: &str) -> Result<(), StoreError> {
        let write = StoreWrite::delete(kind, key, Precondition::Anything);
        self.write(write).await.map(drop)
    }

    /// Lists the writes and deletions after `since`. Expiries are not reported.
    pub async fn changes<T: DeserializeOwned>(
        &self,
        kind: &'static str,
        since: Option<ChangeCursor>,
    ) -> Result<StoreChanges<T>, StoreError> {
        let changes = self.raw_changes(kind, since).await?;
        let put = changes.put.into_iter().map(|entry| decode(kind, entry));
        Ok(StoreChanges {
            cursor: changes.cursor,
            complete: changes.complete,
            put: put.collect::<Result<_, _>>()?,
            deleted: changes.deleted,
        })
    }

    /// Whether other machines may use this store.
    pub fn is_shared(&self) -> bool {
        matches!(self.shared.backend, Backend::Remote(_))
    }

    /// This process's id, unique among all that have used the store.
    pub fn owner(&self) -> &str {
        &self.shared.owner
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, StoreError> {
        self.shared.backend.is_running(owner).await
    }

    /// How long `is_running` must stay false before an irreversible step. A file lock is certain,
    /// but a heartbeat also stops when a live process cannot reach the store.
    pub fn time_to_presume_dead(&self) -> Duration {
        match &self.shared.backend {
            Backend::Embedded(_) => Duration::ZERO,
            Backend::Remote(_) => Duration::from_secs(55),
        }
    }

    /// The new revision, if the precondition held.
    async fn write(&self, write: StoreWrite) -> Result<Option<u64>, StoreError> {
        let check = self.watermark_check()?;
        let recovery = (self.shared.recovery.get()).filter(|_| self.on_loss != OnLoss::Merge);
        let copied = recovery.and_then(|recovery| Some((recovery, recovery.row_of(&write)?)));
        let written = self.observe(&check, self.shared.backend.write(&check, write).await)?;
        if let Some(((recovery, (key, row)), revision)) = copied.zip(written) {
            recovery.record_write(key, row, revision);
        }
        Ok(written)
    }

    async fn raw_get(
        &self,
        kind: &'static str,
        key: &str,
    ) -> Result<Option<StoreEntry<String>>, StoreError> {
        let check = self.watermark_check()?;
        self.observe(&check, self.shared.backend.get(&check, kind, key).await)
    }

    async fn raw_changes(
        &self,
        kind: &'static str,
        since: Option<ChangeCursor>,
    ) -> Result<StoreChanges<String>, StoreError> {
        let check = self.watermark_check()?;
        let since = since.filter(|cursor| cursor.epoch == check.epoch);
        let changes = (self.shared.backend).changes(&check, kind, since.map(|c| c.revision));
        let mut changes = self.observe(&check, changes.await)?;
        changes.cursor.epoch = check.epoch;
        Ok(changes)
    }

    fn watermark_check(&self) -> Result<WatermarkCheck, StoreError> {
        match (self.is_lost(), self.on_loss) {
            (true, OnLoss::Fail) => Err(StoreError::Lost),
            (is_lost, _) => Ok(WatermarkCheck {
                is_strict: !is_lost,
                ..self.lenient_check()
            }),
        }
    }

    fn lenient_check(&self) -> WatermarkCheck {
        WatermarkCheck {
            seen: self.shared.seen.lock().clone(),
            is_strict: false,
            epoch: self.shared.epoch.load(Relaxed),
        }
    }

    fn observe<T>(
        &self,
        check: &WatermarkCheck,
        answer: BackendResult<T>,
    ) -> Result<T, StoreError> {
        // A call that began before the last merge reports a loss that is already handled.
        let is_current = check.epoch == self.shared.epoch.load(Relaxed);
        if matches!(answer, Err(StoreError::Lost))
            && is_current
            && !self.shared.lost.swap(true, Relaxed)
        {
            self.shared.loss_detected.notify_one();
        }
        let (value, latest) = answer?;
        let mut seen = self.shared.seen.lock();
        if check.is_strict && latest.revision > seen.revision {
            *seen = latest;
        }
        Ok(value)
    }
}
