//! The verdict on a request whose body some rule reads.
//!
//! The body is parsed in every way that a candidate rule needs before any rule is tried, so that an
//! unreadable body cannot fall through to a broader rule.

use super::candidates::{Candidate, Candidates};
use super::verdict::{NotAllowed, RunningVerdict, denied};
use super::view::Evaluation;
use crate::common::Refusal;
use crate::policy::{Decision, MatchMode, Rule, RuleKind};
use crate::protocols::{
    BodyCondition, BodyNeed, BodyRule, BufferedBody, ParsedRequest, unreadable,
};

/// A body condition, once the body has been parsed.
enum BodyCheck<'a> {
    Settled(bool),
    PerAction(&'a BodyCondition),
}

impl Evaluation<'_> {
    pub fn decide_by_body(
        &self,
        candidates: &Candidates,
        body: Option<&BufferedBody>,
    ) -> Result<Decision, Refusal> {
        let empty = BufferedBody::new(self.facts.headers, &[], 0);
        let decision = match (body, candidates.need(self.facts.target)) {
            (Some(body), Some(_)) => self.decide_actions(candidates, body),
            (_, None) => self.decide_actions(candidates, &empty),
            (None, Some(_)) => Err(unreadable(
                "a rule has to read its body, which is no longer at hand",
            )),
        };
        // If a rule denies the request whatever its body, that is the more useful reason to give.
        let always_denies =
            |c: &&Candidate| c.rule.effect.kind() == RuleKind::Deny && !c.reads_body();
        decision.map_err(|refusal| match candidates.0.iter().find(always_denies) {
            Some(denial) if refusal.rule().is_none() => denied(denial.rule, None),
            _ => refusal,
        })
    }

    fn decide_actions(
        &self,
        candidates: &Candidates,
        body: &BufferedBody,
    ) -> Result<Decision, Refusal> {
        let facts = &self.facts;
        let (target, params) = (facts.target, facts.caller.params);
        let wanted = |protocol| candidates.uses(protocol);
        let parsed = ParsedRequest::parse(target, body, facts.overrides_method(), wanted)?;
        let checks = self.checks(candidates, body)?;
        let actions = parsed.actions(target);
        let (mut verdict, mut not_allowed) = (None, None);
        for &action in &actions {
            action.check_readable(candidates.conditions())?;
            let holds = |check: &BodyCheck| match check {
                BodyCheck::Settled(holds) => Ok(*holds),
                BodyCheck::PerAction(condition) => condition.matches_action(action, params),
            };
            let mut matching = Vec::new();
            for (candidate, (own, exceptions)) in candidates.0.iter().zip(&checks) {
                let is_exempt =
                    || (exceptions.iter()).try_fold(false, |any, e| holds(e).map(|h| h || any));
                if holds(own)? && !is_exempt()? {
                    matching.push(candidate);
                }
            }
            let denies = |c: &&&Candidate| c.rule.effect.kind() == RuleKind::Deny;
            if let Some(denial) = matching.iter().find(denies) {
                return Err(denied(denial.rule, action.describe()));
            }
            for method in facts.methods() {
                let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                    let for_method = matching.iter().filter(|c| c.method == method);
                    (for_method.map(|c| c.rule)).find(|r| r.effect.kind() == kind && wanted(r))
                };
                // Keep going: a `deny` of a later action takes precedence over a missing rule.
                match RunningVerdict::add(verdict, facts, action, first) {
                    Ok(added) => verdict = Some(added),
                    Err(why) => not_allowed = not_allowed.or(Some((why, method, action))),
                }
            }
        }
        if let Some((why, method, action)) = not_allowed {
            return Err(self.no_rule_for_action(why, method, action, candidates));
        }
        let verdict = verdict.ok_or_else(|| self.no_rule(NotAllowed::NoRule, target.method()))?;

        let is_whole = matches!(candidates.need(target), Some(BodyNeed::Whole { .. }));
        let mut permit = verdict.permit(self, |condition| {
            if let Some(holds) = condition.matches_body(target, body, params) {
                return holds.ok().filter(|_| is_whole);
            }
            let mut each = (actions.iter()).map(|&a| condition.matches_action(a, params).ok());
            let first = each.next()?;
            first.filter(|_| each.all(|other| other == first))
        });
        if parsed.may_list_tools() {
            permit.tool_filter = Some(self.tool_filter(candidates, verdict.service()).into());
        }
        Ok(verdict.decision(permit, facts, |own, strict| {
            match strict.matches_body(target, body, params) {
                Some(holds) => matches!(holds, Ok(true)),
                None => actions.iter().all(|&action| {
                    matches!(own.matches_action(action, params), Ok(false))
                        || matches!(strict.matches_action(action, params), Ok(true))
                }),
            }
        }))
    }

    /// For each candidate, its own condition and those of its exceptions.
    fn checks<'c>(
        &self,
        candidates: &Candidates<'c>,
        body: &BufferedBody,
    ) -> Result<Vec<(BodyCheck<'c>, Vec<BodyCheck<'c>>)>, Refusal> {
        let (target, params) = (self.facts.target, self.facts.caller.params);
        // A path may have `allow` rules for both JSON and forms. If the body is readable as one
        // type, the rules for the other simply do not match, which allows nothing.
        let is_json = |c: &BodyCondition| matches!(c.rule, BodyRule::Json(_));
        let is_readable = |as_json: bool| {
            let mut whole = candidates.conditions().filter(|c| c.protocol().is_none());
            let first = whole.find(|c| c.mode == MatchMode::EveryReading && is_json(c) == as_json);
            first.is_some_and(|c| matches!(c.matches_body(target, body, params), Some(Ok(_))))
        };
        let (as_json, as_form) = (is_readable(true), is_readable(false));
        let check = |condition: &'c BodyCondition| {
            let is_other_type = if is_json(condition) { as_form } else { as_json };
            match condition.matches_body(target, body, params) {
                None => Ok(BodyCheck::PerAction(condition)),
                Some(Err(_)) if is_other_type && condition.mode == MatchMode::EveryReading => {
                    Ok(BodyCheck::Settled(false))
                }
                Some(holds) => holds.map(BodyCheck::Settled),
            }
        };
        let both = |candidate: &Candidate<'c>| {
            let own =
                (candidate.rule.conditions.body()).map_or(Ok(BodyCheck::Settled(true)), check)?;
            let exceptions = candidate.exceptions.iter().copied().map(check);
            Ok((own, exceptions.collect::<Result<_, _>>()?))
        };
        candidates.0.iter().map(both).collect()
    }
}
