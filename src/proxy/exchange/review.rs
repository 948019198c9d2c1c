//! Holds an open exchange to the policy of the moment, and to its timeouts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Cut, Exchange, Subject};
use crate::common::refusal::Refusal;
use crate::net::upstream::Timeouts;
use crate::policy::{self, Admission, Policy, Service};
use crate::proxy::Snapshot;
use crate::scan::leak::Mode;

impl Exchange {
    /// Whether the exchange may go on at this very moment, without waiting for the watchdog.
    pub fn check(&self) -> Result<(), Refusal> {
        self.hold_to(&self.gateway.snapshot.load());
        self.refusal().map_or(Ok(()), Err)
    }

    /// The watchdog's check: cuts the exchange if it has lost its permission or gone silent.
    /// Returns how long it has been in its present state.
    pub fn review(&self, snapshot: &Snapshot, now: Instant) -> Duration {
        self.hold_to(snapshot);
        let status = self.status.load(Relaxed);
        let progress = (
            status,
            self.bytes_up.load(Relaxed),
            self.bytes_down.load(Relaxed),
            self.is_cut(),
        );
        let quiet = self.quiet.observe(progress, now);
        let timeouts = self
            .service
            .as_ref()
            .map_or_else(Timeouts::default, |service| service.upstream.timeouts);
        let (limit, why) = match status {
            0 => (timeouts.response, "the origin did not reply in time"),
            _ => (timeouts.idle, "the stream was silent for too long"),
        };
        if quiet > limit && !self.is_cut() {
            self.cut(Cut::Refused(Refusal::UpstreamTimeout(why.into())));
            return Duration::ZERO;
        }
        quiet
    }

    /// Confirms the sandbox, and judges again if the policy or the sandbox's marks have changed.
    fn hold_to(&self, snapshot: &Snapshot) {
        if let Err(refusal) = self
            .visitor
            .confirm(&self.gateway, snapshot, self.subject.host())
        {
            self.cut(Cut::Refused(refusal));
        }
        let marks = self.visitor.share.marks.load().len();
        if self.generation.load(Relaxed) >= snapshot.generation && self.marks.load(Relaxed) == marks
        {
            return;
        }
        if let Err(refusal) = self.judge_again(&snapshot.policy) {
            self.cut(Cut::Refused(refusal));
        }
        // Only now, so that another thread does not take the check for done while it runs.
        self.generation.fetch_max(snapshot.generation, Relaxed);
        self.marks.store(marks, Relaxed);
    }

    fn judge_again(&self, policy: &Policy) -> Result<(), Refusal> {
        let withdrawn = |why: &'static str| Refusal::NoRule {
            service: None,
            why: why.into(),
        };
        let permit = match &self.subject {
            Subject::Request(target, headers, body) => {
                match self.visitor.judge(
                    policy,
                    target,
                    headers,
                    body.as_deref(),
                    self.service.as_deref(),
                )? {
                    policy::Decision::Permit(permit) => permit,
                    policy::Decision::Ask(question)
                        if self.approval.is_some() && question.rule() == self.rule.as_ref() =>
                    {
                        question.approved()
                    }
                    policy::Decision::Ask(_) => return Err(withdrawn("it now needs approval")),
                }
            }
            Subject::Tunnel(host, port) => match self.visitor.admit(policy, host, *port) {
                Admission::Tunnel(permit) => permit,
                Admission::Refuse(refusal) => return Err(refusal),
                Admission::Inspect => {
                    return Err(withdrawn("the policy no longer has this tunnel"));
                }
            },
        };
        let secret = permit.credential().map(|credential| &*credential.secret);
        if self.secret().is_some_and(|used| secret != Some(used)) {
            return Err(withdrawn("the policy no longer gives it this secret"));
        }
        // Neither can be put on a stream that is under way.
        let guards = |service: Option<&Arc<Service>>| {
            service.is_some_and(|service| service.leak_guard == Some(Mode::Refuse))
        };
        if permit.marks().is_some() && !self.marking
            || guards(permit.service()) && !guards(self.service.as_ref())
        {
            return Err(withdrawn(
                "the policy now watches such requests, so it must be sent anew",
            ));
        }
        Ok(())
    }
}
