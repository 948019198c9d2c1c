//! Combines the matching rules into one verdict: `deny` beats `ask` beats `allow`.
//!
//! A request has several parts if it has a method override or a batch. Each part is judged
//! separately, and the request gets the strictest of their verdicts.

use http::Method;

use super::candidates::Candidate;
use super::view::Evaluation;
use crate::common::Refusal;
use crate::policy::request::RequestFacts;
use crate::policy::{
    ApprovalRequired, Auth, Decision, Permit, Rule, RuleGrant, RuleKind, RuleTerms, Service,
};
use crate::protocols::{BodyCondition, RequestAction};

impl Evaluation<'_> {
    /// The verdict on a request whose body no rule reads.
    pub fn decide_by_head(&self) -> Result<Decision, Refusal> {
        let facts = &self.facts;
        let matches = |rule: &Rule| facts.methods().any(|method| rule.matches(method, facts));
        if let Some(rule) = self.first_rule(RuleKind::Deny, matches) {
            return Err(denied(rule, None));
        }
        let mut verdict = None;
        for method in facts.methods() {
            let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                self.first_rule(kind, |rule| wanted(rule) && rule.matches(method, facts))
            };
            let added = RunningVerdict::add(verdict, facts, RequestAction::default(), first);
            verdict = Some(added.map_err(|not_allowed| self.no_rule(not_allowed, method))?);
        }
        let verdict =
            verdict.ok_or_else(|| self.no_rule(NotAllowed::NoRule, facts.target.method()))?;
        Ok(verdict.decision(verdict.permit(self, |_| None), facts, |_, _| false))
    }
}

/// The deciding rule, over the parts of the request that have been allowed so far.
#[derive(Clone, Copy)]
pub struct RunningVerdict<'a> {
    rule: &'a Rule,
    auth: Auth,
}

/// Why a part of a request is not allowed.
pub enum NotAllowed {
    NoRule,
    /// It falls under a second `ask` rule, and one approval must not cover two rules.
    SecondApproval,
}

impl<'a> RunningVerdict<'a> {
    /// Adds one part. `first` finds the first rule of a kind that matches it and passes a filter.
    pub fn add(
        so_far: Option<Self>,
        facts: &RequestFacts,
        action: RequestAction,
        first: impl Fn(RuleKind, &dyn Fn(&Rule) -> bool) -> Option<&'a Rule>,
    ) -> Result<Self, NotAllowed> {
        // One service must grant every part, so that none borrows another's secret.
        let fits = |rule: &Rule| so_far.is_none_or(|t| t.rule.service.index == rule.service.index);
        let opens = |grant: &RuleGrant| grant.also_websocket || !facts.target.is_websocket();
        let grants = |body: &BodyCondition| body.can_grant(action, facts.caller.params);
        let usable = |rule: &Rule| {
            fits(rule)
                && rule.effect.grant().is_some_and(opens)
                && rule.conditions.body().is_none_or(grants)
        };
        let rule = match first(RuleKind::Ask, &|_| true) {
            // An `ask` also catches upgrades and deletions, but only a rule that names them grants
            // them.
            Some(ask) if usable(ask) => Some(ask),
            Some(ask) if fits(ask) => {
                let same = |rule: &Rule| usable(rule) && rule.service.index == ask.service.index;
                first(RuleKind::Allow, &same).and(Some(ask))
            }
            Some(_) => None,
            None => first(RuleKind::Allow, &usable),
        };
        let rule = rule.ok_or(NotAllowed::NoRule)?;
        let auth = rule.effect.grant().ok_or(NotAllowed::NoRule)?.auth;
        let Some(so_far) = so_far else {
            return Ok(Self { rule, auth });
        };
        let rule = match (so_far.rule.effect.kind(), rule.effect.kind()) {
            (RuleKind::Ask, RuleKind::Ask) if so_far.rule.name != rule.name => {
                return Err(NotAllowed::SecondApproval);
            }
            (_, RuleKind::Ask) => rule,
            _ => so_far.rule,
        };
        let auth = match auth == so_far.auth {
            true => auth,
            false => Auth::None,
        };
        Ok(Self { rule, auth })
    }

    pub fn service(self) -> &'a Service {
        &self.rule.service
    }

    /// `matches` says whether the body matches a condition. Where that is unknown (`None`), the
    /// rule's limits apply.
    pub fn permit(
        self,
        evaluation: &Evaluation,
        matches: impl Fn(&BodyCondition) -> Option<bool>,
    ) -> Permit {
        let (view, facts) = (evaluation.view, &evaluation.facts);
        let mut permit = view.permit_for(Some(&self.rule.service));
        permit.rule = Some(self.rule.name.clone());
        permit.asked = self.rule.effect.kind() == RuleKind::Ask;
        permit.auth = match self.auth {
            Auth::Inject if facts.methods().any(echoes_the_request) => Auth::None,
            auth => auth,
        };
        let counts = |candidate: Candidate| {
            (candidate.rule.conditions.body()).is_none_or(|own| matches(own) != Some(false))
                && !(candidate.exceptions.iter()).any(|e| matches(e) == Some(true))
        };
        let mut counted = Vec::new();
        for group in evaluation.groups.iter() {
            let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
            group.terms.find(folded, |position| {
                let rule = view.policy.rules.get(position);
                if let Some(RuleTerms {
                    when,
                    limits,
                    decider,
                }) = rule.and_then(|r| r.terms.as_deref())
                    && !counted.contains(&position)
                    && (facts.methods()).any(|m| Candidate::new(when, m, facts).is_some_and(counts))
                {
                    counted.push(position);
                    permit.limits.extend_from_slice(limits);
                    decider.iter().for_each(|it| permit.add_decider(it));
                }
                false
            });
        }
        permit
    }

    /// `implies` says whether the body matches the second condition wherever it matches the first.
    pub fn decision(
        self,
        permit: Permit,
        facts: &RequestFacts,
        implies: impl Fn(&BodyCondition, &BodyCondition) -> bool,
    ) -> Decision {
        if !permit.asked {
            return Decision::Permit(permit);
        }
        let plain = self.rule.as_allow.as_deref().is_some_and(|strict| {
            let conditions = self.rule.conditions.body().zip(strict.conditions.body());
            (facts.methods()).any(|method| strict.matches_head(method, facts))
                && conditions.is_none_or(|(own, strict)| implies(own, strict))
        });
        let message = self.rule.message.clone();
        Decision::Ask(ApprovalRequired {
            permit,
            message,
            plain,
            outer_rules: Vec::new(),
        })
    }
}

pub fn denied(rule: &Rule, action: Option<String>) -> Refusal {
    let words = action.map(|action| format!("a deny rule covers {action}").into());
    Refusal::Denied {
        service: rule.service.name.clone(),
        rule: rule.name.clone(),
        message: rule.message.clone().or(words),
    }
}

/// TRACE and TRACK echo the request back, including its credential.
fn echoes_the_request(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| name.eq_ignore_ascii_case(method.as_str()))
}
