//! The periodic pass that expires, renews and forgets sandboxes, and updates the gauges.

use std::time::{Duration, SystemTime};

use prometheus::{IntGauge, IntGaugeVec};
use tokio::time::sleep;

use super::Identities;
use super::record::{Kind, Record, has_passed};
use super::table::Member;
use crate::common::refusal::Refusal;
use crate::policy::Policy;
use crate::telemetry::metrics::{Metrics, opts};

const SWEEP: Duration = Duration::from_millis(500);
const RENEWALS_PER_SWEEP: usize = 100;

pub struct Gauges {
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
            let survey = self.table.read().survey(now, &self.audit);
            for kind in Kind::ALL {
                let gauge = self.gauges.sandboxes.with_label_values(&[kind.as_str()]);
                gauge.set(survey.live.get(&kind).copied().unwrap_or(0));
            }
            self.gauges.lost.set(self.store.is_lost().into());
            self.gauges.unsaved.set(self.unsaved.len() as i64);
            self.gauges
                .blocks
                .set(self.blocks.read().listed.len() as i64);
            for name in survey.to_forget {
                let mut table = self.table.write();
                // The name may have passed to a new sandbox since the sweep.
                if (table.named(&name))
                    .is_some_and(|now_named| has_passed(now_named.record.forget, now))
                {
                    table.forget(&name, &self.audit);
                }
            }
            for member in survey.to_renew.iter().take(RENEWALS_PER_SWEEP) {
                if self.renew(member, now).await.is_err() {
                    break;
                }
            }
            sleep(SWEEP).await;
        }
    }

    async fn renew(&self, member: &Member, now: SystemTime) -> Result<(), Refusal> {
        let renewed = |found: Option<Record>| {
            let mut found = found.filter(|found| found.id == member.record.id);
            found.iter_mut().for_each(|found| found.remember(now));
            Ok::<_, Refusal>(found)
        };
        self.amend(&member.sandbox.name, renewed).await?;
        member.set_seen(false);
        Ok(())
    }
}

impl Gauges {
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
