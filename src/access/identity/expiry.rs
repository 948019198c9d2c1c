//! The periodic sweep that expires, renews and forgets sandboxes, and updates the gauges.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::Identities;
use super::record::{SandboxKind, SandboxRecord, has_passed};
use super::table::SandboxEntry;
use crate::common::Refusal;
use crate::policy::Policy;

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const RENEWALS_PER_SWEEP: usize = 100;

impl Identities {
    /// Ends the sandboxes that are older than their role's `lifetime`, and so their leases.
    pub fn end_outlived(&self, policy: &Policy) {
        self.table.read().end_outlived(policy, &self.audit);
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
            let blocks = self.blocks.read().listed.len();
            self.gauges.blocks.set(blocks as i64);
            for name in swept.to_forget {
                let mut table = self.table.write();
                // The name may have passed to a new sandbox since the sweep.
                let entry = table.get_by_name(&name);
                if entry.is_some_and(|entry| has_passed(entry.record.forget, now)) {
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
            if let Some(record) = &mut found {
                record.extend_retention(now);
            }
            Ok::<_, Refusal>(found)
        };
        self.update_record(&entry.sandbox.name, renewed).await?;
        entry.set_seen(false);
        Ok(())
    }
}
