//! Tracks a fetched secret until it expires: keeps it masked and recorded, and revokes it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::config::Job;
use super::fetched::{Grant, Term, left};
use super::telemetry::{Action, Subject};

/// How long a value with no stated expiry stays masked after its last use.
const MASKED: Duration = Duration::from_secs(7 * 24 * 3600);
const MASKED_PER_SANDBOX: Duration = Duration::from_secs(24 * 3600);
/// Allows for clock skew, and for sources that are slow to apply a revocation.
const MASKED_AFTER_END: Duration = Duration::from_secs(300);
/// How long requests that already carry a replaced value have to arrive.
const GRACE: Duration = Duration::from_secs(10);
const MAX_RETRY: Duration = Duration::from_secs(300);

pub struct Held {
    job: Arc<Job>,
    subject: Subject,
    pub grant: Grant,
    /// The key of its record in the `LeaseStore`.
    key: String,
}

impl Held {
    pub async fn new(job: &Arc<Job>, subject: Subject, grant: Grant) -> Self {
        let term = grant.term;
        let mut held = Self {
            job: job.clone(),
            subject,
            grant,
            key: format!("{:032x}", fastrand::u128(..)),
        };
        held.extend(term).await;
        held
    }

    pub async fn extend(&mut self, term: Term) {
        self.grant.term = term;
        let Job { masks, leases, .. } = &*self.job;
        let until = match term.ends {
            Some(ends) => ends + MASKED_AFTER_END,
            None if self.subject.sandbox.is_some() => term.usable + MASKED_PER_SANDBOX,
            None => term.usable + MASKED,
        };
        for value in self.grant.fields.values_to_mask() {
            masks.keep(&value, until);
            leases.masks.keep(&value, until);
        }
        if let Some(ledger) = leases.ledger() {
            let written = ledger.write(&self.key, &self.subject, &*self.job.issuer, &self.grant);
            if let Err(error) = written.await {
                let cause = leases.cause(&error);
                tracing::warn!("cannot record the lease of {}: {cause}", self.subject);
            }
        }
    }

    /// Schedules the end of a replaced value. Sessions opened with it may still be in use, so it is
    /// left to expire, unless it was `rejected` or its slot ends first.
    pub fn retire(self, rejected: bool, slot_ended: CancellationToken) {
        let wait = match (self.grant.term.ends, self.grant.handle.is_some()) {
            (None, false) => return,
            // The value may never expire by itself.
            (None, true) => left(self.grant.term.usable) + GRACE,
            (Some(ends), true) if rejected => left(ends).min(GRACE),
            (Some(ends), _) => left(ends),
        };
        self.job.tasks.clone().spawn(async move {
            slot_ended.run_until_cancelled(sleep(wait)).await;
            self.revoke().await;
        });
    }

    /// Tries once now. Retries continue in the background until the value expires.
    pub async fn revoke(self) {
        let Err(error) = self.try_revoke().await else {
            return;
        };
        let leases = self.job.leases.clone();
        tracing::warn!("cannot revoke {}: {}", self.subject, leases.cause(&error));
        self.note(Action::RevokeFailed);
        let retries = async move {
            let mut pause = Duration::from_secs(1);
            loop {
                sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
                if self.try_revoke().await.is_ok() {
                    break;
                }
                pause = MAX_RETRY.min(pause * 2);
            }
        };
        // After a shutdown, lease recovery at the next start revokes it.
        tokio::spawn(leases.closing.clone().run_until_cancelled_owned(retries));
    }

    async fn try_revoke(&self) -> anyhow::Result<()> {
        let Job { masks, leases, .. } = &*self.job;
        let now = SystemTime::now();
        if self.grant.term.ends.is_some_and(|ends| ends <= now) {
            self.note(Action::Expired);
        } else if let Some(handle) = &self.grant.handle {
            self.job.issuer.revoke(handle).await?;
            for value in self.grant.fields.values_to_mask() {
                masks.shorten(&value, now + MASKED_AFTER_END);
                leases.masks.shorten(&value, now + MASKED_AFTER_END);
            }
            if let Some(ledger) = leases.ledger() {
                ledger.strike(&self.key).await;
            }
            self.note(Action::Revoked);
        }
        Ok(())
    }

    fn note(&self, action: Action) {
        (self.job.leases).note(action, &self.subject, self.grant.id.as_deref(), None);
    }
}
