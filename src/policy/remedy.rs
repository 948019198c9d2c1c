//! The narrowest rule that would allow a request which has none.
//!
//! A rule on the path alone would get round every condition that other rules put on that path. So
//! where there are such rules, the new one must be of their kind, or there is none.

use std::sync::Arc;

use http::HeaderMap;

use super::action::{Action, GitStep, GraphqlStep, Parsed};
use super::facts::Facts;
use super::view::View;
use super::{Auth, Caller, Policy, Protocol, Rule, Shape};
use crate::common::target::{Host, Target};
use crate::protocols::git::{self, Change};
use crate::protocols::{Body, graphql, mcp};

/// What the rule says beside the request's own method and path. The sandbox chose every name here.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    None,
    Websocket,
    Fetch,
    Push(String),
    Delete(String),
    Tool(String),
    Prompt(String),
    /// A type of operation, and a root field.
    Field(&'static str, String),
}

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remedy {
    /// The service that the rules must join, where others of their kind are.
    pub service: Option<Arc<str>>,
    /// A rule for each. None, if no narrow rule can be said.
    pub conditions: Vec<Condition>,
}

impl Policy {
    /// For a request that was refused as `no_rule`. `body` is as much as was read of it.
    pub fn remedy(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: &Body,
    ) -> Remedy {
        let found = View::new(self, caller).ok().and_then(|view| {
            let sites = view.sites_at(target.origin()).collect();
            view.remedy(&Facts::gather(caller, sites, target, headers).ok()?, body)
        });
        found.unwrap_or_default()
    }

    /// Whether a rule allows some spelling of this path, but only on conditions.
    pub fn has_conditions_for(&self, caller: Caller, target: &Target) -> bool {
        let headers = HeaderMap::new();
        let facts = Facts::gather(caller, Default::default(), target, &headers);
        match (View::new(self, caller), facts) {
            (Ok(view), Ok(facts)) => !view.conditional_rules(&facts).is_empty(),
            _ => false,
        }
    }

    /// Whether a rule of any role allows something on this host only on conditions.
    pub fn has_conditions_on(&self, host: &Host) -> bool {
        let groups: Vec<_> = self.claims.get(host).map(|claim| claim.group).collect();
        let hosts = || {
            groups
                .iter()
                .filter_map(|&g| Some(&self.services.get(g)?.hosts))
        };
        (self.rules.iter().filter(|rule| is_conditional(rule)))
            .any(|rule| hosts().any(|hosts| *hosts == rule.service.hosts))
    }

    /// Whether some service judges requests to this host, which a tunnel to it would get round.
    pub fn inspects(&self, host: &Host) -> bool {
        let mut services = self.claims.get(host).map(|c| self.services.get(c.group));
        services.any(|service| service.is_some_and(|service| !service.tunnel))
    }
}

impl<'a> View<'a> {
    /// On any port and for any method, since the origin may not tell those apart.
    fn conditional_rules(self, facts: &Facts) -> Vec<&'a Rule> {
        let sites = self.listings(&facts.target.origin().host).map(|l| &l.site);
        let positions = sites.flat_map(|site| site.allow.all().iter().chain(site.ask.all()));
        let rules = positions.filter_map(|&position| self.policy.rules.get(position));
        (rules.filter(|rule| is_conditional(rule) && rule.request.may_mean_path(facts))).collect()
    }

    fn remedy(self, facts: &Facts, body: &Body) -> Option<Remedy> {
        let (target, rules) = (facts.target, self.conditional_rules(facts));
        let just = |condition| Remedy {
            service: None,
            conditions: vec![condition],
        };
        if facts.methods().any(|method| method != target.method()) {
            return None;
        }
        let Some(first) = rules.first() else {
            // Even where no rule reads git yet, a rule on a push's path would let any ref through.
            return match git::read(target, body) {
                _ if target.is_websocket() => Some(just(Condition::Websocket)),
                Ok(git::Git::Fetch) if is_smart_fetch(target) => Some(just(Condition::Fetch)),
                _ if is_git(target) => None,
                _ => Some(just(Condition::None)),
            };
        };
        let protocol = by_name_alone(first)?;
        let is_alike = |rule: &&Rule| {
            by_name_alone(rule) == Some(protocol)
                && rule.request.matches_path(facts, rule.service.literal_slash)
                && rule.service.index == first.service.index
        };
        let is_here = |host: &super::HostPattern| host.has_scheme_and_port_of(target.origin());
        if target.is_websocket()
            || !rules.iter().all(is_alike)
            || !first.service.hosts.iter().any(is_here)
        {
            return None;
        }
        let is_granted = |action: &Action| {
            let mut own = rules
                .iter()
                .filter(|rule| rule.covers(target.method(), facts));
            own.any(|rule| {
                (rule.fields.content.as_ref()).is_some_and(|content| {
                    matches!(content.holds_for(*action, facts.caller.params), Ok(true))
                        && content.can_grant(*action, facts.caller.params)
                })
            })
        };
        let parsed = Parsed::read(facts, body, |wanted| wanted == protocol).ok()?;
        let refused = parsed.actions().into_iter().filter(|a| !is_granted(a));
        Some(Remedy {
            service: Some(first.service.name.clone()),
            conditions: (refused.map(|action| condition(action, target))).collect::<Option<_>>()?,
        })
    }
}

fn is_conditional(rule: &Rule) -> bool {
    rule.effect.grant().is_some() && !rule.fields.is_empty()
}

/// The protocol of a rule that asks only for names of refs, tools or fields. A new rule can match
/// that; it cannot repeat a condition on values, or the choice to send no secret.
fn by_name_alone(rule: &Rule) -> Option<Protocol> {
    let (fields, content) = (&rule.fields, rule.fields.content.as_ref()?);
    let on_values = match &content.shape {
        Shape::Mcp(rule) => !rule.arguments.0.is_empty(),
        Shape::Graphql(rule) => !rule.arguments.0.is_empty(),
        _ => false,
    };
    let usual = match rule.service.credential {
        Some(_) => Auth::Inject,
        None => Auth::Keep,
    };
    let on_head =
        !(fields.query.is_empty() && fields.headers.is_empty() && fields.after.is_empty());
    (content.protocol())
        .filter(|_| !on_values && !on_head && rule.effect.grant().is_some_and(|g| g.auth == usual))
}

fn condition(action: Action, target: &Target) -> Option<Condition> {
    Some(match (action.git, action.mcp, action.graphql) {
        (Some(GitStep::Fetch), ..) if is_smart_fetch(target) => Condition::Fetch,
        (Some(GitStep::Push(name, Change::Delete)), ..) => Condition::Delete(name.into()),
        (Some(GitStep::Push(name, _)), ..) => Condition::Push(name.into()),
        (_, Some(mcp::Action::Tool { name, .. }), _) => Condition::Tool(name.to_string()),
        (_, Some(mcp::Action::Prompt { name, .. }), _) => Condition::Prompt(name.to_string()),
        (.., Some(GraphqlStep::Field(kind, field))) => {
            let operation = match kind {
                graphql::Kind::Query => "query",
                graphql::Kind::Mutation => "mutation",
                graphql::Kind::Subscription => "subscription",
            };
            Condition::Field(operation, field.name.to_string())
        }
        _ => return None,
    })
}

fn is_smart_fetch(target: &Target) -> bool {
    (["/info/refs", "/git-upload-pack"].iter()).any(|end| target.path().ends_with(end))
}

/// Whether any reading of the path is one that a push uses.
fn is_git(target: &Target) -> bool {
    target.readings().any(|(path, _)| {
        let path = path.trim_end_matches('/').to_lowercase();
        (["/info/refs", "/git-receive-pack", "/info/lfs/objects/batch"].iter())
            .any(|end| path.ends_with(end))
    })
}
