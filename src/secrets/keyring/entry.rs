//! One secret of a policy and its slots: one for all sandboxes, or one for each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use prometheus::IntCounter;

use crate::common::sandbox::Sandbox;
use crate::secrets::lease::{Cause, Job, Lease, Slot, SlotSummary, keep, left};
use crate::secrets::{Source, Spec};

pub struct Entry {
    pub(super) spec: Spec,
    pub(super) job: Arc<Job>,
    slots: Slots,
    pub uses: Option<IntCounter>,
}

enum Slots {
    Shared(Arc<Slot>),
    PerSandbox(SlotsBySandboxId),
}

type SlotsBySandboxId = Arc<RwLock<HashMap<Arc<str>, Arc<Slot>>>>;

impl Entry {
    pub(super) fn new(spec: &Spec, job: Arc<Job>) -> Self {
        let telemetry = job.leases.books().filter(|_| job.sent);
        Self {
            spec: spec.clone(),
            slots: match spec.per_sandbox {
                true => Slots::PerSandbox(Arc::default()),
                false => Slots::Shared(start(&job, None)),
            },
            uses: telemetry.map(|telemetry| telemetry.uses.with_label_values(&[&*job.name])),
            job,
        }
    }

    /// The lease for this sandbox's requests.
    pub async fn lease(&self, sandbox: &Arc<Sandbox>) -> Result<Arc<Lease>, Cause> {
        let own;
        let slot = match &self.slots {
            Slots::Shared(slot) => slot,
            Slots::PerSandbox(_) if !sandbox.is_live() => return Err("its sandbox ended".into()),
            Slots::PerSandbox(_) => {
                own = self.slot(sandbox);
                &own
            }
        };
        slot.lease().await
    }

    pub(super) fn slot(&self, sandbox: &Arc<Sandbox>) -> Arc<Slot> {
        match &self.slots {
            Slots::Shared(slot) => slot.clone(),
            Slots::PerSandbox(slots) => {
                let found = slots.read().get(&sandbox.id).cloned();
                found.unwrap_or_else(|| self.open(slots, sandbox))
            }
        }
    }

    pub(super) fn has_lease(&self, sandbox: &Sandbox) -> bool {
        let is_filled = |slot: &Arc<Slot>| slot.shared().state.borrow().lease.is_some();
        match &self.slots {
            Slots::Shared(slot) => is_filled(slot),
            Slots::PerSandbox(slots) => slots.read().get(&sandbox.id).is_some_and(is_filled),
        }
    }

    pub(super) fn summary(&self) -> SlotSummary {
        match &self.slots {
            Slots::Shared(slot) => SlotSummary::of([slot]),
            Slots::PerSandbox(slots) => SlotSummary::of(slots.read().values()),
        }
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.spec.source, Source::Env(_) | Source::File(_))
    }

    fn open(&self, slots: &SlotsBySandboxId, sandbox: &Arc<Sandbox>) -> Arc<Slot> {
        let mut all = slots.write();
        let slot = all.entry(sandbox.id.clone()).or_insert_with(|| {
            let slot = start(&self.job, Some(sandbox.clone()));
            let ended = slot.shared().ended.clone();
            let (slots, sandbox) = (Arc::downgrade(slots), sandbox.clone());
            tokio::spawn(async move {
                ended.run_until_cancelled(end_of(&sandbox)).await;
                if let Some(slots) = slots.upgrade() {
                    slots.write().remove(&sandbox.id);
                }
                ended.cancel();
            });
            slot
        });
        slot.clone()
    }

    pub(super) fn shared(&self) -> Option<&Arc<Slot>> {
        match &self.slots {
            Slots::Shared(slot) => Some(slot),
            Slots::PerSandbox(_) => None,
        }
    }
}

async fn end_of(sandbox: &Sandbox) {
    match sandbox.expires {
        Some(expires) => drop(tokio::time::timeout(left(expires), sandbox.ended()).await),
        None => sandbox.ended().await,
    }
}

fn start(job: &Arc<Job>, sandbox: Option<Arc<Sandbox>>) -> Arc<Slot> {
    Arc::new(keep(job, sandbox, &job.leases.closing))
}
