//! From a request to a verdict. `view` finds the caller's services for the host, and `verdict`
//! applies their rules, through `body` if one reads the body. `service_checks` runs last.
//! `outer` repeats all that for a sandbox's ancestors and for the boundaries.

mod body;
mod candidates;
mod logged;
mod no_rule;
mod outer;
mod postgres;
mod readings;
mod remedy;
mod report_only;
mod service_checks;
mod tools;
mod verdict;
mod view;

use std::sync::Arc;

use http::HeaderMap;

pub use logged::LoggedVerdict;
pub use remedy::Remedy;
pub use view::CallerPolicy;

use super::lookup::hosts::ServiceGroups;
use super::{
    ApprovalRequired, Caller, ConnectDecision, Decision, Permit, Policy, Service, Unmatched,
};
use crate::common::{Host, Refusal, Target};
use crate::protocols::{BodyNeed, BufferedBody, Protocol};
use candidates::Candidates;
use service_checks::ServiceChecks;
use view::Evaluation;

impl Policy {
    /// Decides a CONNECT.
    pub fn admit(&self, caller: Caller, host: &Host, port: u16) -> ConnectDecision {
        match CallerPolicy::new(self, caller).and_then(|view| view.admit(host, port)) {
            Ok(ConnectDecision::Tunnel(own)) => {
                let permit = self.narrow_permit(caller, own, |view| view.allow_tunnel(host, port));
                permit.map_or_else(ConnectDecision::Refuse, ConnectDecision::Tunnel)
            }
            Ok(decision) => decision,
            // Clients hide the body of a failed CONNECT, so refuse the requests inside it instead.
            Err(_) if matches!(port, 80 | 443) => ConnectDecision::Inspect,
            Err(refusal) => ConnectDecision::Refuse(refusal),
        }
    }

    /// How much of the body `judge` must be given. For most services, none.
    pub fn needs_body(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Option<BodyNeed> {
        if caller.ancestors.is_empty()
            && self.boundaries.is_empty()
            && !self.may_read(target, headers)
        {
            return None;
        }
        let needs = self
            .views(caller)
            .filter_map(|view| view.need(target, headers));
        needs.min_by_key(|need| match *need {
            BodyNeed::Whole { max } => (0, max),
            BodyNeed::GitCommands { max } => (1, max),
        })
    }

    fn may_read(&self, target: &Target, headers: &HeaderMap) -> bool {
        self.reads_bodies
            || (self.has_service_checks && service_checks::may_need_body(target, headers))
    }

    /// Whether the caller's role, an ancestor's or a boundary refuses every request to this host.
    pub fn refuses_host(&self, caller: Caller, host: &Host) -> bool {
        self.views(caller).any(|view| view.refuses_host(host))
    }

    /// A request whose body is needed but not given is refused.
    pub fn judge(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        self.judge_again(caller, target, headers, body, &[])
    }

    /// Judges a request that the services `earlier` have already allowed. The body is needed only if
    /// a rule reads it, or a service's settings have become stricter.
    pub fn judge_again(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
        earlier: &[Arc<Service>],
    ) -> Result<Decision, Refusal> {
        self.decide_in_each_view(caller, target.origin(), |view| {
            view.decide(target, headers, body, earlier)
        })
    }

    /// Whether a rule reads the body, so that it must be kept for `judge_again`.
    pub fn rules_read_body(&self, caller: Caller, target: &Target, headers: &HeaderMap) -> bool {
        (self.and_boundaries()).any(|policy| policy.reads_bodies)
            && (self.views(caller)).any(|view| {
                view.with_candidates(target, headers, |_| Some(()))
                    .is_some()
            })
    }

    /// The protocol that rules read this request as, which gives its refusal its form.
    pub fn protocol(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Option<Protocol> {
        (self.views(caller)).find_map(|view| view.protocol(target, headers))
    }
}

impl CallerPolicy<'_> {
    fn need(self, target: &Target, headers: &HeaderMap) -> Option<BodyNeed> {
        self.policy.may_read(target, headers).then_some(())?;
        let of_rules = self.with_candidates(target, headers, |rules| rules.need(target));
        of_rules.or_else(|| self.need_of_service(target, headers))
    }

    pub fn allow_tunnel(self, host: &Host, port: u16) -> Result<Permit, Refusal> {
        match self.admit(host, port)? {
            ConnectDecision::Tunnel(permit) => Ok(permit),
            _ => Err(Refusal::NoRule {
                service: None,
                why: format!("the policy has no opaque tunnel to {host}:{port}").into(),
            }),
        }
    }
    pub fn admit(self, host: &Host, port: u16) -> Result<ConnectDecision, Refusal> {
        self.policy.check_blocks(host)?;
        let service = (self.host_entries(host))
            .filter(|entry| entry.pattern.port == port)
            .map(|entry| &entry.services.first)
            .min_by_key(|service| (service.tunnel, service.index));
        match service {
            Some(service) if service.tunnel => {
                Ok(ConnectDecision::Tunnel(self.permit_for(Some(service))))
            }
            Some(service) if service.postgres.is_some() => Ok(ConnectDecision::Postgres),
            None if self.unmatched(host) == Unmatched::Deny && !self.observes_unlisted(host) => {
                Err(self.unlisted_refusal(host, &format!("{host}:{port}")))
            }
            _ => Ok(ConnectDecision::Inspect),
        }
    }

    /// `earlier` are the services whose checks the body has already passed.
    pub fn decide(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
        earlier: &[Arc<Service>],
    ) -> Result<Decision, Refusal> {
        let decision = self.decide_or_observe(target, headers, body)?;
        if self.policy.has_service_checks
            && let Some(service) = decision.permit().service()
            && (earlier.iter())
                .all(|earlier| service_checks::has_stricter_body_checks(service, earlier))
        {
            let checks = ServiceChecks {
                policy: self.policy,
                service,
                target,
                headers,
                body,
            };
            checks.run(|| self.protocol(target, headers))?;
        }
        Ok(decision)
    }

    /// What the service's checks need of a body that no rule reads.
    fn need_of_service(self, target: &Target, headers: &HeaderMap) -> Option<BodyNeed> {
        (self.policy.has_service_checks && service_checks::may_need_body(target, headers))
            .then_some(())?;
        let decision = self.decide_or_observe(target, headers, None).ok()?;
        let service = decision.permit().service()?;
        let max = service.max_body;
        service_checks::needs_body(service, target, headers).then_some(BodyNeed::Whole { max })
    }

    /// An `allow` rule must match every reading of the path, and any other rule only one.
    fn decide_readings_together(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        let origin = target.origin();
        self.policy.check_blocks(&origin.host)?;
        let groups: ServiceGroups = self.groups_at(origin).collect();
        if !groups.is_empty() {
            let evaluation = Evaluation::new(self, groups, target, headers)?;
            return match Candidates::find(&evaluation) {
                Some(candidates) => evaluation.decide_by_body(&candidates, body),
                None => evaluation.decide_by_head(),
            };
        }
        match self.unmatched(&origin.host) {
            Unmatched::Deny => Err(self.unlisted_refusal(&origin.host, &origin.to_string())),
            Unmatched::Observe => Ok(Decision::Permit(self.permit_for(None))),
            Unmatched::Ask => Ok(Decision::Ask(ApprovalRequired {
                permit: Permit {
                    asked: true,
                    ..self.permit_for(None)
                },
                message: None,
                plain: true,
                outer_rules: Vec::new(),
            })),
        }
    }

    fn protocol(self, target: &Target, headers: &HeaderMap) -> Option<Protocol> {
        self.with_candidates(target, headers, |rules| {
            Protocol::BY_PRECEDENCE.into_iter().find(|&p| rules.uses(p))
        })
    }

    /// Calls `inspect` with the rules that match the request head, if any of them reads the body.
    fn with_candidates<T>(
        self,
        target: &Target,
        headers: &HeaderMap,
        inspect: impl FnOnce(&Candidates) -> Option<T>,
    ) -> Option<T> {
        let groups: ServiceGroups = self.groups_at(target.origin()).collect();
        groups.read_bodies().then_some(())?;
        self.policy.check_blocks(&target.origin().host).ok()?;
        let evaluation = Evaluation::new(self, groups, target, headers).ok()?;
        inspect(&Candidates::find(&evaluation)?)
    }
}
