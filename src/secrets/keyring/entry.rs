//! One secret of a policy and its slots: one for all sandboxes, or one for each.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use prometheus::IntCounter;

use crate::common::Sandbox;
use crate::secrets::lease::{
    Dependency, FetchFailure, Lease, LeaseSlot, RefreshConfig, SlotSummary, SourceKind,
    spawn_refresh, time_until,
};
use crate::secrets::{SecretName, SecretSpec, SourceSpec};

pub struct SecretEntry {
    pub(super) spec: SecretSpec,
    pub(super) config: Arc<RefreshConfig>,
    /// The `supplied` secrets that it is made from, or itself if it is one.
    pub(super) supplied: BTreeSet<SecretName>,
    slots: EntrySlots,
    pub uses: Option<IntCounter>,
}

enum EntrySlots {
    Shared(Arc<LeaseSlot>),
    PerSandbox(SlotsBySandboxId),
}

type SlotsBySandboxId = Arc<RwLock<HashMap<Arc<str>, Arc<LeaseSlot>>>>;

impl SecretEntry {
    pub(super) fn new(
        spec: &SecretSpec,
        supplied: BTreeSet<SecretName>,
        config: Arc<RefreshConfig>,
    ) -> Self {
        config.leases.follow_shared_tokens(&config);
        let telemetry = config.leases.telemetry().filter(|_| config.is_injected);
        Self {
            spec: spec.clone(),
            supplied,
            slots: match spec.per_sandbox {
                true => EntrySlots::PerSandbox(Arc::default()),
                false => EntrySlots::Shared(start_slot(&config, None)),
            },
            uses: telemetry.map(|telemetry| telemetry.uses.with_label_values(&[&*config.name])),
            config,
        }
    }

    /// The lease for this sandbox's requests.
    pub async fn lease(&self, sandbox: &Arc<Sandbox>) -> Result<Arc<Lease>, FetchFailure> {
        match &self.slots {
            EntrySlots::Shared(slot) => slot.lease().await,
            EntrySlots::PerSandbox(_) if !sandbox.is_live() => Err("its sandbox ended".into()),
            EntrySlots::PerSandbox(_) => self.slot(sandbox).lease().await,
        }
    }

    pub(super) fn slot(&self, sandbox: &Arc<Sandbox>) -> Arc<LeaseSlot> {
        match &self.slots {
            EntrySlots::Shared(slot) => slot.clone(),
            EntrySlots::PerSandbox(slots) => {
                let found = slots.read().get(&sandbox.id).cloned();
                found.unwrap_or_else(|| self.add_slot(slots, sandbox))
            }
        }
    }

    pub(super) fn has_lease(&self, sandbox: &Sandbox) -> bool {
        let is_filled = |slot: &Arc<LeaseSlot>| slot.signals.state.borrow().lease.is_some();
        match &self.slots {
            EntrySlots::Shared(slot) => is_filled(slot),
            EntrySlots::PerSandbox(slots) => slots.read().get(&sandbox.id).is_some_and(is_filled),
        }
    }

    pub(super) fn summary(&self) -> SlotSummary {
        let summary = match &self.slots {
            EntrySlots::Shared(slot) => SlotSummary::of([slot]),
            EntrySlots::PerSandbox(slots) => SlotSummary::of(slots.read().values()),
        };
        SlotSummary {
            is_supplied: !self.supplied.is_empty(),
            ..summary
        }
    }

    pub(super) fn invalidate(&self) {
        self.config.source.invalidate();
        match &self.slots {
            EntrySlots::Shared(slot) => slot.invalidate(),
            EntrySlots::PerSandbox(slots) => slots.read().values().for_each(|it| it.invalidate()),
        }
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.spec.source, SourceSpec::Env(_) | SourceSpec::File(_))
    }

    fn add_slot(&self, slots: &SlotsBySandboxId, sandbox: &Arc<Sandbox>) -> Arc<LeaseSlot> {
        let mut all = slots.write();
        let slot = all.entry(sandbox.id.clone()).or_insert_with(|| {
            let slot = start_slot(&self.config, Some(sandbox.clone()));
            let ended = slot.signals.ended.clone();
            let (slots, sandbox) = (Arc::downgrade(slots), sandbox.clone());
            tokio::spawn(async move {
                ended.run_until_cancelled(wait_for_end(&sandbox)).await;
                if let Some(slots) = slots.upgrade() {
                    slots.write().remove(&sandbox.id);
                }
                ended.cancel();
            });
            slot
        });
        slot.clone()
    }

    pub(super) fn shared(&self) -> Option<&Arc<LeaseSlot>> {
        match &self.slots {
            EntrySlots::Shared(slot) => Some(slot),
            EntrySlots::PerSandbox(_) => None,
        }
    }
}

impl Dependency for SecretEntry {
    fn lease_for<'a>(
        &'a self,
        sandbox: Option<&'a Arc<Sandbox>>,
    ) -> BoxFuture<'a, Result<Arc<Lease>, FetchFailure>> {
        Box::pin(async move {
            match (sandbox, self.shared()) {
                (_, Some(slot)) => slot.lease().await,
                (Some(sandbox), None) => self.lease(sandbox).await,
                (None, None) => Err("it has a value for each sandbox".into()),
            }
        })
    }

    fn is_minted(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { self.config.kind().await == SourceKind::Minted })
    }
}

async fn wait_for_end(sandbox: &Sandbox) {
    match sandbox.expires {
        Some(expires) => drop(tokio::time::timeout(time_until(expires), sandbox.ended()).await),
        None => sandbox.ended().await,
    }
}

fn start_slot(config: &Arc<RefreshConfig>, sandbox: Option<Arc<Sandbox>>) -> Arc<LeaseSlot> {
    Arc::new(spawn_refresh(config, sandbox, &config.leases.closing))
}
