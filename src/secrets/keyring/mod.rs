//! The secrets of one policy: their current values, maskers and status.

mod entry;
mod invalidate;
mod supplied;
mod table;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures_util::future::{join_all, try_join_all};
use serde::Serialize;

use super::lease::{FOREVER, FetchFailure, Lease, LeaseManager};
use super::{SecretName, SecretSpecs, SecretUnset, SourceSpec};
use crate::common::{Refusal, Sandbox, Secret, boxed_cold};
use crate::policy::{Policy, Role};
use crate::scan::mask::{LivePatterns, Masker};
use entry::SecretEntry;
pub use supplied::SupplyError;
use table::SecretTable;
use tokens::StaticTokens;

pub struct SecretKeyring {
    table: Arc<SecretTable>,
    /// One for each of the policy's sets of secrets.
    masks: Vec<Option<LivePatterns>>,
    tokens: StaticTokens,
}

/// A secret as one sandbox gets it.
pub struct LeasedSecret<'a> {
    pub(super) lease: Arc<Lease>,
    entry: &'a SecretEntry,
    field: Option<&'a str>,
}

impl LeasedSecret<'_> {
    /// The field that was named, or else the only value.
    pub fn value(&self) -> Option<&Secret> {
        self.lease.fields.select(self.field)
    }

    /// Another field of the same lease.
    pub fn field(&self, name: &str) -> Option<&Secret> {
        self.lease.fields.get(name)
    }

    pub fn count_use(&self) {
        self.entry.uses.iter().for_each(|uses| uses.inc());
    }
}

/// A secret that waiting will not bring: its variable, its file or the store has no usable value.
#[derive(Clone)]
pub struct MissingSecret {
    /// The secret whose variable or file is at fault: the requested one, or one that it needs.
    pub name: SecretName,
    pub cause: FetchFailure,
    /// Present if a command can put the value in the store.
    pub unset: Option<Box<SecretUnset>>,
}

pub type MissingSecrets = BTreeMap<SecretName, MissingSecret>;

/// The status of a secret for the admin API. It never holds the value.
#[derive(Serialize)]
pub struct SecretStatus {
    pub name: String,
    /// How many values are ready to be sent.
    leases: usize,
    /// How many values failed their last fetch.
    failing: usize,
    /// The failure that has lasted longest, with secrets masked.
    pub error: Option<Arc<str>>,
    failing_since: Option<String>,
    /// When the earliest value stops being sent, unless it is renewed or read again. Null if never.
    usable_until: Option<String>,
    /// Null if no service sends it.
    uses: Option<u64>,
}

impl SecretKeyring {
    /// Starts reading the stored secrets; the others are minted when first needed. Secrets that are
    /// unchanged since `old` carry over, and the rest are revoked when `old` is dropped.
    pub fn new(
        leases: &Arc<LeaseManager>,
        specs: &SecretSpecs,
        policy: &Policy,
        old: Option<&Self>,
    ) -> Self {
        let old = old.map(|old| &*old.table);
        let table = Arc::new(SecretTable::new(leases, specs, policy, old));
        leases.activate(Arc::<SecretTable>::downgrade(&table));
        let sets = policy.secret_sets().iter();
        Self {
            masks: sets.map(|set| table.masks(set.iter())).collect(),
            tokens: StaticTokens::new(policy.roles()),
            table,
        }
    }

    /// The secret `NAME` or `NAME.FIELD` for this sandbox. It waits for a fetch that is under way.
    pub async fn lease_for<'a>(
        &'a self,
        reference: &'a SecretName,
        sandbox: &Arc<Sandbox>,
    ) -> Result<LeasedSecret<'a>, Refusal> {
        let refusal = || self.refusal(reference);
        let (entry, field) = self.table.find(reference).ok_or_else(refusal)?;
        if !entry.supplied.is_empty() {
            boxed_cold(self.require_supplied(entry, sandbox)).await?;
        }
        let lease = entry.lease(sandbox).await.map_err(|_| refusal())?;
        Ok(LeasedSecret {
            lease,
            entry,
            field,
        })
    }

    /// Like `lease_for`, for several secrets. The fields of one entry come from one lease.
    pub async fn lease_all<'a>(
        &'a self,
        references: &[&'a SecretName],
        sandbox: &Arc<Sandbox>,
    ) -> Result<Vec<LeasedSecret<'a>>, Refusal> {
        let leases = references.iter().map(|it| self.lease_for(it, sandbox));
        let mut secrets = Vec::<LeasedSecret>::new();
        for mut secret in try_join_all(leases).await? {
            if let Some(first) = (secrets.iter()).find(|it| std::ptr::eq(it.entry, secret.entry)) {
                secret.lease = first.lease.clone();
            }
            secrets.push(secret);
        }
        Ok(secrets)
    }

    /// A secret's value, for the gateway's own use. It waits for a fetch that is under way.
    pub async fn value(&self, name: &str) -> Result<Secret, Refusal> {
        let unavailable = || Refusal::SecretUnavailable(name.into());
        let (entry, field) = self.table.find(name).ok_or_else(unavailable)?;
        let lease = entry.shared().ok_or_else(unavailable)?.lease().await;
        let value = lease.ok().and_then(|it| it.fields.select(field).cloned());
        value.ok_or_else(unavailable)
    }

    /// Like `value`, but without waiting.
    pub fn current(&self, name: &str) -> Option<Secret> {
        Some(self.current_until(name)?.0)
    }

    fn current_until(&self, name: &str) -> Option<(Secret, SystemTime)> {
        let (entry, field) = self.table.find(name)?;
        let lease = entry.shared()?.current()?;
        Some((lease.fields.select(field)?.clone(), lease.usable_until))
    }

    /// The roles' static tokens that may equal `password`, in the policy's order.
    pub fn token_candidates(&self, password: &str) -> Vec<(&Role, &SecretName)> {
        let changes = self.table.leases.changes.load(Ordering::SeqCst);
        let current = |name: &str| self.current_until(name);
        self.tokens
            .candidates(&Secret::new(password), changes, current)
    }

    /// A masker for the `sets` that `Policy::secrets_for` returns.
    pub fn masker_for(&self, sets: impl Iterator<Item = usize>) -> Masker {
        sets.filter_map(|set| self.masks.get(set)?.clone())
            .collect()
    }

    /// A masker for these secrets' values in all sandboxes. It is costly to build, so cache it.
    pub fn masker<'a>(&self, names: impl Iterator<Item = &'a SecretName>) -> Masker {
        self.table.masks(names).into_iter().collect()
    }

    pub fn masker_for_all(&self) -> Masker {
        self.table.leases.masker()
    }

    /// Waits until the first fetch of each stored secret has succeeded or failed.
    pub async fn wait_until_ready(&self) {
        for slot in self.table.entries.values().filter_map(|it| it.shared()) {
            slot.wait_until_ready().await;
        }
        // Other processes' tokens are masked before the first response.
        let shared = self.table.leases.shared_tokens();
        if let Some(shared) = shared.filter(|shared| shared.is_polling()) {
            let _ = shared.catch_up().await;
        }
    }

    /// Returns the missing secrets. From now on, a request that needs one is told not to retry.
    pub async fn finalize_missing(&self) -> MissingSecrets {
        (self.table.leases.missing_is_final).store(true, Ordering::Relaxed);
        let is_stored = |entry: &SecretEntry| entry.spec.source == SourceSpec::Stored;
        let local = (self.table.entries.values()).filter(|it| it.is_local() || is_stored(it));
        let slots = local.filter_map(|entry| entry.shared());
        join_all(slots.map(|slot| slot.wait_until_ready())).await;
        let names = self.table.entries.keys();
        (names.filter_map(|name| Some((name.clone(), self.missing(name)?)))).collect()
    }

    /// The refusal for a request that needs this secret while it has no value.
    fn refusal(&self, name: &SecretName) -> Refusal {
        let is_final = self.table.leases.missing_is_final.load(Ordering::Relaxed);
        match self.missing(name).map(|missing| missing.unset) {
            Some(Some(unset)) => Refusal::SecretUnset(unset.to_string().into()),
            Some(None) if is_final => Refusal::SecretMissing(name.clone()),
            _ => Refusal::SecretUnavailable(name.clone()),
        }
    }

    fn missing(&self, name: &SecretName) -> Option<MissingSecret> {
        let entry = self.entry(name)?;
        let unset = (entry.shared()).and_then(|slot| slot.signals.state.borrow().unset.clone());
        if !entry.is_local() && unset.is_none() {
            return entry.spec.needs.iter().find_map(|need| self.missing(need));
        }
        let state = entry.shared()?.signals.state.borrow();
        let cause = state.failure.clone().filter(|_| state.live().is_none())?;
        let name = name.clone();
        Some(MissingSecret { name, cause, unset })
    }

    /// Fetches each secret that this sandbox could use, and waits for each to succeed or fail.
    pub async fn fetch_all(&self, sandbox: &Arc<Sandbox>) {
        let slots = (self.fetchable(sandbox)).map(|(_, entry)| entry.slot(sandbox));
        join_all(slots.map(async |slot| slot.fetch_once().await)).await;
    }

    /// The secrets that this sandbox could use but that have no value yet, and so are not masked.
    pub fn unfetched(&self, sandbox: &Sandbox) -> Vec<SecretName> {
        let empty = (self.fetchable(sandbox)).filter(|(_, entry)| !entry.has_lease(sandbox));
        let mut names: Vec<_> = empty.map(|(name, _)| name.clone()).collect();
        names.sort();
        names
    }

    fn fetchable(
        &self,
        sandbox: &Sandbox,
    ) -> impl Iterator<Item = (&SecretName, &Arc<SecretEntry>)> {
        self.table.entries.iter().filter(|(name, entry)| {
            let mut params = entry.spec.params.iter();
            params.all(|param| sandbox.params.contains_key(param))
                && self.missing(name).is_none()
                && self.first_unsupplied(entry, sandbox).is_none()
        })
    }

    pub fn status(&self) -> Vec<SecretStatus> {
        let format = |time| humantime::format_rfc3339_seconds(time).to_string();
        let status = |(name, entry): (&SecretName, &Arc<SecretEntry>)| {
            let summary = entry.summary();
            SecretStatus {
                name: name.to_string(),
                leases: summary.live,
                failing: summary.failing,
                failing_since: summary
                    .oldest_failure
                    .as_ref()
                    .map(|(since, _)| format(*since)),
                error: summary.oldest_failure.map(|(_, cause)| cause),
                usable_until: summary
                    .usable_until
                    .filter(|end| *end < SystemTime::now() + FOREVER / 2)
                    .map(format),
                uses: entry.uses.as_ref().map(|uses| uses.get()),
            }
        };
        self.table.entries.iter().map(status).collect()
    }

    pub(super) fn entry(&self, name: &str) -> Option<&SecretEntry> {
        Some(self.table.find(name)?.0)
    }
}
