//! Advice on a refusal: whether a preset expects it, and the narrowest rule that would allow it.
//!
//! A rule on the path alone would bypass every condition that other rules put on that path. So
//! where there are such rules, the new one must be of their kind, or there is none.

use std::sync::Arc;

use http::HeaderMap;

use super::view::{CallerPolicy, Evaluation};
use crate::common::{Host, Refusal, Target};
use crate::policy::request::RequestFacts;
use crate::policy::{
    Auth, Caller, HostPattern, NamePattern, OptionalRequest, Policy, Rule, RuleKind, RuleLocation,
    Service,
};
use crate::protocols::{
    BufferedBody, ParsedRequest, Protocol, RemedyCondition, RequestAction, first_remedy,
};

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remedy {
    /// The service to add the rules to, if it already has conditional rules for the path.
    pub service: Option<Arc<str>>,
    /// One for each new rule. Empty if no narrow rule would allow the request.
    pub conditions: Vec<RemedyCondition>,
}

impl Policy {
    /// Whether a preset of the caller's expects this refusal. A block, or a `deny` rule from the
    /// policy file itself, is never expected.
    pub fn is_expected_refusal(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        refusal: &Refusal,
    ) -> bool {
        let origin = target.origin();
        let services = self.services_of(caller.role).iter();
        let listed = services.flat_map(|service| &service.optional_requests);
        let is_here = |it: &&OptionalRequest| it.host.as_ref().is_none_or(|h| *h == origin.host);
        let listed: Vec<_> = listed.filter(is_here).collect();
        if listed.is_empty() || !matches!(refusal, Refusal::NoRule { .. } | Refusal::Denied { .. })
        {
            return false;
        }
        let evaluate =
            |view| Evaluation::new(view, view.groups_at(origin).collect(), target, headers);
        let Ok(evaluation) = CallerPolicy::new(self, caller).and_then(evaluate) else {
            return false;
        };
        let facts = &evaluation.facts;
        let is_own = |rule: &Rule| {
            matches!(rule.location, RuleLocation::Line(_))
                && facts.methods().any(|m| rule.matches_head(m, facts))
        };
        (listed.iter()).any(|optional| optional.request.matches_path(facts, false))
            && (refusal.rule().is_none() || evaluation.first_rule(RuleKind::Deny, is_own).is_none())
    }

    /// For a request that was refused as `no_rule`. `body` is as much as was read of it.
    pub fn remedy(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
        body: &BufferedBody,
    ) -> Remedy {
        let find = |view: CallerPolicy| {
            view.remedy(&RequestFacts::new(caller, target, headers).ok()?, body)
        };
        (CallerPolicy::new(self, caller).ok().and_then(find)).unwrap_or_default()
    }

    /// Whether a rule allows some spelling of this path, but only on conditions.
    pub fn has_conditions_for(&self, caller: Caller, target: &Target) -> bool {
        let headers = HeaderMap::new();
        let facts = RequestFacts::new(caller, target, &headers);
        match (CallerPolicy::new(self, caller), facts) {
            (Ok(view), Ok(facts)) => !view.conditional_rules(&facts).is_empty(),
            _ => false,
        }
    }

    /// Whether a rule of any role allows something on this host only on conditions.
    pub fn has_conditions_on(&self, host: &Host) -> bool {
        let hosts = Vec::from_iter(self.services_listing(host).map(|it| &it.hosts));
        (self.rules.iter()).any(|rule| is_conditional(rule) && hosts.contains(&&rule.service.hosts))
    }

    /// Whether some service judges requests to this host, which a tunnel to it would bypass.
    pub fn inspects(&self, host: &Host) -> bool {
        self.services_listing(host).any(|service| !service.tunnel)
    }

    /// For the operator, if this host is refused although a lone `**` has its port.
    pub fn explain_catch_all(&self, role: &str, host: &Host, port: u16) -> Option<String> {
        let own = self.services_of(role).iter();
        let entries = own.flat_map(|service| service.hosts.iter().map(move |it| (service, it)));
        let entries = entries.filter(|(_, it)| it.port == port && it.names.matches(host));
        let (any, named): (Vec<_>, Vec<_>) =
            entries.partition(|(_, it)| it.names == NamePattern::All);
        let (service, any) = *any.first().filter(|_| named.is_empty())?;
        let team = self.role(role).map_or(&None, |role| &role.team);
        let other = (self.services_listing(host))
            .find(|other| other.is_visible_to(team) && other.hosts != service.hosts)?;
        let names = NamePattern::Exact(host.clone());
        Some(format!(
            "`{any}` leaves out the hosts that other services list, and `{}` lists this one. To \
         allow it, add `{}` to the `hosts` of `{}`",
            other.name,
            HostPattern { names, ..*any },
            service.name
        ))
    }

    /// The first service of each group that lists this host.
    fn services_listing(&self, host: &Host) -> impl Iterator<Item = &Arc<Service>> {
        (self.listed_by.get(host)).filter_map(|&id| self.services.get(id))
    }
}

impl<'a> CallerPolicy<'a> {
    /// The conditional rules for this path on any port and method, which an origin may not tell
    /// apart.
    fn conditional_rules(self, facts: &RequestFacts) -> Vec<&'a Rule> {
        let entries = self.host_entries(&facts.target.origin().host);
        let groups = entries.map(|entry| &entry.services);
        let positions = groups.flat_map(|group| group.allow.all().iter().chain(group.ask.all()));
        let rules = positions.filter_map(|&position| self.policy.rules.get(position));
        (rules.filter(|rule| is_conditional(rule) && rule.request.may_match_path(facts))).collect()
    }

    fn remedy(self, facts: &RequestFacts, body: &BufferedBody) -> Option<Remedy> {
        let (target, rules) = (facts.target, self.conditional_rules(facts));
        if facts.overrides_method() {
            return None;
        }
        let Some(first) = rules.first() else {
            let condition = match target.is_websocket() {
                true => RemedyCondition::Websocket,
                false => first_remedy(target, body)?,
            };
            return Some(Remedy {
                service: None,
                conditions: vec![condition],
            });
        };
        let protocol = by_name_only(first)?;
        let is_alike = |rule: &&Rule| {
            by_name_only(rule) == Some(protocol)
                && rule.request.matches_path(facts, rule.service.literal_slash)
                && rule.service.index == first.service.index
        };
        let is_here = |host: &HostPattern| host.has_scheme_and_port_of(target.origin());
        if target.is_websocket()
            || !rules.iter().all(is_alike)
            || !first.service.hosts.iter().any(is_here)
        {
            return None;
        }
        let params = facts.caller.params;
        let is_granted = |&action: &RequestAction| {
            let matching = (rules.iter()).filter(|rule| rule.matches_head(target.method(), facts));
            (matching.filter_map(|rule| rule.conditions.body())).any(|c| {
                matches!(c.matches_action(action, params), Ok(true)) && c.can_grant(action, params)
            })
        };
        let parsed = ParsedRequest::parse(target, body, false, |p| p == protocol).ok()?;
        let refused = (parsed.actions(target).into_iter()).filter(|action| !is_granted(action));
        Some(Remedy {
            service: Some(first.service.name.clone()),
            conditions: (refused.map(|action| action.remedy(target))).collect::<Option<_>>()?,
        })
    }
}

fn is_conditional(rule: &Rule) -> bool {
    rule.effect.grant().is_some() && !rule.conditions.is_empty()
}

/// The protocol of a rule that asks only for names of refs, tools or fields. A new rule can match
/// that; it cannot repeat a condition on values, or the choice to send no secret.
fn by_name_only(rule: &Rule) -> Option<Protocol> {
    let usual = match rule.service.credential {
        Some(_) => Auth::Inject,
        None => Auth::Keep,
    };
    let condition = rule.conditions.body().filter(|c| c.is_by_name_only())?;
    let is_plain = !rule.conditions.has_head_conditions() && rule.effect.grant()?.auth == usual;
    condition.protocol().filter(|_| is_plain)
}
