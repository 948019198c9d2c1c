//! The `lease` audit event and the metrics of secrets.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{IntCounterVec, IntGaugeVec};
use serde::{Deserialize, Serialize};

use super::fetched::time_until;
use super::source::ActiveSecretsCell;
use crate::common::text::printable;
use crate::telemetry::audit;
use crate::telemetry::metrics::{Metrics, opts};

/// The secret name of the gateway's own Vault token. No secret in a policy can have it.
pub const VAULT_TOKEN: &str = "vault:token";

pub struct LeaseTelemetry {
    audit: audit::AuditLog,
    events: IntCounterVec,
    pub fetches: IntCounterVec,
    pub uses: IntCounterVec,
}

/// The secret and the sandbox that a lease belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct LeaseSubject {
    pub secret: Arc<str>,
    pub sandbox: Option<Arc<str>>,
    pub sandbox_id: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
pub enum LeaseAction {
    Read,
    Issued,
    Renewed,
    Failed,
    Expired,
    Revoked,
    RevokeFailed,
    /// Revoked on behalf of a process that stopped without doing so.
    Recovered,
}

/// A released format: add fields, never rename them.
#[derive(Serialize)]
struct LeaseEvent<'a> {
    action: &'static str,
    #[serde(flatten)]
    subject: &'a LeaseSubject,
    lease_id: Option<&'a str>,
    expires_at: Option<String>,
}

/// Computed from the current policy's secrets at each scrape, so that they are never stale.
#[derive(Clone)]
struct LeaseGauges {
    active: ActiveSecretsCell,
    live: IntGaugeVec,
    failing: IntGaugeVec,
    remaining_life: IntGaugeVec,
}

impl LeaseTelemetry {
    pub fn new(
        audit: audit::AuditLog,
        metrics: &Metrics,
        active: ActiveSecretsCell,
    ) -> prometheus::Result<Self> {
        let gauge = |name, help| IntGaugeVec::new(opts(name, help), &["secret"]);
        metrics.register(Ok(LeaseGauges {
            active,
            live: gauge("leases", "Values that are ready to be sent.")?,
            failing: gauge("leases_failing", "Values whose last fetch failed.")?,
            remaining_life: gauge(
                "lease_life_seconds",
                "How much longer the value that runs out first may be used.",
            )?,
        }))?;
        let events_help = "Steps in the lives of leases.";
        let uses_help = "Requests to which a secret was attached.";
        Ok(Self {
            audit,
            events: metrics.counters("lease_events_total", events_help, &["secret", "action"])?,
            fetches: metrics.secret_fetches.clone(),
            uses: metrics.counters("secret_uses_total", uses_help, &["secret"])?,
        })
    }

    pub fn record_event(
        &self,
        action: LeaseAction,
        subject: &LeaseSubject,
        lease_id: Option<&str>,
        ends: Option<SystemTime>,
    ) {
        let action = match action {
            LeaseAction::Read => "read",
            LeaseAction::Issued => "issued",
            LeaseAction::Renewed => "renewed",
            LeaseAction::Failed => "failed",
            LeaseAction::Expired => "expired",
            LeaseAction::Revoked => "revoked",
            LeaseAction::RevokeFailed => "revoke_failed",
            LeaseAction::Recovered => "recovered",
        };
        (self.events.with_label_values(&[&*subject.secret, action])).inc();
        let event = LeaseEvent {
            action,
            subject,
            lease_id,
            expires_at: ends.map(|ends| humantime::format_rfc3339_seconds(ends).to_string()),
        };
        self.audit.record("lease", &event);
    }
}

impl fmt::Display for LeaseSubject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&*self.secret, &self.sandbox) {
            (VAULT_TOKEN, _) => f.write_str("the gateway's Vault token"),
            (secret, None) => write!(f, "the secret `{secret}`"),
            (secret, Some(name)) => write!(f, "the secret `{secret}` for `{}`", printable(name)),
        }
    }
}

impl Collector for LeaseGauges {
    fn desc(&self) -> Vec<&Desc> {
        let all = [&self.live, &self.failing, &self.remaining_life];
        all.into_iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let all = [&self.live, &self.failing, &self.remaining_life];
        // The lock also serializes concurrent scrapes.
        let active = self.active.lock();
        all.into_iter().for_each(IntGaugeVec::reset);
        let secrets = active.as_ref().and_then(Weak::upgrade);
        for (name, summary) in secrets.iter().flat_map(|secrets| secrets.summaries()) {
            (self.live.with_label_values(&[name])).set(summary.live as i64);
            (self.failing.with_label_values(&[name])).set(summary.alarming() as i64);
            if let Some(first) = summary.usable_until {
                (self.remaining_life.with_label_values(&[name]))
                    .set(time_until(first).as_secs() as i64);
            }
        }
        all.into_iter().flat_map(Collector::collect).collect()
    }
}
