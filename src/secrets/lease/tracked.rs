//! Tracks a fetched secret until it expires: keeps it masked and recorded, and revokes it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::fetched::{FetchedSecret, Validity, time_until};
use super::lineage::{DependentGuards, Lineage};
use super::manager::RefreshConfig;
use super::telemetry::{LeaseAction, LeaseSubject};

/// How long a value with no stated expiry stays masked after its last use.
const MASK_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const SANDBOX_MASK_RETENTION: Duration = Duration::from_secs(24 * 3600);
/// Allows for clock skew, and for sources that are slow to apply a revocation.
const MASK_AFTER_EXPIRY: Duration = Duration::from_secs(300);
/// How long requests that already carry a replaced value have to arrive.
const GRACE: Duration = Duration::from_secs(10);
const MAX_RETRY: Duration = Duration::from_secs(300);

pub struct TrackedLease {
    config: Arc<RefreshConfig>,
    subject: LeaseSubject,
    pub fetched: FetchedSecret,
    pub lineage: Lineage,
    parents: DependentGuards,
    /// The key of its record in the `LeaseStore`.
    key: String,
}

impl TrackedLease {
    pub async fn new(
        config: &Arc<RefreshConfig>,
        subject: LeaseSubject,
        fetched: FetchedSecret,
    ) -> Self {
        let validity = fetched.validity;
        let mut tracked = Self {
            config: config.clone(),
            subject,
            lineage: Lineage::new(fetched.revocation_handle.is_some()),
            parents: Vec::new(),
            fetched,
            key: format!("{:032x}", fastrand::u128(..)),
        };
        tracked.extend(validity).await;
        tracked
    }

    /// Names the values that this one is derived from.
    pub fn set_parents(&mut self, parents: &[Lineage]) {
        self.parents = self.lineage.set_parents(parents);
    }

    /// Lets its parents go idle too.
    pub fn release_parents(&mut self) {
        self.parents.clear();
    }

    pub async fn extend(&mut self, validity: Validity) {
        self.fetched.validity = validity;
        let RefreshConfig { masks, leases, .. } = &*self.config;
        let is_per_sandbox = self.subject.sandbox.is_some();
        let until = match validity.expires_at {
            Some(ends) => ends + MASK_AFTER_EXPIRY,
            None if is_per_sandbox => validity.usable_until + SANDBOX_MASK_RETENTION,
            None => validity.usable_until + MASK_RETENTION,
        };
        // `SuppliedValues` masks those, for as long as any sandbox has them.
        if !self.config.source.is_supplied() {
            for value in self.fetched.fields.values_to_mask() {
                masks.mask_until(&value, until);
                leases.masks.mask_until(&value, until);
            }
        }
        if let Some(lease_store) = leases.lease_store() {
            let source = &*self.config.source;
            let written = lease_store.write(&self.key, &self.subject, source, &self.fetched);
            if let Err(error) = written.await {
                let cause = leases.masked_error(&error);
                tracing::warn!("cannot record the lease of {}: {cause}", self.subject);
            }
        }
    }

    /// Schedules the end of a replaced value. Sessions opened with it may still be in use, so it is
    /// left to expire, unless it was `rejected`, or its slot or a parent ends first.
    pub fn retire(self, rejected: bool, slot_ended: CancellationToken) {
        self.lineage.mark_replaced();
        let is_revocable = self.fetched.revocation_handle.is_some();
        let wait = match (self.fetched.validity.expires_at, is_revocable) {
            (None, false) => return,
            // The value may never expire by itself.
            (None, true) => time_until(self.fetched.validity.usable_until) + GRACE,
            (Some(ends), true) if rejected => time_until(ends).min(GRACE),
            (Some(ends), _) => time_until(ends),
        };
        self.config.tasks.clone().spawn(async move {
            let due = timeout(wait, self.lineage.orphaned());
            slot_ended.run_until_cancelled(due).await;
            self.revoke().await;
        });
    }

    /// Tries once now. Retries continue in the background until the value expires.
    pub async fn revoke(mut self) {
        if self.fetched.revocation_handle.is_some() {
            self.lineage.end_dependents().await;
        }
        let Err(error) = self.try_revoke().await else {
            return;
        };
        self.release_parents();
        let leases = self.config.leases.clone();
        let cause = leases.masked_error(&error);
        tracing::warn!("cannot revoke {}: {cause}", self.subject);
        self.record_event(LeaseAction::RevokeFailed);
        let retries = async move {
            let mut backoff = Duration::from_secs(1);
            loop {
                sleep(backoff.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
                if self.try_revoke().await.is_ok() {
                    break;
                }
                backoff = MAX_RETRY.min(backoff * 2);
            }
        };
        // After a shutdown, lease recovery at the next start revokes it.
        tokio::spawn(leases.closing.clone().run_until_cancelled_owned(retries));
    }

    async fn try_revoke(&self) -> anyhow::Result<()> {
        let RefreshConfig { masks, leases, .. } = &*self.config;
        let (now, expires_at) = (SystemTime::now(), self.fetched.validity.expires_at);
        if expires_at.is_some_and(|ends| ends <= now) {
            self.record_event(LeaseAction::Expired);
        } else if let Some(handle) = &self.fetched.revocation_handle {
            self.config.source.revoke(handle).await?;
            for value in self.fetched.fields.values_to_mask() {
                masks.shorten(&value, now + MASK_AFTER_EXPIRY);
                leases.masks.shorten(&value, now + MASK_AFTER_EXPIRY);
            }
            if let Some(lease_store) = leases.lease_store() {
                lease_store.delete(&self.key).await;
            }
            self.record_event(LeaseAction::Revoked);
        }
        Ok(())
    }

    fn record_event(&self, action: LeaseAction) {
        let (leases, id) = (&self.config.leases, self.fetched.lease_id.as_deref());
        leases.record_event(action, &self.subject, id, None);
    }
}
