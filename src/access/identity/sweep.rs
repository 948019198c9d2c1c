//! The periodic pass that expires, renews and forgets sandboxes, and updates the gauges.

use std::time::{Duration, SystemTime};

use prometheus::{IntGauge, IntGaugeVec};
use tokio::time::sleep;

use super::Identities;
use super::record::{SandboxKind, SandboxRecord, has_passed};
use super::table::SandboxEntry;
use crate::common::Refusal;
use crate::policy::Policy;
use crate::telemetry::metrics::{Metrics, opts};

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const RENEWALS_PER_SWEEP: usize = 100;

pub struct IdentityGauges {
    sandboxes: IntGaugeVec,
    blocks: IntGauge,
    pub stale: IntGauge,
    lost: IntGauge,
    unsaved: IntGauge,
}

impl Identities {
    /// Ends the sandboxes that are older than their role's `lifetime`, and so their leases.
    pub fn end_outlived(&self, policy: &Policy) {
        let table = self.table.read();
        table.end_outlived(policy, SystemTime::now(), &self.audit);
    }

    pub(super) async fn sweep(&self) {
        loop {
            let now = SystemTime::now();
            let swept = self.table.read().sweep(now, &self.audit);
            for kind in SandboxKind::ALL {
                let gauge = self.gauges.sandboxes.with_label_values(&[kind.as_str()]);
                gauge.set(swept.live.get(&kind).copied().unwrap_or(0));
            }
            self.gauges.lost.set(self.store.is_lost().into());
            self.gauges.unsaved.set(self.unsaved.len() as i64);
            self.gauges
                .blocks
                .set(self.blocks.read().listed.len() as i64);
            for name in swept.to_forget {
                let mut table = self.table.write();
                // The name may have passed to a new sandbox since the sweep.
                if (table.get_by_name(&name))
                    .is_some_and(|now_named| has_passed(now_named.record.forget, now))
                {
                    table.forget(&name, &self.audit);
                }
            }
            for entry in swept.to_renew.iter().take(RENEWALS_PER_SWEEP) {
                if self.renew(entry, now).await.is_err() {
                    break;
                }
            }
            sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn renew(&self, entry: &SandboxEntry, now: SystemTime) -> Result<(), Refusal> {
        let renewed = |found: Option<SandboxRecord>| {
            let mut found = found.filter(|found| found.id == entry.record.id);
            found
                .iter_mut()
                .for_each(|found| found.extend_retention(now));
            Ok::<_, Refusal>(found)
        };
        self.update_record(&entry.sandbox.name, renewed).await?;
        entry.set_seen(false);
        Ok(())
    }
}

impl IdentityGauges {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let sandboxes = opts("sandboxes", "Live sandboxes, by how they are identified.");
        Ok(Self {
            sandboxes: metrics.register(IntGaugeVec::new(sandboxes, &["kind"]))?,
            blocks: metrics.gauge("blocked_hosts", "Hosts blocked by `keystile block`.")?,
            lost: metrics.gauge(
                "store_lost",
                "1 while the store has lost data and that has not been accepted.",
            )?,
            unsaved: metrics.gauge(
                "store_unsaved",
                "Revocations and blocks that are in force here and not yet in the store.",
            )?,
            stale: metrics.gauge(
                "sandboxes_stale",
                "1 while sandboxes are refused because the store cannot be read.",
            )?,
        })
    }
}
