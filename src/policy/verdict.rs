//! From the rules that match to one verdict: `deny` beats `ask` beats `allow`.
//!
//! A request may stand for several things at once, by a method override or a batch. Each is
//! judged alone, and the request gets the worst of their verdicts.

use http::Method;

use super::action::Action;
use super::body::Candidate;
use super::facts::Facts;
use super::rule::{Grant, Kind, Limited};
use super::view::View;
use super::{Auth, Content, Decision, Permit, Question, Rule};
use crate::common::refusal::Refusal;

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
            return Err(denied(rule, None));
        }
        let mut tally = None;
        for method in facts.methods() {
            let first = |kind, wanted: &dyn Fn(&Rule) -> bool| {
                self.first(kind, facts, |rule| {
                    wanted(rule) && rule.matches(method, facts)
                })
            };
            let added = Tally::add(tally, facts, Action::default(), first);
            tally = Some(added.map_err(|gap| self.no_rule(gap, method, facts))?);
        }
        let none = || self.no_rule(Gap::NoRule, facts.target.method(), facts);
        let tally = tally.ok_or_else(none)?;
        Ok(tally.decision(self.permit(tally, facts, |_| None), facts, |_, _| false))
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
        let found = facts.sites.iter().filter_map(|site| {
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

    /// `meets` says whether the body meets a condition, if that can be told.
    pub fn permit(
        self,
        tally: Tally,
        facts: &Facts,
        meets: impl Fn(&Content) -> Option<bool>,
    ) -> Permit {
        let mut permit = self.permit_for(Some(&tally.rule.service));
        permit.rule = Some(tally.rule.name.clone());
        permit.asked = tally.rule.effect.kind() == Kind::Ask;
        permit.auth = match tally.auth {
            Auth::Inject if facts.methods().any(echoes_the_request) => Auth::None,
            auth => auth,
        };
        let counts = |Candidate { rule, excuses, .. }: Candidate| {
            (rule.fields.content.as_deref()).is_none_or(|own| meets(own) != Some(false))
                && !excuses
                    .into_iter()
                    .any(|excuse| meets(excuse) == Some(true))
        };
        let mut counted = Vec::new();
        for site in facts.sites.iter() {
            let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
            site.limited.find(folded, |position| {
                let rule = self.policy.rules.get(position);
                if let Some(Limited { when, limits }) = rule.and_then(|r| r.limited.as_deref())
                    && !counted.contains(&position)
                    && facts
                        .methods()
                        .any(|m| Candidate::of(when, m, facts).is_some_and(counts))
                {
                    counted.push(position);
                    permit.limits.extend_from_slice(limits);
                }
                false
            });
        }
        permit
    }
}

impl<'a> Tally<'a> {
    /// `agree` says whether the body meets the second condition wherever it meets the first.
    pub fn decision(
        self,
        permit: Permit,
        facts: &Facts,
        agree: impl Fn(&Content, &Content) -> bool,
    ) -> Decision {
        if !permit.asked {
            return Decision::Permit(permit);
        }
        let plain = self.rule.plain.as_deref().is_some_and(|plain| {
            let contents =
                (self.rule.fields.content.as_deref()).zip(plain.fields.content.as_deref());
            facts.methods().any(|method| plain.covers(method, facts))
                && contents.is_none_or(|(own, plain)| agree(own, plain))
        });
        let message = self.rule.message.clone();
        Decision::Ask(Question {
            permit,
            message,
            plain,
        })
    }

    /// `first` finds the first rule of a kind that matches the part and is wanted.
    pub fn add(
        so_far: Option<Self>,
        facts: &Facts,
        action: Action,
        first: impl Fn(Kind, &dyn Fn(&Rule) -> bool) -> Option<&'a Rule>,
    ) -> Result<Self, Gap> {
        // One service must grant every part, so that none borrows another's secret.
        let fits = |rule: &Rule| so_far.is_none_or(|t| t.rule.service.index == rule.service.index);
        let opens = |grant: &Grant| grant.also_websocket || !facts.target.is_websocket();
        let grants = |content: &Content| content.can_grant(action, facts.caller.params);
        let usable = |rule: &Rule| {
            fits(rule)
                && rule.effect.grant().is_some_and(opens)
                && rule.fields.content.as_deref().is_none_or(grants)
        };
        let rule = match first(Kind::Ask, &|_| true) {
            // An upgrade or a deletion is asked about too, but only a rule that names it lets it out.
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

pub fn denied(rule: &Rule, action: Option<String>) -> Refusal {
    let words = action.map(|action| format!("a deny rule covers {action}").into());
    Refusal::Denied {
        service: rule.service.name.clone(),
        rule: rule.name.clone(),
        message: rule.message.clone().or(words),
    }
}

/// TRACE and TRACK reply with the request, credential and all.
fn echoes_the_request(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| name.eq_ignore_ascii_case(method.as_str()))
}
