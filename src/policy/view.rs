//! The policy as one caller meets it: which of its role's services list a host.

use std::sync::Arc;

use http::HeaderMap;

use super::body::Candidates;
use super::facts::Facts;
use super::reach::{Listing, Reach, Site, Sites};
use super::screen::{self, Screen};
use super::{
    Admission, Auth, BodyNeed, Caller, Decision, Permit, Policy, Protocol, Question, Role, Service,
    Unmatched,
};
use crate::common::refusal::Refusal;
use crate::common::target::{Host, Origin, Target};
use crate::protocols::Body;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub policy: &'a Policy,
    pub role: Option<&'a Role>,
    caller: Caller<'a>,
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

    pub fn admit(self, host: &Host, port: u16) -> Result<Admission, Refusal> {
        self.policy.check_blocks(host)?;
        let service = (self.listings(host))
            .filter(|listing| listing.pattern.port == port)
            .map(|listing| &listing.site.first)
            .min_by_key(|service| (service.tunnel, service.index));
        match service {
            Some(service) if service.tunnel => {
                Ok(Admission::Tunnel(self.permit_for(Some(service))))
            }
            None if self.unmatched(host) == Unmatched::Deny => {
                Err(self.unlisted(host, &format!("{host}:{port}")))
            }
            _ => Ok(Admission::Inspect),
        }
    }

    pub fn decide(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&Body>,
    ) -> Result<Decision, Refusal> {
        self.decide_after(target, headers, body, None)
    }

    /// `earlier` is the service whose settings the body has passed already, if any.
    pub fn decide_after(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&Body>,
        earlier: Option<&Service>,
    ) -> Result<Decision, Refusal> {
        let decision = self.decide_by_rules(target, headers, body)?;
        if self.policy.screens_bodies
            && let Some(service) = decision.service()
            && earlier.is_none_or(|earlier| screen::is_stricter(service, earlier))
        {
            let screen = Screen {
                policy: self.policy,
                service,
                target,
                headers,
                body,
            };
            screen.check(|| {
                let protocol = self.of_body_rules(target, headers, |rules, _| rules.protocol());
                protocol == Some(Protocol::Graphql)
            })?;
        }
        Ok(decision)
    }

    /// For a request whose body no rule reads.
    pub fn need_of_service(self, target: &Target, headers: &HeaderMap) -> Option<BodyNeed> {
        let decision = self.decide_by_rules(target, headers, None).ok()?;
        let service = decision.service()?;
        let max = service.max_body;
        screen::needs_body(service, target, headers).then_some(BodyNeed::Whole { max })
    }

    fn decide_by_rules(
        self,
        target: &Target,
        headers: &HeaderMap,
        body: Option<&Body>,
    ) -> Result<Decision, Refusal> {
        let origin = target.origin();
        self.policy.check_blocks(&origin.host)?;
        let sites: Sites = self.sites_at(origin).collect();
        if !sites.is_empty() {
            let facts = Facts::gather(self.caller, sites, target, headers)?;
            return match self.candidates(&facts) {
                Some(candidates) => self.apply_to_body(&candidates, &facts, body),
                None => self.apply_rules(&facts),
            };
        }
        match self.unmatched(&origin.host) {
            Unmatched::Deny => Err(self.unlisted(&origin.host, &origin.to_string())),
            Unmatched::Observe => Ok(Decision::Permit(self.permit_for(None))),
            Unmatched::Ask => Ok(Decision::Ask(Question {
                permit: Permit {
                    asked: true,
                    ..self.permit_for(None)
                },
                message: None,
                plain: true,
            })),
        }
    }

    /// Asks something of the rules that will read the request's body, if there are any.
    pub fn of_body_rules<T>(
        self,
        target: &Target,
        headers: &HeaderMap,
        ask: impl FnOnce(&Candidates, &Facts) -> Option<T>,
    ) -> Option<T> {
        let sites = Some(self.sites_at(target.origin()).collect()).filter(Sites::read_bodies)?;
        self.policy.check_blocks(&target.origin().host).ok()?;
        let facts = Facts::gather(self.caller, sites, target, headers).ok()?;
        ask(&self.candidates(&facts)?, &facts)
    }

    /// A permit that no rule has had a say in yet.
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
    /// lists, in any role, is closed to the lone `**` of another, which would get round its rules.
    pub fn listings(self, host: &Host) -> impl Iterator<Item = &'a Listing> {
        let claims = &self.policy.claims;
        let unclaimed = move |any: &&Listing| claims.get(host).all(|c| c.group == any.site.group);
        let catch_all = self.reach.catch_all().iter().filter(unclaimed);
        self.reach.get(host).chain(catch_all)
    }

    /// `unmatched` is only for names that no service lists, in any role or on any port.
    fn unmatched(self, host: &Host) -> Unmatched {
        match self.policy.claims.get(host).next() {
            None if self.reach.catch_all().is_empty() => self.policy.settings.unmatched,
            _ => Unmatched::Deny,
        }
    }
}
