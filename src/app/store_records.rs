//! Clean-up and merge rules for the store's records, across the modules that own them.

use std::sync::Arc;
use std::time::Duration;

use crate::access::{approval, identity, limits, marks};
use crate::common::Sandbox;
use crate::proxy::Gateway;
use crate::secrets;
use crate::store::MergeRule;

/// After this long, a removed sandbox's streams have been aborted and accounted on every replica.
const CLEANUP_DELAY: Duration = Duration::from_secs(2);

/// How each kind of record is merged back if the store loses data.
pub fn merge_rules() -> Vec<MergeRule> {
    let each = [
        identity::merge_rules(),
        limits::merge_rules(),
        approval::merge_rules(),
        vec![
            marks::merge(),
            super::reload::owners::merge_rule(),
            secrets::merge_stored_secrets(),
            secrets::merge_refresh_tokens(),
            secrets::merge_access_tokens(),
        ],
    ];
    each.into_iter().flatten().collect()
}

/// Deletes the counts and marks of sandboxes whose ids will never be used again.
pub async fn clean_up(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(CLEANUP_DELAY / 2).await;
        for sandbox in gateway.identities.take_removed_older_than(CLEANUP_DELAY) {
            forget(&gateway, &sandbox).await;
        }
    }
}

/// Erases the supplied values of ended sandboxes, whichever process created them.
pub async fn erase_supplied(gateway: Arc<Gateway>) {
    let mut ended = Vec::<Arc<str>>::new();
    loop {
        tokio::time::sleep(CLEANUP_DELAY / 2).await;
        let snapshot = gateway.snapshot.load_full();
        // They are erased one round after they are found, when their streams have been aborted.
        for id in std::mem::take(&mut ended) {
            if let Err(error) = snapshot.keyring.erase_supplied(&id).await {
                tracing::debug!("an ended sandbox's values stay in the store for now: {error}");
            }
        }
        let ids = snapshot.keyring.sandboxes_with_supplied().await;
        if let Some(ids) = ids.ok().filter(|ids| !ids.is_empty()) {
            ended = (gateway.identities.ended_among(ids).await).unwrap_or_default();
        }
    }
}

/// Call it after the last exchange has ended.
pub async fn close(gateway: &Gateway) {
    gateway.identities.close().await;
    gateway.limits.close().await;
    let removed = gateway.identities.take_removed_older_than(Duration::ZERO);
    // The sandbox of a `run` ends with its gateway.
    for sandbox in removed.iter().chain(&gateway.settings.sandbox) {
        forget(gateway, sandbox).await;
    }
    gateway.store.close().await;
}

async fn forget(gateway: &Gateway, sandbox: &Sandbox) {
    // A child's counts and marks are its family's.
    if sandbox.parent().is_some() {
        return;
    }
    let snapshot = gateway.snapshot.load_full();
    let mut forgotten = gateway.limits.forget(sandbox, &snapshot.policy).await;
    if snapshot.policy.uses_marks() {
        forgotten = forgotten.and(marks::forget(&gateway.store, &sandbox.id).await);
    }
    if let Err(error) = forgotten {
        tracing::debug!("an ended sandbox's counts stay in the store: {error}");
    }
}
