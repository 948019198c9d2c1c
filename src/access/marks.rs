//! The services that a sandbox has read from, for rules with `after`. Marks are kept in the store
//! by family id, so they survive a restart and are shared between replicas.

use std::sync::Arc;
use std::time::Duration;

use crate::common::Sandbox;
use crate::store::{MergeRule, Store, StoreError};

pub const KIND: &str = "marks";
/// How long marks outlive their sandbox's expiry, since a JWT's sandbox can be extended.
const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// Names of services.
pub type Marks = Vec<Arc<str>>;

pub async fn load(store: &Store, sandbox_id: &str) -> Result<Marks, StoreError> {
    let entry = store.get(KIND, sandbox_id).await?;
    Ok(entry.map(|entry| entry.value).unwrap_or_default())
}

/// Returns all of the sandbox's marks, and whether this one is new.
pub async fn set(
    store: &Store,
    sandbox: &Sandbox,
    service: &Arc<str>,
) -> Result<(Marks, bool), StoreError> {
    let sandbox = sandbox.root();
    loop {
        let entry = store.get::<Marks>(KIND, &sandbox.id).await?;
        let revision = entry.as_ref().map(|entry| entry.revision);
        let mut marks = entry.map(|entry| entry.value).unwrap_or_default();
        if marks.contains(service) {
            return Ok((marks, false));
        }
        marks.push(service.clone());
        let expires = sandbox.expires.map(|expires| expires + RETENTION);
        let write = store.swap(KIND, &sandbox.id, revision, &marks, expires);
        if write.await? {
            return Ok((marks, true));
        }
    }
}

pub async fn forget(store: &Store, sandbox_id: &str) -> Result<(), StoreError> {
    store.delete(KIND, sandbox_id).await.map(drop)
}

/// After a loss of data, a sandbox has every mark that either version has.
pub fn merge() -> MergeRule {
    MergeRule::with::<Marks>(KIND, |versions| {
        let mut marks = versions.stored.unwrap_or_default();
        for mark in versions.copy.unwrap_or_default() {
            if !marks.contains(&mark) {
                marks.push(mark);
            }
        }
        Some(marks)
    })
}
