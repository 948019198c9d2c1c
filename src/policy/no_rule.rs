//! Words for a request that no rule allows: what was asked, and what would be allowed instead.
//!
//! An agent reads them. They quote rules and name conditions, but of values only git refs.

use http::Method;

use super::action::{Action, GitStep};
use super::content::Shape;
use super::facts::Facts;
use super::reach::Site;
use super::verdict::Gap;
use super::view::View;
use super::{Kind, Rule};
use crate::common::refusal::Refusal;
use crate::common::target::Host;
use crate::common::text::cut;

const MAX_QUOTED: usize = 8;
const MAX_LENGTH: usize = 200;

impl View<'_> {
    /// For a host that no service inspects at the scheme and port that `asked` spells out.
    pub(super) fn unlisted(self, host: &Host, asked: &str) -> Refusal {
        let listing = self.listings(host).next();
        let service = listing.map(|listing| &listing.site.first);
        let why = match service.zip(listing) {
            None => match self.role {
                Some(role) => format!("no service of the role `{}` lists {asked}", role.name),
                None => format!("no service in the policy lists {asked}"),
            },
            Some((service, listing)) if service.tunnel => format!(
                "no service lists {asked} for requests; `{}` offers only an opaque tunnel, \
                 by CONNECT to port {}",
                service.name, listing.pattern.port
            ),
            Some((service, listing)) => format!(
                "no service lists {asked}; `{}` has this host only as {} on port {}",
                service.name,
                listing.pattern.scheme.as_str(),
                listing.pattern.port
            ),
        };
        Refusal::NoRule {
            service: service.map(|service| service.name.clone()),
            why: why.into(),
        }
    }

    /// `rules` are those that the request's head meets.
    pub(super) fn no_rule_for_action<'r>(
        self,
        gap: Gap,
        method: &Method,
        action: Action,
        rules: impl Iterator<Item = &'r Rule>,
        facts: &Facts,
    ) -> Refusal {
        let rules: Vec<_> = rules.filter(|rule| rule.effect.grant().is_some()).collect();
        let what = action.describe().filter(|_| !facts.target.is_websocket());
        let (Gap::NoRule, Some(what), Some(first)) = (&gap, what, rules.first()) else {
            return self.no_rule(gap, method, facts);
        };
        let refs = rules
            .iter()
            .filter_map(|rule| match &rule.fields.content.as_ref()?.shape {
                Shape::Git(git) if git.before_push && !git.push.is_empty() => {
                    Some(filled(&git.push_text, facts))
                }
                _ => None,
            });
        let refs: Vec<_> = refs.take(MAX_QUOTED).collect();
        let hint = match action.git {
            Some(GitStep::Push(..)) if !refs.is_empty() => {
                format!(". It allows pushes to {}", refs.join(", "))
            }
            _ => String::new(),
        };
        Refusal::NoRule {
            service: Some(first.service.name.clone()),
            why: format!("the policy does not allow {what}{hint}").into(),
        }
    }

    pub(super) fn no_rule(self, gap: Gap, method: &Method, facts: &Facts) -> Refusal {
        let target = facts.target;
        let mut sites: Vec<&Site> = facts.sites.iter().collect();
        sites.sort_by_key(|site| site.first.index);
        sites.dedup_by_key(|site| site.first.index);

        let mut near = Vec::new();
        for site in &sites {
            let paths = || target.readings().map(|(text, _)| text);
            site.allow.find(paths, |position| {
                let rule = self.policy.rules.get(position);
                near.extend(rule.filter(|rule| rule.request.nearly_matches_path(facts)));
                near.len() >= MAX_QUOTED
            });
        }
        let asks = |rule: &Rule| rule.matches(method, facts);
        near.extend(self.first(Kind::Ask, facts, asks));
        if let Some(rule) = http_only(&near, facts) {
            let why = format!(
                "the rule `{}` does not allow a WebSocket upgrade",
                rule.name
            );
            return Refusal::HttpOnly {
                service: rule.service.name.clone(),
                why: why.into(),
            };
        }
        let hint = if matches!(gap, Gap::SecondQuestion) {
            "It falls under two `ask` rules; send a request for each".to_owned()
        } else if method != target.method() {
            "That is the method its override names; one service must allow both".to_owned()
        } else if let Some(rule) = near.iter().find(|rule| rule.request.matches_method(method)) {
            near_miss(rule, facts)
        } else if !near.is_empty() {
            format!("For this path it allows {}", quote(near.into_iter(), facts))
        } else {
            let all = sites.iter().flat_map(|site| site.allow.all());
            let rules = all.filter_map(|&position| self.policy.rules.get(position));
            format!("On this host it allows {}", quote(rules, facts))
        };
        let why = format!(
            "the policy has no rule for {} {}{}. {hint}",
            cut(method.as_str(), 32),
            target.origin(),
            cut(target.path(), MAX_LENGTH),
        );
        Refusal::NoRule {
            service: sites.first().map(|site| site.first.name.clone()),
            why: why.into(),
        }
    }
}

/// A rule for the path of an upgrade, if no rule for that path takes upgrades. Its method does not
/// matter, since a client falls back from the upgrade's GET to a POST.
fn http_only<'r>(near: &[&'r Rule], facts: &Facts) -> Option<&'r Rule> {
    let opens = |rule: &&Rule| (rule.effect.grant()).is_some_and(|grant| grant.also_websocket);
    let is_for = |rule: &&Rule| rule.request.matches_path(facts, rule.service.literal_slash);
    let is_closed = facts.target.is_websocket() && !near.iter().any(opens);
    near.iter().copied().find(is_for).filter(|_| is_closed)
}

/// Why a rule with the right method and path does not apply.
fn near_miss(rule: &Rule, facts: &Facts) -> String {
    let lacks_websocket = facts.target.is_websocket()
        && (rule.effect.grant()).is_some_and(|grant| !grant.also_websocket);
    let reason = if !rule.request.matches_path(facts, rule.service.literal_slash) {
        "matches only some of the ways in which servers read this path; \
         avoid `%2F`, `//`, `;`, double encoding and a final dot or space"
            .to_owned()
    } else if lacks_websocket {
        "does not allow a WebSocket upgrade".to_owned()
    } else {
        let fields = &rule.fields;
        let query = (fields.query.iter()).map(|(name, _)| format!("query parameter `{name}`"));
        let headers = (fields.headers.iter()).map(|(name, _)| format!("header `{name}`"));
        let content = fields
            .content
            .iter()
            .flat_map(|content| match &content.shape {
                Shape::Json(places) | Shape::Form(places) => (places
                    .0
                    .iter()
                    .map(|(place, _)| format!("the body's `{place}`")))
                .collect(),
                _ => vec!["the body".to_owned()],
            });
        let names: Vec<_> = query
            .chain(headers)
            .chain(content)
            .take(MAX_QUOTED)
            .collect();
        match &names[..] {
            [] => "does not apply to this sandbox now".to_owned(),
            _ => format!("needs certain values in {}", names.join(" and ")),
        }
    };
    format!("The rule `{}` {reason}", rule.name)
}

fn quote<'a>(mut rules: impl Iterator<Item = &'a Rule>, facts: &Facts) -> String {
    let quoted = |rule: &Rule| format!("`{}`", filled(rule.request.as_str(), facts));
    let shown: Vec<_> = rules.by_ref().take(MAX_QUOTED).map(quoted).collect();
    match rules.next() {
        _ if shown.is_empty() => "nothing".to_owned(),
        Some(_) => format!("{} and more", shown.join(", ")),
        None => shown.join(", "),
    }
}

/// A pattern's text as it stands for this sandbox.
fn filled(pattern: &str, facts: &Facts) -> String {
    let fill =
        |text: String, (name, value): (_, &String)| text.replace(&format!("${{{name}}}"), value);
    (facts.caller.params.iter()).fold(cut(pattern, MAX_LENGTH).to_owned(), fill)
}
