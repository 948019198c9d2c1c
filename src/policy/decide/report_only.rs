//! `enforce: false`: a request that has no rule goes out without a secret.

use http::HeaderMap;

use super::view::{CallerPolicy, Evaluation};
use crate::common::{Host, Origin, Refusal, Target};
use crate::policy::lookup::hosts::ServiceGroups;
use crate::policy::{Decision, Permit, Rule, RuleKind, Team};
use crate::protocols::BufferedBody;

impl CallerPolicy<'_> {
    pub(super) fn decide_or_observe(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        self.decide_by_rules(target, headers, body)
            .or_else(|refusal| {
                let is_no_rule = matches!(refusal, Refusal::NoRule { .. });
                let permit = is_no_rule.then(|| self.observed_permit(target.origin()));
                let permit = permit.flatten().filter(|_| !self.may_ask(target, headers));
                permit.map(Decision::Permit).ok_or(refusal)
            })
    }

    /// The terms for a request to `origin` that has no rule. `None` if it is refused.
    pub fn observed_permit(self, origin: &Origin) -> Option<Permit> {
        let groups: ServiceGroups = self.groups_at(origin).collect();
        let service = groups.iter().map(|it| &it.first).min_by_key(|it| it.index);
        let is_observed = match service {
            Some(_) => self.is_report_only(&groups),
            None => self.observes_unlisted(&origin.host),
        };
        is_observed.then(|| {
            let permit = self.permit_for(service);
            Permit {
                observed: true,
                auth: service.map_or(permit.auth, |service| service.auth_without_rule),
                ..permit
            }
        })
    }

    /// One enforced service keeps its hosts enforced, unless the role is not. A team's role cannot
    /// relax a service that the policy gave it.
    pub(super) fn is_report_only(self, groups: &ServiceGroups) -> bool {
        let relaxes = |team: &Team| {
            self.role
                .is_some_and(|role| !role.is_enforced && role.team == *team)
        };
        !self.caller.enforces_all
            && groups
                .iter()
                .all(|group| !group.is_enforced || relaxes(&group.first.team))
    }

    /// Another port or scheme of a host must not be a way round its `deny` and `ask` rules.
    pub fn observes_unlisted(self, host: &Host) -> bool {
        self.is_report_only_role()
            && (self.host_entries(host).map(|entry| &entry.services))
                .all(|group| group.deny.all().is_empty() && group.ask.all().is_empty())
    }

    fn is_report_only_role(self) -> bool {
        !self.caller.enforces_all && self.role.is_some_and(|role| !role.is_enforced)
    }

    /// A batch or an upgrade can have no rule as a whole, though a part of it needs approval.
    fn may_ask(self, target: &Target, headers: &HeaderMap) -> bool {
        let groups = self.groups_at(target.origin()).collect();
        let Ok(evaluation) = Evaluation::new(self, groups, target, headers) else {
            return true;
        };
        let facts = &evaluation.facts;
        let matches = |rule: &Rule| {
            let applies = |method| match rule.reads_body() {
                true => rule.matches_head(method, facts),
                false => rule.matches(method, facts),
            };
            facts.methods().any(applies)
        };
        evaluation.first_rule(RuleKind::Ask, matches).is_some()
    }
}
