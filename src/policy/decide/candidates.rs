//! The rules that match a request head, and still have to be matched against the body.

use http::Method;

use super::view::Evaluation;
use crate::common::{BODY_LIMIT, Target};
use crate::policy::request::RequestFacts;
use crate::policy::{Rule, RuleKind};
use crate::protocols::{BodyCondition, BodyNeed, Protocol};

/// In the policy's order.
pub struct Candidates<'a>(pub Vec<Candidate<'a>>);

pub struct Candidate<'a> {
    pub method: &'a Method,
    pub rule: &'a Rule,
    /// The body conditions of the `unless` entries that match the request head.
    pub exceptions: Vec<&'a BodyCondition>,
}

impl<'a> Candidates<'a> {
    /// `None` if no rule that matches the request head has a condition on the body.
    pub fn find(evaluation: &'a Evaluation) -> Option<Self> {
        if !evaluation.groups.read_bodies() {
            return None;
        }
        let (mut found, facts) = (Vec::new(), &evaluation.facts);
        for kind in [RuleKind::Deny, RuleKind::Ask, RuleKind::Allow] {
            evaluation.first_rule(kind, |rule| {
                let methods = facts.methods();
                found.extend(methods.filter_map(|method| Candidate::new(rule, method, facts)));
                false
            });
        }
        // The sort is stable, and each service's rules are in order already.
        found.sort_by_key(|candidate| candidate.rule.service.index);
        (found.iter().any(Candidate::reads_body)).then_some(Self(found))
    }

    pub fn need(&self, target: &Target) -> Option<BodyNeed> {
        let readers = self.0.iter().filter(|candidate| candidate.reads_body());
        let max = readers.map(|reader| reader.rule.service.max_body).min();
        BodyNeed::of(self.conditions(), target, max.unwrap_or(BODY_LIMIT))
    }

    pub fn uses(&self, protocol: Protocol) -> bool {
        self.conditions().any(|c| c.protocol() == Some(protocol))
    }

    pub fn conditions(&self) -> impl Iterator<Item = &'a BodyCondition> {
        self.0.iter().flat_map(Candidate::conditions)
    }
}

impl<'a> Candidate<'a> {
    pub fn new(rule: &'a Rule, method: &'a Method, facts: &RequestFacts) -> Option<Self> {
        rule.matches_head(method, facts).then_some(())?;
        // An `unless` entry without a body condition exempts the request outright.
        let entries = rule.matching_exceptions(method, facts);
        let exceptions = entries.map(|e| e.conditions.body());
        Some(Self {
            method,
            rule,
            exceptions: exceptions.collect::<Option<_>>()?,
        })
    }

    pub fn reads_body(&self) -> bool {
        self.conditions().next().is_some()
    }

    fn conditions(&self) -> impl Iterator<Item = &'a BodyCondition> {
        (self.rule.conditions.body().into_iter()).chain(self.exceptions.iter().copied())
    }
}
