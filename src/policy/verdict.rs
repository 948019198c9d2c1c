//! From the rules that match to one verdict: `deny` beats `ask` beats `allow`.
//!
//! A request may stand for several things at once, as it does with a method override. Each is
//! judged alone, and the request gets the worst of their verdicts.

use http::Method;

use super::facts::Facts;
use super::rule::{Grant, Kind};
use super::view::View;
use super::{Auth, Decision, Permit, Question, Rule};
use crate::refusal::Refusal;

/// The rule that decides, among those that have let a part of the request through so far.
#[derive(Clone, Copy)]
pub struct Tally<'a> {
    rule: &'a Rule,
    auth: Auth,
}

/// Why a part of a request cannot go with the rest.
pub enum Gap {
    NoRule,
    /// A grant for one `ask` rule must not carry another's requests through.
    SecondQuestion,
}

impl<'a> View<'a> {
    pub fn apply_rules(self, facts: &Facts) -> Result<Decision, Refusal> {
        let denial = |rule: &Rule| facts.methods().any(|method| rule.matches(method, facts));
        if let Some(rule) = self.first(Kind::Deny, facts, denial) {
            return Err(denied(rule));
        }
        let mut tally = None;
        for method in facts.methods() {
            let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                self.first(kind, facts, |rule| {
                    wanted(rule) && rule.matches(method, facts)
                })
            };
            let added = Tally::add(tally, facts, first);
            tally = Some(added.map_err(|gap| self.no_rule(gap, method, facts))?);
        }
        let none = || self.no_rule(Gap::NoRule, facts.target.method(), facts);
        Ok(self.decision(tally.ok_or_else(none)?, facts))
    }

    /// The first rule of a kind, in the policy's order, that passes `test`.
    pub fn first(
        self,
        kind: Kind,
        facts: &Facts,
        mut test: impl FnMut(&'a Rule) -> bool,
    ) -> Option<&'a Rule> {
        let rules = &self.policy.rules;
        let mut test = |position| rules.get(position).is_some_and(&mut test);
        let found = self.sites_at(facts.target.origin()).filter_map(|site| {
            let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
            // Every reading must match, so the first is enough to find the candidates.
            let standard = || facts.target.readings().take(1).map(|(text, _)| text);
            match kind {
                Kind::Allow => site.allow.find(standard, &mut test),
                Kind::Ask => site.ask.find(folded, &mut test),
                Kind::Deny => site.deny.find(folded, &mut test),
            }
        });
        rules.get(found.min()?)
    }

    fn decision(self, Tally { rule, mut auth }: Tally, facts: &Facts) -> Decision {
        if auth == Auth::Inject && facts.methods().any(echoes_the_request) {
            auth = Auth::None;
        }
        let asked = rule.effect.kind() == Kind::Ask;
        let permit = Permit {
            service: Some(rule.service.clone()),
            rule: Some(rule.name.clone()),
            auth,
            asked,
        };
        if asked {
            let message = rule.message.clone();
            return Decision::Ask(Question { permit, message });
        }
        Decision::Permit(permit)
    }
}

impl<'a> Tally<'a> {
    /// `first` finds the first rule of a kind that matches the part and is wanted.
    pub fn add(
        so_far: Option<Self>,
        facts: &Facts,
        first: impl Fn(Kind, &dyn Fn(&Rule) -> bool) -> Option<&'a Rule>,
    ) -> Result<Self, Gap> {
        // One service must grant every part, so that none borrows another's secret.
        let fits = |rule: &Rule| so_far.is_none_or(|t| t.rule.service.index == rule.service.index);
        let opens = |grant: &Grant| grant.also_websocket || !facts.target.is_websocket();
        let usable = |rule: &Rule| fits(rule) && rule.effect.grant().is_some_and(opens);
        let rule = match first(Kind::Ask, &|_| true) {
            // An upgrade is asked about too, but only a rule with `websocket` lets one out.
            Some(ask) if usable(ask) => Some(ask),
            Some(ask) if fits(ask) => {
                let same = |rule: &Rule| usable(rule) && rule.service.index == ask.service.index;
                first(Kind::Allow, &same).and(Some(ask))
            }
            Some(_) => None,
            None => first(Kind::Allow, &usable),
        };
        let rule = rule.ok_or(Gap::NoRule)?;
        let auth = rule.effect.grant().ok_or(Gap::NoRule)?.auth;
        let Some(so_far) = so_far else {
            return Ok(Self { rule, auth });
        };
        let rule = match (so_far.rule.effect.kind(), rule.effect.kind()) {
            (Kind::Ask, Kind::Ask) if so_far.rule.name != rule.name => {
                return Err(Gap::SecondQuestion);
            }
            (_, Kind::Ask) => rule,
            _ => so_far.rule,
        };
        let auth = if auth == so_far.auth {
            auth
        } else {
            Auth::None
        };
        Ok(Self { rule, auth })
    }
}

fn denied(rule: &Rule) -> Refusal {
    Refusal::Denied {
        service: rule.service.name.clone(),
        rule: rule.name.clone(),
        message: rule.message.clone(),
    }
}

/// TRACE and TRACK reply with the request, credential and all.
fn echoes_the_request(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| name.eq_ignore_ascii_case(method.as_str()))
}
