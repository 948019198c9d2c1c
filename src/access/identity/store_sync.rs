//! Keeps the in-memory sandboxes and blocks in step with the store.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::record::{self, SandboxRecord};
use super::{Identities, blocklist, unsaved};
use crate::common::{Refusal, Sandbox, runtime};
use crate::store::{self, ChangeCursor};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long the store may fail to answer before sandboxes are refused.
const STALE_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct SyncPosition {
    sandboxes: Option<ChangeCursor>,
    blocks: Option<ChangeCursor>,
    blocks_while_lost: Option<ChangeCursor>,
    /// The tables hold every change made before this time.
    read: Option<Instant>,
}

impl Identities {
    /// The initial load. It goes on after a loss of data, so that an operator can revoke and block.
    pub(super) async fn load(&self) -> Result<(), store::StoreError> {
        if self.store.is_lost() {
            let sandboxes = self.store.despite_loss();
            let sandboxes = sandboxes.changes(record::KIND, None).await?;
            self.table.write().apply(sandboxes, &self.audit);
            self.stale.store(true, Relaxed);
        }
        self.catch_up_despite_loss().await
    }

    /// Catches up with the store, giving up after a short timeout.
    pub async fn refresh(&self) {
        if let Ok(Ok(())) = timeout(unsaved::STORE_TIMEOUT, self.catch_up()).await {
            self.set_stale(None);
        }
    }

    /// Sandboxes that were removed at least `age` ago. Each is returned once.
    pub fn take_removed_older_than(&self, age: Duration) -> Vec<Arc<Sandbox>> {
        self.table.write().take_removed_older_than(age)
    }

    /// Those of `ids` that no live sandbox has, after catching up with the store.
    pub async fn ended_among(
        &self,
        mut ids: Vec<Arc<str>>,
    ) -> Result<Vec<Arc<str>>, store::StoreError> {
        self.catch_up().await?;
        let table = self.table.read();
        ids.retain(|id| table.get_by_id(id).is_none_or(|it| !it.sandbox.is_live()));
        Ok(ids)
    }

    pub(super) async fn poll_store(&self) {
        let mut answered = Instant::now();
        loop {
            sleep(POLL_INTERVAL).await;
            let mut reading = pin!(self.catch_up());
            let read = match runtime::timeout::timeout(STALE_AFTER, &mut reading).await {
                Ok(read) => read,
                Err(_) => {
                    self.set_stale(Some(&"it does not answer"));
                    reading.await
                }
            };
            match read {
                Ok(()) => {
                    answered = Instant::now();
                    self.set_stale(None);
                }
                Err(error @ store::StoreError::Lost) => self.set_stale(Some(&error)),
                Err(error) if answered.elapsed() > STALE_AFTER => self.set_stale(Some(&error)),
                Err(_) => {}
            }
        }
    }

    fn set_stale(&self, cause: Option<&dyn std::fmt::Display>) {
        self.gauges.stale.set(cause.is_some().into());
        match (self.stale.swap(cause.is_some(), Relaxed), cause) {
            (false, Some(cause)) => {
                tracing::error!("sandboxes are refused until the store can be read: {cause}");
            }
            (true, None) => tracing::info!("the store can be read again"),
            _ => {}
        }
    }

    /// Whether identified sandboxes can be served.
    pub fn check_fresh(&self) -> Result<(), Refusal> {
        if self.store.is_lost() {
            return Err(Refusal::StoreLost);
        }
        match self.stale.load(Relaxed) {
            true => Err(Refusal::StoreUnavailable),
            false => Ok(()),
        }
    }

    /// Applies every change made before this call. Concurrent callers share one read.
    pub(super) async fn catch_up(&self) -> Result<(), store::StoreError> {
        let asked = Instant::now();
        let mut position = self.position.lock().await;
        if position.read > Some(asked) {
            return Ok(());
        }
        let started = Instant::now();
        let read = self.read(&mut position).await;
        if let Err(store::StoreError::Lost) = read {
            // A policy without roles still serves, so keep reading blocks. Never remove one: it may
            // only have been lost.
            let store = self.store.despite_loss();
            let changes = store
                .changes(blocklist::KIND, position.blocks_while_lost)
                .await?;
            position.blocks_while_lost = Some(changes.cursor);
            let mut blocks = self.blocks.write();
            (changes.put.into_iter()).for_each(|entry| blocks.insert(entry.value));
        }
        read?;
        position.read = Some(started);
        Ok(())
    }

    /// Ignores a loss of data, so that the operator can still see what this process knows.
    pub(super) async fn catch_up_despite_loss(&self) -> Result<(), store::StoreError> {
        match self.catch_up().await {
            Err(store::StoreError::Lost) => Ok(()),
            other => other,
        }
    }

    async fn read(&self, position: &mut SyncPosition) -> Result<(), store::StoreError> {
        let mut changes = self.store.changes(record::KIND, position.sandboxes).await?;
        position.sandboxes = Some(changes.cursor);
        {
            let revoked = self.unsaved.revoked.lock();
            for entry in &mut changes.put {
                let record: &mut SandboxRecord = &mut entry.value;
                record.revoked |= revoked.get(&*entry.key).is_some_and(|r| r.id == record.id);
            }
            self.table.write().apply(changes, &self.audit);
        }
        let changes = self.store.changes(blocklist::KIND, position.blocks).await?;
        position.blocks = Some(changes.cursor);
        let unsaved = self.unsaved.blocks.lock();
        let mut blocks = self.blocks.write();
        blocks.apply(changes);
        (unsaved.values()).for_each(|block| blocks.insert(block.clone()));
        Ok(())
    }

    /// Applies `change` to the record under `name` by compare-and-swap, and returns the new record,
    /// if any. The tables are up to date afterwards.
    pub(super) async fn update_record<E: From<Refusal>>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<SandboxRecord>) -> Result<Option<SandboxRecord>, E>,
    ) -> Result<Option<SandboxRecord>, E> {
        const ATTEMPTS: usize = 32;
        let store = &self.store;
        for _ in 0..ATTEMPTS {
            let found = store.get(record::KIND, name).await.map_err(Refusal::from)?;
            let (revision, found) = found.map(|entry| (entry.revision, entry.value)).unzip();
            let changed = change(found)?;
            if let Some(record) = &changed {
                let swap = store.swap(record::KIND, name, revision, record, record.forget);
                if !swap.await.map_err(Refusal::from)? {
                    continue;
                }
            }
            self.catch_up().await.map_err(Refusal::from)?;
            return Ok(changed);
        }
        Err(Refusal::Overloaded("too many are changing this sandbox at once".into()).into())
    }
}
