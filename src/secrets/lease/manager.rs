//! The state that all leases share for the life of the process: refresh tasks, telemetry and stored
//! records. It revokes all leases at shutdown, and those that a stopped process left.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::masks::Masks;
use super::slot::Cause;
use super::source::{ActiveSecrets, ActiveSecretsCell};
use super::store::{Ledger, Record};
use super::telemetry::{Action, Books, Subject};
use crate::common::runtime::tasks;
use crate::common::secret::Secret;
use crate::common::text::printable;
use crate::net::upstream::Dialer;
use crate::scan::mask::Masker;
use crate::store::{Entry, Store};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

/// How long a shutdown waits for the sources, and then again for Vault to revoke its token.
const FAREWELL: Duration = Duration::from_secs(5);
const SWEEP: Duration = Duration::from_secs(60);
const PARALLEL_RECOVERIES: usize = 8;

pub struct Leases {
    pub(in crate::secrets) dialer: Arc<Dialer>,
    /// Every value of every secret.
    pub(in crate::secrets) masks: Masks,
    /// Incremented when a value that all sandboxes share is replaced or goes idle.
    pub(in crate::secrets) changes: AtomicU64,
    /// Whether a missing secret will stay missing while a client retries, as under `run`.
    pub(in crate::secrets) missing_is_final: AtomicBool,
    pub(in crate::secrets) keepers: TaskTracker,
    pub(in crate::secrets) closing: CancellationToken,
    /// The Vault token is revoked last, since revoking Vault's leases needs it.
    pub(in crate::secrets) logins: TaskTracker,
    pub(in crate::secrets) logging_out: CancellationToken,
    /// Rotated refresh tokens that are not yet in the store: the old and the new, by store key.
    pub(in crate::secrets) unsaved: Mutex<HashMap<String, (Secret, Secret)>>,
    active: ActiveSecretsCell,
    reloaded: Notify,
    /// `None` for `check --live`, which records nothing.
    records: Option<(Books, Ledger)>,
}

impl Leases {
    pub fn start(
        dialer: Arc<Dialer>,
        store: Store,
        audit: audit::Log,
        metrics: &Metrics,
        state_dir: &Path,
    ) -> anyhow::Result<Arc<Self>> {
        let mut leases = Self::unrecorded(dialer);
        let books = Books::new(audit, metrics, leases.active.clone())?;
        leases.records = Some((books, Ledger::new(store, state_dir)));
        let leases = Arc::new(leases);
        let sweeps = leases.clone().sweep();
        let sweeps = tasks::supervised("lease recovery", sweeps);
        tokio::spawn(leases.closing.clone().run_until_cancelled_owned(sweeps));
        Ok(leases)
    }

    pub(in crate::secrets) fn unrecorded(dialer: Arc<Dialer>) -> Self {
        Self {
            dialer,
            missing_is_final: AtomicBool::new(false),
            masks: Masks::default(),
            changes: AtomicU64::new(0),
            keepers: TaskTracker::new(),
            closing: CancellationToken::new(),
            logins: TaskTracker::new(),
            logging_out: CancellationToken::new(),
            unsaved: Mutex::default(),
            active: Arc::default(),
            reloaded: Notify::new(),
            records: None,
        }
    }

    /// Revokes every lease. If a source does not answer, the lease's record stays in the store.
    pub async fn shutdown(&self) {
        for (end, tasks) in [
            (&self.closing, &self.keepers),
            (&self.logging_out, &self.logins),
        ] {
            end.cancel();
            tasks.close();
            if timeout(FAREWELL, tasks.wait()).await.is_err() {
                tracing::warn!("a source of secrets does not answer, so a lease may be left");
            }
        }
    }

    pub(in crate::secrets) fn activate(&self, secrets: Weak<dyn ActiveSecrets>) {
        *self.active.lock() = Some(secrets);
        self.reloaded.notify_one();
    }

    async fn sweep(self: Arc<Self>) {
        let mut pause = SWEEP;
        loop {
            let _ = timeout(pause, self.reloaded.notified()).await;
            pause = match self.recover_all().await {
                Ok(()) => SWEEP,
                // At startup, a source often comes up moments after the gateway.
                Err(error) if pause == SWEEP => {
                    let cause = self.cause(&error);
                    tracing::warn!("cannot revoke what a stopped gateway left: {cause}");
                    Duration::from_secs(1)
                }
                Err(_) => (pause * 2).min(SWEEP / 2),
            };
        }
    }

    async fn recover_all(&self) -> anyhow::Result<()> {
        let secrets = self.active.lock().as_ref().and_then(Weak::upgrade);
        let (Some(ledger), Some(secrets)) = (self.ledger(), secrets) else {
            return Ok(());
        };
        let orphans = stream::iter(ledger.orphans().await?);
        let outcomes = orphans.map(|orphan| self.recover(ledger, &*secrets, orphan));
        let outcomes: Vec<_> = outcomes
            .buffer_unordered(PARALLEL_RECOVERIES)
            .collect()
            .await;
        outcomes.into_iter().collect()
    }

    /// A lease is left alone if this policy lacks its secret, or takes it from another server.
    async fn recover(
        &self,
        ledger: &Ledger,
        secrets: &dyn ActiveSecrets,
        orphan: Entry<Record>,
    ) -> anyhow::Result<()> {
        let (subject, lease_id) = (&orphan.value.subject, &orphan.value.lease_id);
        if let Some(issuer) = secrets.source(&subject.secret) {
            let Some(handle) = ledger.handle(&orphan.value, issuer).await else {
                tracing::warn!(
                    "a stopped gateway left a lease of {subject} under another `lease-key` or server, so it is left to expire"
                );
                return Ok(());
            };
            let revoked = issuer.revoke(&handle).await;
            revoked.with_context(|| subject.to_string())?;
            if ledger.strike(&orphan.key).await {
                self.note(Action::Recovered, subject, lease_id.as_deref(), None);
            }
        }
        Ok(())
    }

    pub(in crate::secrets) fn ledger(&self) -> Option<&Ledger> {
        self.records.as_ref().map(|(_, ledger)| ledger)
    }

    pub(in crate::secrets) fn books(&self) -> Option<&Books> {
        self.records.as_ref().map(|(books, _)| books)
    }

    pub(in crate::secrets) fn masker(&self) -> Masker {
        [self.masks.live.clone()].into_iter().collect()
    }

    /// Masks an error for display. It can quote a server, and a server can echo a secret.
    pub(super) fn cause(&self, error: &anyhow::Error) -> Cause {
        printable(&self.masker().text(&format!("{error:#}"))).into()
    }

    pub(super) fn count_fetch(&self, name: &str, ok: bool) {
        if let Some(books) = self.books() {
            let result = if ok { "ok" } else { "error" };
            books.fetches.with_label_values(&[name, result]).inc();
        }
    }

    pub(super) fn note(
        &self,
        action: Action,
        subject: &Subject,
        lease_id: Option<&str>,
        ends: Option<SystemTime>,
    ) {
        if let Some(books) = self.books() {
            books.note(action, subject, lease_id, ends);
        }
    }
}
