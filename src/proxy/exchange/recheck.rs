//! Checks an open exchange against the current policy and its timeouts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{AbortReason, Exchange};
use crate::common::Refusal;
use crate::policy::{Permit, Policy, Service};
use crate::proxy::Snapshot;
use crate::proxy::authenticated::{Subject, no_rule};
use crate::scan::leak::Mode;
use crate::telemetry::audit::AuditVerdict;

/// What was done to a request as it went out, and cannot be added to a stream that is open.
pub(super) struct AppliedChecks {
    outer_services: Box<[Arc<Service>]>,
    marks: Box<[Arc<str>]>,
    deciders: Box<[Arc<str>]>,
    refuses_leaks: bool,
}

impl AppliedChecks {
    pub(super) fn of(permit: &Permit) -> Self {
        Self {
            outer_services: permit.outer_services().cloned().collect(),
            marks: permit.marks().cloned().collect(),
            deciders: (permit.deciders().iter().map(|it| it.name.clone())).collect(),
            refuses_leaks: (permit.leak_guard()).is_some_and(|(_, mode)| mode == Mode::Refuse),
        }
    }

    fn cover(&self, wanted: &Self) -> bool {
        wanted.marks.len() <= self.marks.len()
            && wanted.deciders.iter().all(|it| self.deciders.contains(it))
            && (self.refuses_leaks || !wanted.refuses_leaks)
    }
}

impl Exchange {
    /// Checks now whether the exchange may go on, without waiting for the watchdog.
    pub fn check(&self) -> Result<(), Refusal> {
        self.recheck(&self.gateway.snapshot.load());
        self.refusal().map_or(Ok(()), Err)
    }

    /// Aborts the exchange if it is no longer permitted or has timed out. Returns how long it has
    /// made no progress.
    pub fn watchdog_check(&self, snapshot: &Snapshot, now: Instant) -> Duration {
        self.recheck(snapshot);
        let status = self.status.load(Relaxed);
        let (up, down) = (self.bytes_up.load(Relaxed), self.bytes_down.load(Relaxed));
        let progress = (status, up, down, self.is_aborted());
        let idle = self.idle.observe(progress, now);
        let timeouts = self.service.as_ref().map(|it| it.upstream.timeouts);
        let timeouts = timeouts.unwrap_or_default();
        let (limit, why) = match status {
            0 => (timeouts.response, "the origin did not reply in time"),
            _ => (timeouts.idle, "the stream was silent for too long"),
        };
        if idle > limit && !self.is_aborted() {
            self.abort(AbortReason::Refused(Refusal::UpstreamTimeout(why.into())));
            return Duration::ZERO;
        }
        idle
    }

    /// Confirms the sandbox, and judges again if the policy or the sandbox's marks have changed.
    fn recheck(&self, snapshot: &Snapshot) {
        let (sandbox, host) = (&self.params.sandbox, self.params.subject.host());
        if let Err(refusal) = sandbox.confirm(&self.gateway, snapshot, host) {
            self.abort(AbortReason::Refused(refusal));
        }
        let marks = sandbox.quota.marks.load().len();
        if self.generation.load(Relaxed) >= snapshot.generation
            && self.mark_count.load(Relaxed) == marks
        {
            return;
        }
        if let Err(refusal) = self.judge_again(&snapshot.policy) {
            self.abort(AbortReason::Refused(refusal));
        }
        // Only after the verdict, so that another thread does not skip a check that still runs.
        self.generation.fetch_max(snapshot.generation, Relaxed);
        self.mark_count.store(marks, Relaxed);
    }

    fn judge_again(&self, policy: &Policy) -> Result<(), Refusal> {
        let (sandbox, subject) = (&self.params.sandbox, &self.params.subject);
        let earlier = self.service.iter().chain(&self.checks.outer_services);
        let decision = sandbox.judge(policy, subject, &Vec::from_iter(earlier.cloned()))?;
        let permit = decision.permit();
        let is_approved = self.params.approval.is_some() && permit.rule() == self.rule.as_ref();
        if permit.was_asked() && !is_approved {
            return Err(no_rule("it now needs approval"));
        }
        let secret = permit.credential().map(|credential| &*credential.label);
        if self.secret().is_some_and(|used| secret != Some(used)) {
            return Err(no_rule("the policy no longer gives it this secret"));
        }
        if let (Subject::Database(_), Some(old), Some(new)) =
            (subject, &self.service, permit.service())
            && !old.has_login_of(new)
        {
            return Err(no_rule(
                "the policy now logs in to this database differently",
            ));
        }
        let has_certificate = (self.service.iter()).any(|it| it.upstream.client.is_some());
        if has_certificate && permit.is_observed() && self.verdict != AuditVerdict::Observe {
            return Err(no_rule(
                "the policy no longer gives it a client certificate",
            ));
        }
        if !self.checks.cover(&AppliedChecks::of(permit)) {
            let why = "the policy now watches such requests, so it must be sent anew";
            return Err(no_rule(why));
        }
        Ok(())
    }
}
