//! The verdict where rules read the body.
//!
//! The request's head picks the candidate rules. The body is then read in each way that one of them
//! needs, before any is tried, so that an unreadable body cannot fall through to a broader rule.

use http::Method;

use super::action::{Action, GraphqlStep, Parsed};
use super::content::{Content, Protocol, Shape};
use super::facts::Facts;
use super::tools::ToolFilter;
use super::verdict::{Gap, Tally, denied};
use super::view::View;
use super::{Decision, Kind, Match, Rule};
use crate::common::refusal::Refusal;
use crate::protocols::{Body, git};

/// How much of a request's body the policy has to see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyNeed {
    Whole {
        max: usize,
    },
    /// The commands at the start of a push. The pack streams.
    GitCommands {
        max: usize,
    },
}

/// A rule whose conditions on the head are met.
pub struct Candidate<'a> {
    method: &'a Method,
    pub rule: &'a Rule,
    /// What each entry of `unless` that the head meets asks of the body.
    pub excuses: Vec<&'a Content>,
}

/// In the policy's order.
pub struct Candidates<'a>(Vec<Candidate<'a>>);

/// A condition, once the body has been read.
enum Check<'a> {
    Settled(bool),
    PerAction(&'a Content),
}

impl<'a> View<'a> {
    /// `None` if no rule that the head meets has a condition on the body.
    pub fn candidates<'f>(self, facts: &'f Facts) -> Option<Candidates<'f>>
    where
        'a: 'f,
    {
        if !facts.sites.read_bodies() {
            return None;
        }
        let mut found = Vec::new();
        for kind in [Kind::Deny, Kind::Ask, Kind::Allow] {
            self.first(kind, facts, |rule| {
                found.extend(
                    facts
                        .methods()
                        .filter_map(|m| Candidate::of(rule, m, facts)),
                );
                false
            });
        }
        // Each service's rules come in order already.
        found.sort_by_key(|candidate| candidate.rule.service.index);
        let candidates = Candidates(found);
        let reads = candidates.contents().next().is_some();
        reads.then_some(candidates)
    }

    pub fn apply_to_body(
        self,
        candidates: &Candidates,
        facts: &Facts,
        body: Option<&Body>,
    ) -> Result<Decision, Refusal> {
        let empty = Body::new(facts.headers, &[], 0);
        let judged = match (body, candidates.need(facts)) {
            (Some(body), Some(_)) => self.judge_actions(candidates, facts, body),
            (_, None) => self.judge_actions(candidates, facts, &empty),
            (None, Some(_)) => Err(Refusal::UnreadableBody(
                "a rule has to read its body, which is no longer at hand".into(),
            )),
        };
        // A rule that refuses whatever the body holds is the more useful thing to hear of.
        judged.map_err(
            |refusal| match candidates.0.iter().find(|c| c.always_denies()) {
                Some(Candidate { rule, .. }) if refusal.rule().is_none() => denied(rule, None),
                _ => refusal,
            },
        )
    }

    fn judge_actions(
        self,
        candidates: &Candidates,
        facts: &Facts,
        body: &Body,
    ) -> Result<Decision, Refusal> {
        let parsed = Parsed::read(facts, body, |protocol| candidates.speak(protocol))?;
        let checks = candidates.checks(facts, body)?;
        let (actions, params) = (parsed.actions(), facts.caller.params);
        let (mut tally, mut gap) = (None, None);
        for &action in &actions {
            candidates.check_persisted(action)?;
            let holds = |check: &Check| match check {
                Check::Settled(holds) => Ok(*holds),
                Check::PerAction(content) => content.holds_for(action, params),
            };
            let mut matching = Vec::new();
            for (candidate, (own, excuses)) in candidates.0.iter().zip(&checks) {
                let excused =
                    || (excuses.iter()).try_fold(false, |any, e| holds(e).map(|h| h || any));
                if holds(own)? && !excused()? {
                    matching.push(candidate);
                }
            }
            if let Some(denial) = matching.iter().find(|c| c.rule.effect.kind() == Kind::Deny) {
                return Err(denied(denial.rule, action.describe()));
            }
            for method in facts.methods() {
                let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                    let rules = matching
                        .iter()
                        .filter(|c| c.method == method)
                        .map(|c| c.rule);
                    rules
                        .filter(|rule| rule.effect.kind() == kind)
                        .find(|rule| wanted(rule))
                };
                // A later action may yet be denied, which counts for more than a missing rule.
                match Tally::add(tally, facts, action, first) {
                    Ok(added) => tally = Some(added),
                    Err(why) => gap = gap.or(Some((why, method, action))),
                }
            }
        }
        if let Some((why, method, action)) = gap {
            let rules = candidates.0.iter().map(|candidate| candidate.rule);
            return Err(self.no_rule_for_action(why, method, action, rules, facts));
        }
        let tally = tally.ok_or_else(|| self.no_rule(Gap::NoRule, facts.target.method(), facts))?;

        // Where it cannot be told whether a rule's limits apply, they do.
        let is_whole = matches!(candidates.need(facts), Some(BodyNeed::Whole { .. }));
        let meets = |content: &Content| match content.holds_for_body(body, facts) {
            Some(_) if !is_whole => None,
            Some(holds) => holds.ok(),
            None => {
                let mut each = actions.iter().map(|&a| content.holds_for(a, params).ok());
                let first = each.next()?;
                first.filter(|_| each.all(|other| other == first))
            }
        };
        let mut permit = self.permit(tally, facts, meets);
        if parsed.mcp.as_ref().is_some_and(|mcp| mcp.may_list_tools()) {
            let filter = match (facts.target.method(), &permit.service) {
                (&Method::GET, Some(service)) => {
                    ToolFilter::of_service(self.policy, service, facts)
                }
                _ => ToolFilter::new(&candidates.0, params),
            };
            permit.mcp_filter = Some(filter.into());
        }
        let agree = |own: &Content, plain: &Content| match plain.holds_for_body(body, facts) {
            Some(holds) => matches!(holds, Ok(true)),
            None => actions.iter().all(|&action| {
                matches!(own.holds_for(action, params), Ok(false))
                    || matches!(plain.holds_for(action, params), Ok(true))
            }),
        };
        Ok(tally.decision(permit, facts, agree))
    }
}

impl<'a> Candidate<'a> {
    pub fn of(rule: &'a Rule, method: &'a Method, facts: &Facts) -> Option<Self> {
        rule.covers(method, facts).then_some(())?;
        let excuses = rule.excuses(method, facts);
        Some(Self {
            method,
            rule,
            // An excuse that asks nothing of the body has lifted the rule already.
            excuses: excuses
                .map(|e| e.fields.content.as_deref())
                .collect::<Option<_>>()?,
        })
    }

    /// The rule as it would stand for a POST that meets its head.
    pub fn supposed(rule: &'a Rule) -> Self {
        let excuses = rule
            .unless
            .iter()
            .filter_map(|e| e.fields.content.as_deref());
        Self {
            method: &Method::POST,
            rule,
            excuses: excuses.collect(),
        }
    }

    fn contents(&self) -> impl Iterator<Item = &'a Content> {
        let own = self.rule.fields.content.as_deref();
        own.into_iter().chain(self.excuses.iter().copied())
    }

    fn always_denies(&self) -> bool {
        self.rule.effect.kind() == Kind::Deny && self.contents().next().is_none()
    }
}

impl<'a> Candidates<'a> {
    pub fn need(&self, facts: &Facts) -> Option<BodyNeed> {
        let reading = self.0.iter().filter(|c| c.contents().next().is_some());
        let max = reading
            .map(|candidate| candidate.rule.service.max_body)
            .min();
        let max = max.unwrap_or(crate::common::body::BODY_LIMIT);
        let only_git = self.contents().all(|c| c.protocol() == Some(Protocol::Git));
        match only_git.then(|| git::needs(facts.target)) {
            Some(git::Needs::Nothing) => None,
            Some(git::Needs::Commands) => Some(BodyNeed::GitCommands { max }),
            Some(git::Needs::Whole) | None => Some(BodyNeed::Whole { max }),
        }
    }

    /// A `git` rule often spans a whole host, so it gives way to the others.
    pub fn protocol(&self) -> Option<Protocol> {
        let all = [Protocol::Mcp, Protocol::Graphql, Protocol::Git];
        all.into_iter().find(|&protocol| self.speak(protocol))
    }

    fn speak(&self, protocol: Protocol) -> bool {
        self.contents().any(|c| c.protocol() == Some(protocol))
    }

    fn contents(&self) -> impl Iterator<Item = &'a Content> {
        self.0.iter().flat_map(Candidate::contents)
    }

    /// For each candidate, its own condition and its excuses.
    fn checks(
        &self,
        facts: &Facts,
        body: &Body,
    ) -> Result<Vec<(Check<'a>, Vec<Check<'a>>)>, Refusal> {
        // A path may take either type. The other's rules then do not match, which lets nothing out.
        let is_read = |wanted: fn(&Shape) -> bool| {
            let first = self
                .contents()
                .find(|c| c.mode == Match::Surely && wanted(&c.shape));
            first.is_some_and(|c| matches!(c.holds_for_body(body, facts), Some(Ok(_))))
        };
        let as_json = is_read(|shape| matches!(shape, Shape::Json(_)));
        let as_form = is_read(|shape| matches!(shape, Shape::Form(_)));
        let check = |content: &'a Content| {
            let other_type = match content.shape {
                Shape::Json(_) => as_form,
                _ => as_json,
            };
            match content.holds_for_body(body, facts) {
                None => Ok(Check::PerAction(content)),
                Some(Err(_)) if other_type && content.mode == Match::Surely => {
                    Ok(Check::Settled(false))
                }
                Some(holds) => holds.map(Check::Settled),
            }
        };
        let both = |candidate: &Candidate<'a>| {
            let own = candidate.rule.fields.content.as_deref();
            let excuses = candidate.excuses.iter().map(|&content| check(content));
            Ok((
                own.map_or(Ok(Check::Settled(true)), check)?,
                excuses.collect::<Result<_, _>>()?,
            ))
        };
        self.0.iter().map(both).collect()
    }

    /// No rule can tell what a query without text does, unless the policy has vouched for it.
    fn check_persisted(&self, action: Action) -> Result<(), Refusal> {
        let Some(GraphqlStep::Persisted(id)) = action.graphql else {
            return Ok(());
        };
        let lists = |content: &Content| match &content.shape {
            Shape::Graphql(rule) => rule.persisted.iter().any(|listed| listed == id),
            _ => false,
        };
        let why = "it names a persisted query that the policy does not list; send the query's text";
        (self.contents().any(lists).then_some(())).ok_or(Refusal::UnreadableBody(why.into()))
    }
}
