//! The verdict on a request of which only the audit log's fields are known: no query, headers or
//! body. Only rules are applied, and no service's checks.

use std::cell::Cell;

use http::HeaderMap;

use super::verdict::denied;
use super::view::{CallerPolicy, Evaluation};
use crate::common::{Refusal, Target};
use crate::policy::{Caller, Decision, Permit, Policy, Rule, RuleKind};
use crate::protocols::BufferedBody;

pub enum LoggedVerdict {
    Known(Result<Decision, Refusal>),
    /// It depends on something that the log does not hold, for this reason.
    Unknown(&'static str),
}

impl Policy {
    /// Unless `knows_params`, the values of the caller's parameters are made up.
    pub fn judge_logged(
        &self,
        caller: Caller,
        knows_params: bool,
        target: &Target,
    ) -> LoggedVerdict {
        let unknown = Cell::new(None);
        let decide = |view: CallerPolicy| match view.decide_logged(knows_params, target) {
            LoggedVerdict::Known(verdict) => verdict,
            // Another view may still be sure to refuse it.
            LoggedVerdict::Unknown(why) => {
                unknown.set(Some(why));
                Ok(Decision::Permit(view.permit_for(None)))
            }
        };
        let verdict = self.decide_in_each_view(caller, target.origin(), decide);
        match unknown.get().filter(|_| verdict.is_ok()) {
            Some(why) => LoggedVerdict::Unknown(why),
            None => LoggedVerdict::Known(verdict),
        }
    }
}

impl CallerPolicy<'_> {
    fn decide_logged(self, knows_params: bool, target: &Target) -> LoggedVerdict {
        let (headers, method) = (HeaderMap::new(), target.method());
        let groups = self.groups_at(target.origin()).collect();
        let evaluation = (self.policy.check_blocks(&target.origin().host))
            .and_then(|()| Evaluation::new(self, groups, target, &headers));
        let evaluation = match evaluation {
            Ok(evaluation) => evaluation,
            Err(refusal) => return LoggedVerdict::Known(Err(refusal)),
        };
        let facts = &evaluation.facts;
        let indexes = (evaluation.groups.iter()).flat_map(|it| [&it.deny, &it.ask, &it.allow]);
        let rules = indexes.flat_map(|index| index.all());
        let undecided: Vec<_> = (rules.filter_map(|&position| self.policy.rules.get(position)))
            .filter(|rule| rule.request.matches_method(method))
            .filter_map(|rule| Some((rule, missing_input(rule, knows_params)?)))
            .filter(|(rule, _)| rule.request.may_match_path(facts))
            .collect();
        let Some(&(_, why)) = undecided.first() else {
            let body = BufferedBody::new(&headers, &[], 0);
            return LoggedVerdict::Known(self.decide_or_observe(target, &headers, Some(&body)));
        };

        let certain = |kind| {
            evaluation.first_rule(kind, |rule| {
                missing_input(rule, knows_params).is_none() && rule.matches(method, facts)
            })
        };
        if let Some(rule) = certain(RuleKind::Deny) {
            return LoggedVerdict::Known(Err(denied(rule, None)));
        }
        let only_allow = (undecided.iter())
            .all(|(rule, _)| rule.effect.kind() == RuleKind::Allow && rule.decider().is_none());
        match certain(RuleKind::Allow) {
            Some(rule)
                if only_allow && certain(RuleKind::Ask).is_none() && !target.is_websocket() =>
            {
                LoggedVerdict::Known(Ok(Decision::Permit(Permit {
                    rule: Some(rule.name.clone()),
                    ..self.permit_for(Some(&rule.service))
                })))
            }
            _ => LoggedVerdict::Unknown(why),
        }
    }
}

fn missing_input(rule: &Rule, knows_params: bool) -> Option<&'static str> {
    let of_conditions = rule.all_conditions().find_map(|conditions| match () {
        () if conditions.body.is_some() => Some("a rule reads the body"),
        () if !conditions.query.is_empty() => Some("a rule reads the query"),
        () if !conditions.headers.is_empty() => Some("a rule reads a header"),
        () if !conditions.after.is_empty() => Some("a rule has `after`"),
        () => None,
    });
    let needs_params = !knows_params && !rule.params().is_empty();
    of_conditions
        .or(needs_params.then_some("the log lacks the sandbox's parameters"))
        .or(rule.decider().map(|_| "a decider is asked"))
}
