//! The refusal for a request that no rule allows: what was requested, and what is allowed instead.
//!
//! An agent reads it. It quotes rules and names their conditions, but no values except git refs.

use http::Method;

use super::candidates::Candidates;
use super::verdict::NotAllowed;
use super::view::{CallerPolicy, Evaluation};
use crate::common::text::truncate;
use crate::common::{Host, Refusal};
use crate::policy::lookup::hosts::ServiceGroup;
use crate::policy::request::RequestFacts;
use crate::policy::{Rule, RuleKind};
use crate::protocols::RequestAction;

const MAX_QUOTED: usize = 8;
const MAX_LENGTH: usize = 200;

impl CallerPolicy<'_> {
    /// For a host that no service inspects at the scheme and port that `asked` spells out.
    pub(super) fn unlisted_refusal(self, host: &Host, asked: &str) -> Refusal {
        let entry = self.host_entries(host).next();
        let service = entry.map(|entry| &entry.services.first);
        let why = match service.zip(entry) {
            None => match self.role {
                Some(role) => format!("no service of the role `{}` lists {asked}", role.name),
                None => format!("no service in the policy lists {asked}"),
            },
            Some((service, entry)) if service.tunnel => format!(
                "no service lists {asked} for requests; `{}` offers only an opaque tunnel, \
                 by CONNECT to port {}",
                service.name, entry.pattern.port
            ),
            Some((service, entry)) if service.postgres.is_some() => format!(
                "no service lists {asked} for requests; `{}` has this host only for PostgreSQL, \
                 on port {}",
                service.name, entry.pattern.port
            ),
            Some((service, entry)) => format!(
                "no service lists {asked}; `{}` has this host only as {} on port {}",
                service.name,
                entry.pattern.scheme.as_str(),
                entry.pattern.port
            ),
        };
        Refusal::NoRule {
            service: service.map(|service| service.name.clone()),
            why: why.into(),
        }
    }
}

impl Evaluation<'_> {
    pub fn no_rule_for_action(
        &self,
        not_allowed: NotAllowed,
        method: &Method,
        action: RequestAction,
        candidates: &Candidates,
    ) -> Refusal {
        let rules = candidates.0.iter().map(|candidate| candidate.rule);
        let rules: Vec<_> = rules.filter(|rule| rule.effect.grant().is_some()).collect();
        let what = (action.describe()).filter(|_| !self.facts.target.is_websocket());
        let (NotAllowed::NoRule, Some(what), Some(first)) = (&not_allowed, what, rules.first())
        else {
            return self.no_rule(not_allowed, method);
        };
        let allowed = (rules.iter()).filter_map(|rule| rule.conditions.body()?.quotable_patterns());
        let allowed = allowed.map(|patterns| with_params(patterns, &self.facts));
        let hint = action.hint(&Vec::from_iter(allowed.take(MAX_QUOTED)));
        let hint = hint.map(|hint| format!(". {hint}")).unwrap_or_default();
        Refusal::NoRule {
            service: Some(first.service.name.clone()),
            why: format!("the policy does not allow {what}{hint}").into(),
        }
    }

    pub fn no_rule(&self, not_allowed: NotAllowed, method: &Method) -> Refusal {
        let (facts, target, policy) = (&self.facts, self.facts.target, self.view.policy);
        let mut groups: Vec<&ServiceGroup> = self.groups.iter().collect();
        groups.sort_by_key(|group| group.first.index);
        groups.dedup_by_key(|group| group.first.index);

        let mut near = Vec::new();
        for group in &groups {
            let paths = || target.readings().map(|(text, _)| text);
            group.allow.find(paths, |position| {
                let rule = policy.rules.get(position);
                near.extend(rule.filter(|rule| rule.request.nearly_matches_path(facts)));
                near.len() >= MAX_QUOTED
            });
        }
        near.extend(self.first_rule(RuleKind::Ask, |rule| rule.matches(method, facts)));
        if let Some(rule) = http_only(&near, facts) {
            let name = &rule.name;
            let why = format!("the rule `{name}` does not allow a WebSocket upgrade");
            return Refusal::HttpOnly {
                service: rule.service.name.clone(),
                why: why.into(),
            };
        }
        let hint = if matches!(not_allowed, NotAllowed::SecondApproval) {
            "It falls under two `ask` rules; send a request for each".to_owned()
        } else if method != target.method() {
            "That is the method its override names; one service must allow both".to_owned()
        } else if let Some(rule) = near.iter().find(|rule| rule.request.matches_method(method)) {
            near_miss(rule, facts)
        } else if !near.is_empty() {
            format!("For this path it allows {}", quote(near.into_iter(), facts))
        } else {
            let all = groups.iter().flat_map(|group| group.allow.all());
            let rules = all.filter_map(|&position| policy.rules.get(position));
            format!("On this host it allows {}", quote(rules, facts))
        };
        let why = format!(
            "the policy has no rule for {} {}{}. {hint}",
            truncate(method.as_str(), 32),
            target.origin(),
            truncate(target.path(), MAX_LENGTH),
        );
        Refusal::NoRule {
            service: groups.first().map(|group| group.first.name.clone()),
            why: why.into(),
        }
    }
}

/// A rule for the path of an upgrade, if no rule for that path allows upgrades. Its method does not
/// matter, since a client falls back from the upgrade's GET to a POST.
fn http_only<'r>(near: &[&'r Rule], facts: &RequestFacts) -> Option<&'r Rule> {
    let opens = |rule: &&Rule| (rule.effect.grant()).is_some_and(|grant| grant.also_websocket);
    let is_for = |rule: &&Rule| rule.request.matches_path(facts, rule.service.literal_slash);
    let is_closed = facts.target.is_websocket() && !near.iter().any(opens);
    near.iter().copied().find(is_for).filter(|_| is_closed)
}

/// Why a rule with the right method and path does not apply.
fn near_miss(rule: &Rule, facts: &RequestFacts) -> String {
    let lacks_websocket = facts.target.is_websocket()
        && (rule.effect.grant()).is_some_and(|grant| !grant.also_websocket);
    let reason = if !rule.request.matches_path(facts, rule.service.literal_slash) {
        "matches only some of the ways in which servers read this path; \
         avoid `%2F`, `//`, `;`, double encoding and a final dot or space"
            .to_owned()
    } else if lacks_websocket {
        "does not allow a WebSocket upgrade".to_owned()
    } else {
        let conditions = &rule.conditions;
        let query = (conditions.query.iter()).map(|(name, _)| format!("query parameter `{name}`"));
        let headers = (conditions.headers.iter()).map(|(name, _)| format!("header `{name}`"));
        let body = conditions.body.iter().flat_map(|c| c.describe_inputs());
        let names: Vec<_> = query.chain(headers).chain(body).take(MAX_QUOTED).collect();
        match &names[..] {
            [] => "does not apply to this sandbox now".to_owned(),
            _ => format!("needs certain values in {}", names.join(" and ")),
        }
    };
    format!("The rule `{}` {reason}", rule.name)
}

fn quote<'a>(mut rules: impl Iterator<Item = &'a Rule>, facts: &RequestFacts) -> String {
    let quoted = |rule: &Rule| format!("`{}`", with_params(rule.request.as_str(), facts));
    let shown: Vec<_> = rules.by_ref().take(MAX_QUOTED).map(quoted).collect();
    match rules.next() {
        _ if shown.is_empty() => "nothing".to_owned(),
        Some(_) => format!("{} and more", shown.join(", ")),
        None => shown.join(", "),
    }
}

/// A pattern's text with this sandbox's parameters filled in.
fn with_params(pattern: &str, facts: &RequestFacts) -> String {
    let fill =
        |text: String, (name, value): (_, &String)| text.replace(&format!("${{{name}}}"), value);
    (facts.caller.params.iter()).fold(truncate(pattern, MAX_LENGTH).to_owned(), fill)
}
