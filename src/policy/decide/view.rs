//! The part of the policy that applies to one caller, and to one request.

use std::sync::Arc;

use http::HeaderMap;

use crate::common::refusal::Refusal;
use crate::common::target::{Host, Origin, Target};
use crate::policy::lookup::reach::{Listing, Reach, Site, Sites};
use crate::policy::request::Facts;
use crate::policy::{Auth, Caller, Kind, Permit, Policy, Role, Rule, Service, Unmatched};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub policy: &'a Policy,
    pub role: Option<&'a Role>,
    pub caller: Caller<'a>,
    reach: &'a Reach,
}

impl<'a> View<'a> {
    /// A reload can leave a sandbox with a role that is gone, or without a value that it now needs.
    pub fn new(policy: &'a Policy, caller: Caller<'a>) -> Result<Self, Refusal> {
        let refuse = |why: &'static str| Refusal::NoRule {
            service: None,
            why: why.into(),
        };
        let (role, reach) = match (&policy.anonymous, policy.by_role.get(caller.role)) {
            (Some(reach), _) => (None, reach),
            (None, Some((role, reach))) => (Some(&**role), reach),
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
            reach,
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
            asked: false,
            limits: of_role.chain(of_service).cloned().collect(),
            watched: service.is_some_and(|service| self.policy.watched.contains(&service.name)),
            mcp_filter: None,
        }
    }

    pub fn sites_at(self, origin: &Origin) -> impl Iterator<Item = &'a Site> {
        (self.listings(&origin.host))
            .filter(|listing| listing.pattern.has_scheme_and_port_of(origin))
            .map(|listing| &*listing.site)
            .filter(|site| !site.first.tunnel)
    }

    /// Every entry of `hosts` that covers the name, whatever its port. A name that one service
    /// lists, in any role, is closed to the lone `**` of another, which would bypass its rules.
    pub fn listings(self, host: &Host) -> impl Iterator<Item = &'a Listing> {
        let claims = &self.policy.claims;
        let unclaimed = move |any: &&Listing| claims.get(host).all(|c| c.group == any.site.group);
        let catch_all = self.reach.catch_all().iter().filter(unclaimed);
        self.reach.get(host).chain(catch_all)
    }

    /// `unmatched` is only for names that no service lists, in any role or on any port.
    pub fn unmatched(self, host: &Host) -> Unmatched {
        match self.policy.claims.get(host).next() {
            None if self.reach.catch_all().is_empty() => self.policy.settings.unmatched,
            _ => Unmatched::Deny,
        }
    }
}

/// One request, with the caller's services at its origin.
pub struct Evaluation<'a> {
    pub view: View<'a>,
    pub sites: Sites<'a>,
    pub facts: Facts<'a>,
}

impl<'a> Evaluation<'a> {
    pub fn at_origin(
        view: View<'a>,
        target: &'a Target,
        headers: &'a HeaderMap,
    ) -> Result<Self, Refusal> {
        let sites = view.sites_at(target.origin()).collect();
        Self::new(view, sites, target, headers)
    }

    pub fn new(
        view: View<'a>,
        sites: Sites<'a>,
        target: &'a Target,
        headers: &'a HeaderMap,
    ) -> Result<Self, Refusal> {
        let facts = Facts::new(view.caller, target, headers)?;
        Ok(Self { view, sites, facts })
    }

    /// The first rule of a kind, in the policy's order, that passes `test`.
    pub fn first_rule(
        &self,
        kind: Kind,
        mut test: impl FnMut(&'a Rule) -> bool,
    ) -> Option<&'a Rule> {
        let (rules, facts) = (&self.view.policy.rules, &self.facts);
        let mut test = |position| rules.get(position).is_some_and(&mut test);
        let found = self.sites.iter().filter_map(|site| {
            let folded = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
            // An `allow` must match every reading, so the first one finds all candidates.
            let standard = || facts.target.readings().take(1).map(|(text, _)| text);
            match kind {
                Kind::Allow => site.allow.find(standard, &mut test),
                Kind::Ask => site.ask.find(folded, &mut test),
                Kind::Deny => site.deny.find(folded, &mut test),
            }
        });
        rules.get(found.min()?)
    }
}
