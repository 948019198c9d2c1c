//! The state that all leases share for the life of the process: refresh tasks, telemetry and stored
//! records. It revokes all leases at shutdown, and those that a stopped process left.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::dependencies::SourceDependencies;
use super::fields::FieldUse;
use super::masks::MaskSet;
use super::shared::{GrantUser, SharedTokens};
use super::slot::FetchFailure;
use super::source::{ActiveSecrets, ActiveSecretsCell, SecretSource, SourceKind};
use super::store::{LeaseRecord, LeaseStore};
use super::telemetry::{LeaseAction, LeaseSubject, LeaseTelemetry};
use crate::common::Secret;
use crate::common::runtime::tasks;
use crate::common::text::printable;
use crate::net::upstream::Dialer;
use crate::scan::mask::Masker;
use crate::store::{Store, StoreEntry};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

/// How long a shutdown waits for the sources, and then again for Vault to revoke its token.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const RECOVERY_INTERVAL: Duration = Duration::from_secs(60);
const PARALLEL_RECOVERIES: usize = 8;

pub struct LeaseManager {
    pub(in crate::secrets) dialer: Arc<Dialer>,
    /// Every value of every secret.
    pub(in crate::secrets) masks: Arc<MaskSet>,
    /// Incremented when a value that all sandboxes share is replaced or goes idle.
    pub(in crate::secrets) changes: AtomicU64,
    /// Whether a missing secret will stay missing while a client retries, as under `run`.
    pub(in crate::secrets) missing_is_final: AtomicBool,
    pub(in crate::secrets) refresh_tasks: TaskTracker,
    pub(in crate::secrets) closing: CancellationToken,
    /// The Vault token is revoked last, since revoking Vault's leases needs it.
    pub(in crate::secrets) vault_token_tasks: TaskTracker,
    pub(in crate::secrets) vault_closing: CancellationToken,
    /// Rotated refresh tokens that are not yet in the store: the old and the new, by store key.
    pub(in crate::secrets) unsaved_refresh_tokens: Mutex<HashMap<String, (Secret, Secret)>>,
    shared_tokens: Option<Arc<SharedTokens>>,
    active: ActiveSecretsCell,
    reloaded: Notify,
    /// `None` for `check --live`, which records nothing.
    telemetry: Option<LeaseTelemetry>,
    lease_store: Option<Arc<LeaseStore>>,
}

/// The settings that all refresh tasks of one secret share.
pub struct RefreshConfig {
    pub name: Arc<str>,
    pub source: Box<dyn SecretSource>,
    /// The secrets that the source reads, and that its values follow.
    pub needs: SourceDependencies,
    pub field_use: FieldUse,
    pub ttl: Option<Duration>,
    /// Whether a service sends this secret to origins.
    pub is_injected: bool,
    /// Whether a role uses this secret as its login token, so that a change must be seen soon.
    pub is_login_token: bool,
    pub masks: Arc<MaskSet>,
    pub leases: Arc<LeaseManager>,
    /// A shutdown waits for these tasks.
    pub tasks: TaskTracker,
}

impl RefreshConfig {
    pub async fn kind(&self) -> SourceKind {
        match self.source.kind().await {
            // Reading it at startup would mint what it is made from.
            SourceKind::Local if self.needs.any_minted().await => SourceKind::Minted,
            kind => kind,
        }
    }
}

impl GrantUser for RefreshConfig {
    fn seed_of<'a>(&'a self, grant_id: &'a str) -> BoxFuture<'a, Option<Secret>> {
        self.source.seed_of(grant_id)
    }

    fn mask_sets(&self) -> [&MaskSet; 2] {
        [&self.masks, &self.leases.masks]
    }
}

impl LeaseManager {
    pub fn start(
        dialer: Arc<Dialer>,
        store: Store,
        audit: audit::AuditLog,
        metrics: &Metrics,
        state_dir: &Path,
    ) -> anyhow::Result<Arc<Self>> {
        let lease_store = Arc::new(LeaseStore::new(store, state_dir));
        let mut leases = Self::without_telemetry(dialer, Some(lease_store));
        let telemetry = LeaseTelemetry::new(audit, metrics, leases.active.clone())?;
        leases.telemetry = Some(telemetry);
        let leases = Arc::new(leases);
        let sweeps = leases.clone().run_recovery();
        let sweeps = tasks::supervised("lease recovery", sweeps);
        tokio::spawn(leases.closing.clone().run_until_cancelled_owned(sweeps));
        Ok(leases)
    }

    pub(in crate::secrets) fn without_telemetry(
        dialer: Arc<Dialer>,
        lease_store: Option<Arc<LeaseStore>>,
    ) -> Self {
        let masks = Arc::default();
        Self {
            dialer,
            missing_is_final: AtomicBool::new(false),

            changes: AtomicU64::new(0),
            refresh_tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            vault_token_tasks: TaskTracker::new(),
            vault_closing: CancellationToken::new(),
            unsaved_refresh_tokens: Mutex::default(),
            shared_tokens: (lease_store.as_ref()).map(|it| SharedTokens::new(it, &masks)),
            masks,
            active: Arc::default(),
            reloaded: Notify::new(),
            telemetry: None,
            lease_store,
        }
    }

    /// Revokes every lease. If a source does not answer, the lease's record stays in the store.
    pub async fn shutdown(&self) {
        for (end, tasks) in [
            (&self.closing, &self.refresh_tasks),
            (&self.vault_closing, &self.vault_token_tasks),
        ] {
            end.cancel();
            tasks.close();
            if timeout(SHUTDOWN_TIMEOUT, tasks.wait()).await.is_err() {
                tracing::warn!("a source of secrets does not answer, so a lease may be left");
            }
        }
    }

    pub(in crate::secrets) fn activate(&self, secrets: Weak<dyn ActiveSecrets>) {
        *self.active.lock() = Some(secrets);
        self.reloaded.notify_one();
    }

    async fn run_recovery(self: Arc<Self>) {
        let mut pause = RECOVERY_INTERVAL;
        loop {
            let _ = timeout(pause, self.reloaded.notified()).await;
            pause = match self.recover_all().await {
                Ok(()) => RECOVERY_INTERVAL,
                // At startup, a source often comes up moments after the gateway.
                Err(error) if pause == RECOVERY_INTERVAL => {
                    let cause = self.masked_error(&error);
                    tracing::warn!("cannot revoke what a stopped gateway left: {cause}");
                    Duration::from_secs(1)
                }
                Err(_) => (pause * 2).min(RECOVERY_INTERVAL / 2),
            };
        }
    }

    async fn recover_all(&self) -> anyhow::Result<()> {
        let secrets = self.active.lock().as_ref().and_then(Weak::upgrade);
        let (Some(lease_store), Some(secrets)) = (self.lease_store(), secrets) else {
            return Ok(());
        };
        let orphans = stream::iter(lease_store.orphans().await?);
        let outcomes = orphans.map(|orphan| self.recover(lease_store, &*secrets, orphan));
        let outcomes = outcomes.buffer_unordered(PARALLEL_RECOVERIES);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// A lease is left alone if this policy lacks its secret, or takes it from another server.
    async fn recover(
        &self,
        lease_store: &LeaseStore,
        secrets: &dyn ActiveSecrets,
        orphan: StoreEntry<LeaseRecord>,
    ) -> anyhow::Result<()> {
        let (subject, lease_id) = (&orphan.value.subject, &orphan.value.lease_id);
        let Some(source) = secrets.source(&subject.secret) else {
            return Ok(());
        };
        let Some(handle) = lease_store.decrypt_handle(&orphan.value, source).await else {
            tracing::warn!(
                "a stopped gateway left a lease of {subject} under another `lease-key` or server, so it is left to expire"
            );
            return Ok(());
        };
        let revoked = source.revoke(&handle).await;
        revoked.with_context(|| subject.to_string())?;
        if lease_store.delete(&orphan.key).await {
            self.record_event(LeaseAction::Recovered, subject, lease_id.as_deref(), None);
        }
        Ok(())
    }

    pub(in crate::secrets) fn lease_store(&self) -> Option<&LeaseStore> {
        self.lease_store.as_deref()
    }

    pub(in crate::secrets) fn shared_tokens(&self) -> Option<&SharedTokens> {
        self.shared_tokens.as_deref()
    }

    /// Has this secret mask the values that reach it through other processes.
    pub(in crate::secrets) fn follow_shared_tokens(&self, config: &Arc<RefreshConfig>) {
        let Some(shared) = &self.shared_tokens else {
            return;
        };
        if config.source.uses_grants() {
            shared.add_user(Arc::<RefreshConfig>::downgrade(config));
        } else if config.source.is_supplied() {
            shared.supplied.mask_in(&config.name, &config.masks);
        } else {
            return;
        }
        shared.start_polling(&self.refresh_tasks, &self.closing);
    }

    pub(in crate::secrets) fn telemetry(&self) -> Option<&LeaseTelemetry> {
        self.telemetry.as_ref()
    }

    pub(in crate::secrets) fn masker(&self) -> Masker {
        [self.masks.live.clone()].into_iter().collect()
    }

    /// Masks an error for display. It can quote a server, and a server can echo a secret.
    pub(super) fn masked_error(&self, error: &anyhow::Error) -> FetchFailure {
        printable(&self.masker().mask_text(&format!("{error:#}"))).into()
    }

    pub(super) fn count_fetch(&self, name: &str, ok: bool) {
        if let Some(telemetry) = self.telemetry() {
            let result = if ok { "ok" } else { "error" };
            telemetry.fetches.with_label_values(&[name, result]).inc();
        }
    }

    pub(super) fn record_event(
        &self,
        action: LeaseAction,
        subject: &LeaseSubject,
        lease_id: Option<&str>,
        ends: Option<SystemTime>,
    ) {
        if let Some(telemetry) = self.telemetry() {
            telemetry.record_event(action, subject, lease_id, ends);
        }
    }
}
