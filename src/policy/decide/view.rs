//! The part of the policy that applies to one caller, and to one request.

use std::sync::Arc;

use http::HeaderMap;

use crate::common::{Host, Origin, Refusal, Target};
use crate::policy::lookup::hosts::{HostEntry, HostIndex, ServiceGroup, ServiceGroups};
use crate::policy::request::RequestFacts;
use crate::policy::{Auth, Caller, Permit, Policy, Role, Rule, RuleKind, Service, Team, Unmatched};

#[derive(Clone, Copy)]
pub struct CallerPolicy<'a> {
    pub policy: &'a Policy,
    pub role: Option<&'a Role>,
    pub caller: Caller<'a>,
    host_index: &'a HostIndex,
}

impl<'a> CallerPolicy<'a> {
    /// A reload can leave a sandbox with a role that is gone, or without a value that it now needs.
    pub fn new(policy: &'a Policy, caller: Caller<'a>) -> Result<Self, Refusal> {
        let refuse = |why: &'static str| Refusal::NoRule {
            service: None,
            why: why.into(),
        };
        let (role, host_index) = match (&policy.anonymous_index, policy.by_role.get(caller.role)) {
            (Some(host_index), _) => (None, host_index),
            (None, Some((role, host_index))) => (Some(&**role), host_index),
            (None, None) => return Err(refuse("this sandbox's role is not in the policy")),
        };
        let mut needed = role.iter().flat_map(|role| &role.params);
        if !needed.all(|name| caller.params.contains_key(name)) {
            return Err(refuse("this sandbox lacks a parameter that its role needs"));
        }
        Ok(Self {
            policy,
            role,
            caller,
            host_index,
        })
    }

    /// A permit with the limits of the role and the service, but no rule yet.
    pub fn permit_for(self, service: Option<&Arc<Service>>) -> Permit {
        let of_role = self.role.iter().flat_map(|role| &role.limits);
        let of_service = service.iter().flat_map(|service| &service.limits);
        Permit {
            service: service.cloned(),
            rule: None,
            auth: Auth::Keep,
            observed: false,
            deciders: Box::default(),
            outer: Box::default(),
            asked: false,
            limits: of_role.chain(of_service).cloned().collect(),
            watched: service.is_some_and(|service| self.is_watched(service)),
            tool_filter: None,
        }
    }

    fn is_watched(self, service: &Service) -> bool {
        let mut teams = self
            .policy
            .after_services
            .get(&service.name)
            .into_iter()
            .flatten();
        teams.any(|team| team.is_none() || team == self.team())
    }

    fn team(self) -> &'a Team {
        self.role.map_or(&None, |role| &role.team)
    }

    /// The ids of the service groups that list the name, in the policy file or the caller's team.
    fn groups_listing(self, host: &Host) -> impl Iterator<Item = usize> {
        let services = &self.policy.services;
        let is_visible = move |&id: &usize| {
            services
                .get(id)
                .is_some_and(|it| it.is_visible_to(self.team()))
        };
        self.policy.listed_by.get(host).copied().filter(is_visible)
    }

    pub fn groups_at(self, origin: &Origin) -> impl Iterator<Item = &'a ServiceGroup> {
        (self.host_entries(&origin.host))
            .filter(|entry| entry.pattern.has_scheme_and_port_of(origin))
            .map(|entry| &*entry.services)
            .filter(|group| group.first.is_http())
    }

    /// Every entry of `hosts` that covers the name, whatever its port. A name that one service
    /// lists, in any role, is closed to the lone `**` of another, which would bypass its rules.
    pub fn host_entries(self, host: &Host) -> impl Iterator<Item = &'a HostEntry> {
        let is_open =
            move |any: &&HostEntry| self.groups_listing(host).all(|id| id == any.services.id);
        let catch_all = self.host_index.catch_all().iter().filter(is_open);
        self.host_index.get(host).chain(catch_all)
    }

    /// Whether every request to the name is refused, whatever its port and path.
    pub fn refuses_host(self, host: &Host) -> bool {
        self.policy.check_blocks(host).is_err()
            || (self.host_entries(host).next().is_none()
                && self.unmatched(host) == Unmatched::Deny
                && !self.observes_unlisted(host))
    }

    /// `unmatched` is only for names that no service lists, in any role or on any port.
    pub fn unmatched(self, host: &Host) -> Unmatched {
        match self.groups_listing(host).next() {
            None if self.host_index.catch_all().is_empty() => self.policy.settings.unmatched,
            _ => Unmatched::Deny,
        }
    }
}

/// One request, with the caller's services at its origin.
pub struct Evaluation<'a> {
    pub view: CallerPolicy<'a>,
    pub groups: ServiceGroups<'a>,
    pub facts: RequestFacts<'a>,
}

impl<'a> Evaluation<'a> {
    pub fn new(
        view: CallerPolicy<'a>,
        groups: ServiceGroups<'a>,
        target: &'a Target,
        headers: &'a HeaderMap,
    ) -> Result<Self, Refusal> {
        let facts = RequestFacts::new(view.caller, target, headers)?;
        Ok(Self {
            view,
            groups,
            facts,
        })
    }

    /// The first rule of a kind, in the policy's order, that passes `test`.
    pub fn first_rule(
        &self,
        kind: RuleKind,
        mut test: impl FnMut(&'a Rule) -> bool,
    ) -> Option<&'a Rule> {
        let (rules, facts) = (&self.view.policy.rules, &self.facts);
        let mut test = |position| rules.get(position).is_some_and(&mut test);
        let found = self.groups.iter().filter_map(|group| {
            let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
            // An `allow` must match every reading, so the first one finds all candidates.
            let standard = || facts.target.readings().take(1).map(|(text, _)| text);
            match kind {
                RuleKind::Allow => group.allow.find(standard, &mut test),
                RuleKind::Ask => group.ask.find(folded, &mut test),
                RuleKind::Deny => group.deny.find(folded, &mut test),
            }
        });
        rules.get(found.min()?)
    }
}
