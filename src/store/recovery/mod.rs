//! Keeps the state folder's local copy up to date, and recovers a store that has lost data.
//!
//! Every call carries the latest write that was seen, and the backend flags a store that lacks it.
//! Calls then fail on every replica, each replica merges its copy, and an operator clears the flag.

mod local_copy;
mod merge;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub use merge::{MergeRule, MergeVersions};

use super::error::{StoreError, unavailable};
use super::record::{ChangeCursor, StoreChanges, StoreWrite, Watermark};
use super::{OnLoss, Store};
use crate::telemetry::audit;
use local_copy::{CopyRow, CopyRows, CopyUpdate, LocalCopy};

const ACCEPT_KIND: &str = "accept";
const SAVE_EVERY: Duration = Duration::from_secs(1);
const CHECK_WHILE_LOST: Duration = Duration::from_millis(200);

pub struct Recovery {
    merges: Vec<MergeRule>,
    audit: Option<audit::AuditLog>,
    copy: Arc<Mutex<LocalCopy>>,
    /// This process's writes since the last save. The store may lose them before they are listed.
    written: Mutex<CopyRows>,
    progress: tokio::sync::Mutex<CopyProgress>,
}

#[derive(Default)]
struct CopyProgress {
    saved: Option<Watermark>,
    /// The copy holds every change up to this revision. `None` asks for a full listing.
    listed: Option<u64>,
    /// The loss for which the copy has been merged.
    merged: Option<u64>,
    /// The copy says that a loss is outstanding.
    is_loss_saved: bool,
    cannot_save: bool,
}

impl Store {
    /// Enables loss detection against the local copy in `state_dir`. Call it before any other use.
    pub async fn enable_recovery(
        &self,
        state_dir: &Path,
        merges: Vec<MergeRule>,
        audit: Option<audit::AuditLog>,
    ) -> Result<(), StoreError> {
        let path = state_dir.join(format!("store-copy{}.db", self.shared.backend.suffix()));
        let mut recovery = Recovery {
            merges,
            audit,
            copy: Arc::new(Mutex::new(LocalCopy::new(path))),
            written: Mutex::default(),
            progress: tokio::sync::Mutex::default(),
        };
        if let Some((seen, listed)) = recovery.with_copy(LocalCopy::seen).await? {
            let progress = recovery.progress.get_mut();
            progress.listed = Some(listed);
            progress.saved = (listed == seen.revision).then(|| seen.clone());
            *self.shared.seen.lock() = seen;
        }
        // A store restored since then looks intact, but lacks the changes made during the loss.
        if recovery.with_copy(LocalCopy::has_outstanding_loss).await? {
            recovery.progress.get_mut().is_loss_saved = true;
            self.shared.lost.store(true, Relaxed);
        }
        self.shared.recovery.get_or_init(|| recovery);
        self.check_for_loss().await.map(drop)
    }

    /// Runs until it is dropped.
    pub async fn maintain_copy(self) {
        let audit = (self.shared.recovery.get()).and_then(|recovery| recovery.audit.as_ref());
        let mut recorded = None;
        loop {
            let epoch = Some(self.shared.epoch.load(Relaxed));
            if let Some(audit) = audit.filter(|_| recorded != epoch)
                && self.record_offline_accepts(audit).await.is_some()
            {
                recorded = epoch;
            }
            let pause = match self.is_lost() {
                true => CHECK_WHILE_LOST,
                false => SAVE_EVERY,
            };
            let _ = timeout(pause, self.shared.loss_detected.notified()).await;
            if self.is_lost()
                && let Err(error) = self.check_for_loss().await
            {
                tracing::warn!("cannot yet merge the state folder's copy into the store: {error}");
                tokio::time::sleep(SAVE_EVERY).await;
            }
            self.save_copy().await;
        }
    }

    /// Brings the local copy up to date now. A failure is logged, and retried later.
    pub async fn save_copy(&self) {
        let Some(recovery) = self.shared.recovery.get() else {
            return;
        };
        let mut progress = recovery.progress.lock().await;
        let saved = recovery.save(self, &mut progress).await;
        if let (false, Err(error)) = (progress.cannot_save, &saved) {
            tracing::warn!("{error}");
        }
        progress.cannot_save = saved.is_err();
    }

    /// The records of a kind as the state folder's copy has them, by key.
    pub async fn list_local_copy<T: DeserializeOwned>(
        &self,
        kind: &'static str,
    ) -> Result<Vec<(String, T)>, StoreError> {
        let Some(recovery) = self.shared.recovery.get() else {
            return Ok(Vec::new());
        };
        let rows = recovery.rows(kind).await?.into_iter();
        rows.filter_map(|(key, row)| Some((key, row.value?)))
            .map(|(key, value)| match serde_json::from_str(&value) {
                Ok(value) => Ok((key, value)),
                Err(_) => Err(StoreError::Record { kind, key }),
            })
            .collect()
    }

    /// Asks the store now whether it has a loss that has not been accepted.
    pub async fn check_for_loss(&self) -> Result<bool, StoreError> {
        if let Some(recovery) = self.shared.recovery.get() {
            recovery.check_for_loss(self).await?;
        }
        Ok(self.is_lost())
    }

    /// Accepts a loss of data, so that every replica resumes. False if there is no loss.
    pub async fn accept(&self) -> Result<bool, StoreError> {
        if !self.check_for_loss().await? {
            return Ok(false);
        }
        self.shared.backend.accept(&self.lenient_check()).await?;
        self.check_for_loss().await?;
        self.save_copy().await;
        Ok(true)
    }

    /// `store accept` without a running gateway. It has no audit log, so it leaves its audit record
    /// in the store for the next gateway to write.
    pub async fn accept_offline(&self) -> Result<bool, StoreError> {
        if !self.check_for_loss().await? {
            return Ok(false);
        }
        let record = json!({
            "action": "accept",
            "operator": null,
            "uid": rustix::process::geteuid().as_raw(),
            "accepted_at": audit::timestamp(SystemTime::now()),
        });
        // This lifts a restriction, so the record comes first.
        let store = self.despite_loss();
        store.put(ACCEPT_KIND, self.owner(), &record, None).await?;
        let accepted = self.accept().await;
        if accepted.is_err() && matches!(self.check_for_loss().await, Ok(true)) {
            let _ = store.delete(ACCEPT_KIND, self.owner()).await;
        }
        accepted
    }

    /// `None` if it must be tried again.
    async fn record_offline_accepts(&self, audit: &audit::AuditLog) -> Option<()> {
        for entry in self.list::<Value>(ACCEPT_KIND).await.ok()? {
            audit.commit("store", &entry.value).await.ok()?;
            self.delete(ACCEPT_KIND, &entry.key).await.ok()?;
        }
        Some(())
    }
}

impl Recovery {
    /// The key and row to pass to `record_write`, if the kind is copied.
    pub(super) fn row_of(&self, write: &StoreWrite) -> Option<((&'static str, String), CopyRow)> {
        let is_copied = |merge: &MergeRule| merge.kind == write.kind && merge.is_copied();
        self.merges.iter().any(is_copied).then(|| {
            let row = CopyRow {
                value: write.value.clone(),
                revision: 0,
                expires: write.expires,
            };
            ((write.kind, write.key.clone()), row)
        })
    }

    pub(super) fn record_write(&self, key: (&'static str, String), row: CopyRow, revision: u64) {
        let mut written = self.written.lock();
        if (written.get(&key)).is_none_or(|old| old.revision < revision) {
            written.insert(key, CopyRow { revision, ..row });
        }
    }

    pub(super) async fn close(&self) {
        let copy = self.copy.clone();
        let _ = spawn_blocking(move || copy.lock().close()).await;
    }

    async fn check_for_loss(&self, store: &Store) -> Result<(), StoreError> {
        let mut progress = self.progress.lock().await;
        let (shared, check) = (&store.shared, store.lenient_check());
        let status = shared.backend.check_for_loss(&check).await?;
        if status.loss.is_none() && status.is_intact && !store.is_lost() {
            return Ok(());
        }
        shared.lost.store(true, Relaxed);
        if status.loss.is_some() && status.loss == progress.merged {
            return Ok(());
        }
        self.merge(store, &progress).await?;
        shared.epoch.fetch_add(1, Relaxed);
        let was_flagged = std::mem::replace(&mut progress.merged, status.loss).is_some();
        if status.loss.is_some() {
            tracing::error!(
                "the store has lost data: it is empty, or older than it was. The revocations, \
                 blocks and counts that this state folder knows of are back in it. What needs the \
                 store is refused until its latest data is restored, or `keystile store accept`"
            );
        }
        if status.loss.is_some() || !was_flagged {
            self.record_event("lost");
        }
        if status.loss.is_none() {
            let latest = status.latest.revision;
            // At worst, the next start merges once more.
            if let Err(error) = self.with_copy(move |copy| copy.end_loss(latest)).await {
                tracing::warn!("{error}");
            }
            progress.is_loss_saved = false;
            (*shared.seen.lock(), progress.listed) = (status.latest, None);
            shared.lost.store(false, Relaxed);
            tracing::info!("the store is in use again, after its loss of data");
            self.record_event("resumed");
        }
        Ok(())
    }

    async fn merge(&self, store: &Store, progress: &CopyProgress) -> Result<(), StoreError> {
        let saved = self.with_copy(LocalCopy::seen).await?;
        let listed = saved.map(|(_, listed)| listed);
        let listed = listed.max(progress.listed).unwrap_or(0);
        let seen = store.shared.seen.lock().revision;
        for merge in &self.merges {
            let rows = self.rows(merge.kind).await?;
            (merge.apply(&store.with(OnLoss::Merge), &rows, listed, seen)).await?;
        }
        Ok(())
    }

    /// The local copy's rows, including this process's unsaved writes.
    async fn rows(&self, kind: &'static str) -> Result<HashMap<String, CopyRow>, StoreError> {
        let mut rows = self.with_copy(move |copy| copy.rows(kind)).await?;
        for ((_, key), row) in self.written.lock().iter().filter(|(key, _)| key.0 == kind) {
            if rows.get(key).is_none_or(|old| old.revision < row.revision) {
                rows.insert(key.clone(), row.clone());
            }
        }
        Ok(rows)
    }

    async fn save(&self, store: &Store, progress: &mut CopyProgress) -> Result<(), StoreError> {
        let seen = store.shared.seen.lock().clone();
        let written = self.written.lock().clone();
        let has_new_writes = !seen.is_blank() && progress.saved.as_ref() != Some(&seen);
        let is_lost = store.is_lost();
        let is_new_loss = is_lost && !progress.is_loss_saved;
        if !has_new_writes && !is_new_loss && written.is_empty() {
            return Ok(());
        }
        // Save the watermark and this process's writes even if the store cannot be read.
        let changes = self.list(store, progress.listed).await.ok();
        let is_listed = changes.is_some();
        let update = CopyUpdate {
            listed: if is_listed { seen.revision } else { 0 },
            changes: changes.unwrap_or_default(),
            seen,
            written,
            is_lost,
        };
        let update = self.with_copy(move |copy| copy.update(&update).map(|()| update));
        let update = update.await?;
        let is_saved = |key: &_, row: &CopyRow| {
            (update.written.get(key)).is_some_and(|saved| saved.revision == row.revision)
        };
        self.written.lock().retain(|key, row| !is_saved(key, row));
        progress.saved = Some(update.seen);
        progress.is_loss_saved |= is_lost;
        if is_listed {
            progress.listed = Some(update.listed);
        }
        Ok(())
    }

    async fn list(
        &self,
        store: &Store,
        since: Option<u64>,
    ) -> Result<Vec<(&'static str, StoreChanges<String>)>, StoreError> {
        let epoch = store.shared.epoch.load(Relaxed);
        let since = since.map(|revision| ChangeCursor { epoch, revision });
        let (store, mut all) = (store.with(OnLoss::Fail), Vec::new());
        for merge in self.merges.iter().filter(|merge| merge.is_copied()) {
            all.push((merge.kind, store.raw_changes(merge.kind, since).await?));
        }
        Ok(all)
    }

    async fn with_copy<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut LocalCopy) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let copy = self.copy.clone();
        let done = spawn_blocking(move || {
            let mut copy = copy.lock();
            job(&mut copy).map_err(|error| StoreError::Copy {
                path: copy.path.clone(),
                why: error.to_string(),
            })
        });
        done.await.map_err(unavailable)?
    }

    fn record_event(&self, action: &str) {
        if let Some(audit) = &self.audit {
            audit.record("store", &json!({ "action": action }));
        }
    }
}
