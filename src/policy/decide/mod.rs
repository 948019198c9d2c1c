//! From a request to a verdict. `view` finds the caller's services for the host, and `verdict`
//! applies their rules, through `body` if one reads the body. `service_checks` runs last.

mod body;
mod candidates;
mod no_rule;
mod postgres;
mod readings;
mod remedy;
mod service_checks;
mod tools;
mod verdict;
mod view;

use http::HeaderMap;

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
        let may_check = self.has_service_checks && service_checks::may_need_body(target, headers);
        if !self.reads_bodies && !may_check {
            return None;
        }
        let view = CallerPolicy::new(self, caller).ok()?;
        let of_rules = view.with_candidates(target, headers, |rules| rules.need(target));
        of_rules.or_else(|| may_check.then(|| view.need_of_service(target, headers))?)
    }

    /// A request whose body is needed but not given is refused.
    pub fn judge(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        CallerPolicy::new(self, caller)?.decide(target, headers, body, None)
    }

    /// Judges a request that the service `earlier` has already allowed. The body is needed only if a
    /// rule reads it, or the service's settings have become stricter.
    pub fn judge_again(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
        earlier: &Service,
    ) -> Result<Decision, Refusal> {
        CallerPolicy::new(self, caller)?.decide(target, headers, body, Some(earlier))
    }

    /// Whether a rule reads the body, so that it must be kept for `judge_again`.
    pub fn rules_read_body(&self, caller: Caller, target: &Target, headers: &HeaderMap) -> bool {
        let reads = |view: CallerPolicy| view.with_candidates(target, headers, |_| Some(()));
        self.reads_bodies && CallerPolicy::new(self, caller).is_ok_and(|view| reads(view).is_some())
    }

    /// The protocol that rules read this request as, which gives its refusal its form.
    pub fn protocol(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Option<Protocol> {
        let view = CallerPolicy::new(self, caller).ok()?;
        view.protocol(target, headers)
    }
}

impl CallerPolicy<'_> {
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
            None if self.unmatched(host) == Unmatched::Deny => {
                Err(self.unlisted_refusal(host, &format!("{host}:{port}")))
            }
            _ => Ok(ConnectDecision::Inspect),
        }
    }

    /// `earlier` is the service whose checks the body has already passed, if any.
    pub fn decide(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
        earlier: Option<&Service>,
    ) -> Result<Decision, Refusal> {
        let decision = self.decide_by_rules(target, headers, body)?;
        if self.policy.has_service_checks
            && let Some(service) = decision.permit().service()
            && earlier
                .is_none_or(|earlier| service_checks::has_stricter_body_checks(service, earlier))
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
        let decision = self.decide_by_rules(target, headers, None).ok()?;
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
