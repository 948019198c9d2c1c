//! Budgets and rate limits, counted in the store.
//!
//! `admit` reserves what an exchange needs. Its `LimitGuard` settles the reservations when the
//! exchange ends. `counter` explains how the counts stay exact and cheap.

mod counter;
mod format;
mod guard;
mod metrics;
mod model;
mod overrides;
mod record;
mod registry;
mod suspend;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio_util::task::AbortOnDropHandle;

pub use format::LimitReport;
pub use guard::LimitGuard;
pub use model::ExchangeEnd;
pub use overrides::parse_override;

use crate::common::headers::content_length;
use crate::common::limit::{Limit, Measure};
use crate::common::runtime::tasks;
use crate::common::{Refusal, Sandbox, Target, boxed_cold};
use crate::policy::{Permit, Policy, Role};
use crate::protocols::llm;
use crate::store::{self, MergeRule, Store};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;
use guard::{LimitGuardState, UploadLimits, UploadMeter};
use model::ModelCall;
use registry::CounterRegistry;
use suspend::Suspensions;

/// The codes that count towards a suspension: those that mean the sandbox broke a rule.
const VIOLATION_CODES: [&str; 3] = ["no_rule", "denied", "leak_detected"];

pub struct Limits {
    registry: Arc<CounterRegistry>,
    suspensions: Suspensions,
    _flush_task: AbortOnDropHandle<()>,
}

/// The kind of exchange that asks to be admitted.
pub enum Usage<'a> {
    /// A byte stream, such as a tunnel. Its upload is charged as it is sent.
    Connection,
    Request {
        target: &'a Target,
        headers: &'a HeaderMap,
        /// The whole body if `needs_body` returned true, and otherwise empty.
        body: &'a [u8],
    },
}

impl Usage<'_> {
    /// The number of bytes that the client has announced it will send.
    fn announced_upload(&self) -> u64 {
        match self {
            Self::Connection => 0,
            Self::Request { headers, body, .. } => {
                content_length(headers).unwrap_or(body.len() as u64)
            }
        }
    }
}

impl Limits {
    pub fn start(
        store: Store,
        audit: audit::AuditLog,
        metrics: &Metrics,
    ) -> prometheus::Result<Self> {
        let metrics = metrics::LimitMetrics::new(metrics)?;
        let registry = Arc::new(CounterRegistry::new(store, metrics));
        let flushed = registry.clone();
        let flush_task = tasks::spawn("counts", async move {
            loop {
                tokio::time::sleep(counter::FLUSH_INTERVAL).await;
                if let Err(error) = flushed.flush().await {
                    tracing::debug!("counts are not yet written back: {error}");
                }
            }
        });
        Ok(Self {
            registry,
            suspensions: Suspensions::new(audit),
            _flush_task: AbortOnDropHandle::new(flush_task),
        })
    }

    /// Releases what was booked and not used. Call it after the last exchange has ended.
    pub async fn close(&self) {
        if let Err(error) = self.registry.flush().await {
            tracing::warn!("some unused budget stays booked: {error}");
        }
    }

    pub async fn check_suspended(&self, sandbox: &Sandbox, policy: &Policy) -> Result<(), Refusal> {
        // Any member of the family may have reached its own role's limit.
        let root = &sandbox.root().role;
        let has_children = policy
            .role(root)
            .is_some_and(|role| !role.children.is_empty());
        let limits = match has_children {
            true => refusal_limits(sandbox, policy.family_roles(root).into_iter()),
            false => refusal_limits(sandbox, policy.role(root).into_iter()),
        };
        for limit in limits {
            self.suspensions
                .check(&self.registry, sandbox, limit)
                .await?;
        }
        Ok(())
    }

    /// Await this before responding, so that a suspension applies to the sandbox's next request.
    pub async fn count_refusal(&self, sandbox: &Sandbox, policy: &Policy, refusal: &Refusal) {
        if refusal.is_quiet() || !VIOLATION_CODES.contains(&refusal.code()) {
            return;
        }
        let roles = lineage(sandbox).filter_map(|name| policy.role(name));
        for limit in refusal_limits(sandbox, roles) {
            let counted = boxed_cold(self.suspensions.count(&self.registry, sandbox, limit));
            if let Err(error) = counted.await {
                tracing::debug!("a refusal was not counted: {error}");
            }
        }
    }

    /// Takes what the exchange needs from each of its limits, or from none: on a refusal or a
    /// cancellation, the dropped reservations release everything.
    pub async fn admit(
        &self,
        sandbox: &Arc<Sandbox>,
        policy: &Policy,
        permit: &Permit,
        usage: Usage<'_>,
    ) -> Result<LimitGuard, Refusal> {
        let limits = effective_limits(sandbox, permit.limits().iter());
        let call = ModelCall::new(&self.registry, sandbox, policy, permit, &usage, &limits)?;
        let mut reservations = Vec::new();
        for limit in &limits {
            let amount = match limit.measure {
                Measure::Requests | Measure::Concurrent => 1,
                Measure::Upload => usage.announced_upload(),
                Measure::Tokens | Measure::Spend => {
                    (call.as_ref()).map_or(0, |call| call.amount_to_reserve(limit.measure))
                }
                Measure::Refusals => 0,
            };
            if amount > 0 {
                let reservation = self.registry.reserve(sandbox, limit, amount).await?;
                reservations.push((limit.measure, reservation));
            }
        }
        let mut state = LimitGuardState {
            call,
            ..LimitGuardState::default()
        };
        let mut uploads = Vec::new();
        for (measure, reservation) in reservations {
            match (measure, &mut state.call) {
                (Measure::Concurrent, _) => state.slots.push(reservation),
                (Measure::Upload, _) => uploads.push(reservation),
                (Measure::Tokens | Measure::Spend, Some(call)) => {
                    call.reservations.push((measure, reservation))
                }
                _ => reservation.settle(1),
            }
        }
        let of_upload = limits.iter().filter(|l| l.measure == Measure::Upload);
        let limits: Vec<_> = of_upload.map(|&limit| limit.clone()).collect();
        if !limits.is_empty() {
            let upload_limits = UploadLimits {
                registry: self.registry.clone(),
                sandbox: sandbox.clone(),
                limits,
            };
            let announced = usage.announced_upload();
            state.upload = Some(UploadMeter::new(upload_limits, uploads, announced));
        }
        Ok(LimitGuard::new(state))
    }

    /// Counts one more request within an exchange that is already admitted.
    pub async fn count_request(&self, sandbox: &Sandbox, permit: &Permit) -> Result<(), Refusal> {
        let mut reservations = Vec::new();
        for limit in effective_limits(sandbox, permit.limits().iter()) {
            if limit.measure == Measure::Requests {
                reservations.push(self.registry.reserve(sandbox, limit, 1).await?);
            }
        }
        reservations.into_iter().for_each(|it| it.settle(1));
        Ok(())
    }

    /// Deletes the counts and suspensions of a family whose first sandbox can never call again.
    pub async fn forget(
        &self,
        sandbox: &Sandbox,
        policy: &Policy,
    ) -> Result<(), store::StoreError> {
        let roles = policy
            .family_roles(&sandbox.role)
            .into_iter()
            .map(|role| &role.name);
        let limits = roles
            .chain([&sandbox.role])
            .flat_map(|role| policy.limits_of(role));
        let limits = Vec::from_iter(limits);
        let own = effective_limits(sandbox, limits.iter()).into_iter();
        for limit in own.filter(|limit| !limit.shared) {
            self.registry.forget(sandbox, limit).await?;
            if limit.measure == Measure::Refusals {
                let name = registry::store_key(sandbox, limit);
                self.registry.store.delete(suspend::KIND, &name).await?;
            }
        }
        Ok(())
    }

    /// Reports the use of each limit that can apply to the sandbox.
    pub async fn report(
        &self,
        sandbox: &Sandbox,
        policy: &Policy,
    ) -> Result<Vec<LimitReport>, store::StoreError> {
        let limits = Vec::from_iter(lineage(sandbox).flat_map(|role| policy.limits_of(role)));
        let mut reports = Vec::new();
        for limit in effective_limits(sandbox, limits.iter()) {
            let (used, renews) = self.registry.counter(sandbox, limit).total().await?;
            reports.push(LimitReport::new(limit, used, renews));
        }
        Ok(reports)
    }
}

/// How counts and suspensions are merged after the store loses data.
pub fn merge_rules() -> Vec<MergeRule> {
    vec![
        MergeRule::with(record::KIND, record::merge),
        MergeRule::newest(suspend::KIND),
    ]
}

/// Whether `count_request` has anything to count.
pub fn counts_requests(sandbox: &Sandbox, permit: &Permit) -> bool {
    (permit.limits().iter().chain(&sandbox.limits)).any(|it| it.measure == Measure::Requests)
}

/// Whether `admit` must be given the request's body.
pub fn needs_body(sandbox: &Sandbox, policy: &Policy, permit: &Permit, target: &Target) -> bool {
    let meter = permit.metering_service().and_then(|service| service.meter);
    let has_budget =
        || (permit.limits().iter().chain(&sandbox.limits)).any(|l| l.measure.is_metered());
    meter.is_some_and(|meter| llm::usage::needs_body(meter, target))
        && (has_budget() || !policy.prices().is_empty())
}

/// Selects the lowest limit for each counter. Short periods sort first, so that a refused request's
/// brief reservation never makes a lifetime budget look spent.
fn effective_limits<'a>(
    sandbox: &'a Sandbox,
    of_policy: impl Iterator<Item = &'a Arc<Limit>>,
) -> Vec<&'a Arc<Limit>> {
    let mut limits: Vec<_> = of_policy.chain(&sandbox.limits).collect();
    limits.sort_unstable_by_key(|&limit| {
        let period = match limit.measure {
            Measure::Concurrent => Duration::ZERO,
            _ => limit.per.unwrap_or(Duration::MAX),
        };
        (period, limit.shared, &limit.counter, limit.amount)
    });
    limits.dedup_by(|a, b| a.counter == b.counter);
    limits
}

/// The sandbox's role, and its ancestors'.
fn lineage(sandbox: &Sandbox) -> impl Iterator<Item = &Arc<str>> {
    std::iter::once(&sandbox.role).chain(sandbox.ancestor_roles())
}

fn refusal_limits<'a>(
    sandbox: &'a Sandbox,
    roles: impl Iterator<Item = &'a Arc<Role>>,
) -> Vec<&'a Arc<Limit>> {
    let of_role = roles.flat_map(|role| &role.limits);
    let mut limits = effective_limits(sandbox, of_role.filter(|l| l.measure == Measure::Refusals));
    limits.retain(|limit| limit.measure == Measure::Refusals);
    limits
}
