//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

mod facts;
mod fields;
mod glob;
mod hosts;
mod index;
mod no_rule;
mod params;
mod reach;
mod request;
mod role;
mod rule;
mod service;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use http::{HeaderMap, Method};

pub use fields::{Fields, ValuePattern};
pub use hosts::{HostMap, HostPattern, Names};
pub use params::check_name as check_param_name;
pub use request::RequestPattern;
pub use role::{Caller, Identify, JwtRule, Role};
pub use rule::{Effect, Excuse, Match, Place, Rule};
pub use service::{Auth, Credential, Inject, Placeholder, Service, Strip};

use crate::refusal::Refusal;
use crate::target::{Host, Origin, Target};
use facts::Facts;
use reach::{Claim, Listing, Reach, Site};

pub struct Policy {
    services: Vec<Arc<Service>>,
    /// In the order that settles which of two matching rules decides.
    rules: Vec<Rule>,
    roles: Vec<Arc<Role>>,
    by_role: HashMap<Arc<str>, (Arc<Role>, Arc<Reach>)>,
    /// What every caller reaches, if there are no roles.
    anonymous: Option<Arc<Reach>>,
    claims: HostMap<Claim>,
    blocked: HostMap<()>,
    unmatched: Unmatched,
}

/// What happens to a host that no service lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unmatched {
    Deny,
    Observe,
}

/// The policy as one caller meets it.
#[derive(Clone, Copy)]
struct View<'a> {
    policy: &'a Policy,
    role: Option<&'a Role>,
    reach: &'a Reach,
}

/// The answer to a CONNECT.
#[derive(Debug)]
pub enum Admission {
    /// Read the requests inside and judge each.
    Inspect,
    Tunnel(Permit),
    Refuse(Refusal),
}

/// Proof that the policy lets one request or tunnel out.
#[derive(Debug)]
pub struct Permit {
    service: Option<Arc<Service>>,
    rule: Option<Arc<str>>,
    auth: Auth,
}

impl Permit {
    /// `None` under `unmatched: observe`.
    pub fn service(&self) -> Option<&Arc<Service>> {
        self.service.as_ref()
    }

    /// `None` under `unmatched: observe`, and for a tunnel.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.rule.as_ref()
    }

    pub fn is_observed(&self) -> bool {
        self.service.is_none()
    }

    pub fn auth(&self) -> Auth {
        self.auth
    }

    fn without_rule(service: Option<Arc<Service>>) -> Self {
        Self {
            service,
            rule: None,
            auth: Auth::Keep,
        }
    }
}

impl Policy {
    pub fn new(
        services: Vec<Arc<Service>>,
        rules: Vec<Rule>,
        roles: Vec<Arc<Role>>,
        block: &[Names],
        unmatched: Unmatched,
    ) -> Result<Self, &'static str> {
        let mut builder = reach::Builder::new(&services, &rules);
        let mut by_role = HashMap::new();
        for role in &roles {
            let reach = builder.reach(&role.services)?;
            by_role.insert(role.name.clone(), (role.clone(), reach));
        }
        let anonymous = roles.is_empty().then(|| builder.reach(&services));
        let mut blocked = HostMap::default();
        block.iter().for_each(|names| blocked.insert(names, ()));
        Ok(Self {
            claims: builder.claims(),
            anonymous: anonymous.transpose()?,
            services,
            rules,
            roles,
            by_role,
            blocked,
            unmatched,
        })
    }

    /// Empty only if the policy has no `roles` key, and so one anonymous sandbox.
    pub fn roles(&self) -> &[Arc<Role>] {
        &self.roles
    }

    pub fn role(&self, name: &str) -> Option<&Arc<Role>> {
        self.by_role.get(name).map(|(role, _)| role)
    }

    pub fn placeholders(&self, role: &str) -> Vec<Placeholder> {
        let services = match self.role(role) {
            Some(role) => &role.services[..],
            None if self.roles.is_empty() => &self.services,
            None => &[],
        };
        let placeholders = services.iter().flat_map(|service| &service.placeholders);
        placeholders.cloned().collect()
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The secrets that can go to this host, on any port or scheme. Names may repeat.
    pub fn secrets_for<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Arc<str>> {
        self.claims.get(host).flat_map(|claim| &*claim.secrets)
    }

    pub fn admit(&self, caller: Caller, host: &Host, port: u16) -> Admission {
        match self.view(caller).and_then(|view| view.admit(host, port)) {
            Ok(admission) => admission,
            // Clients hide the body of a failed CONNECT, so on the web's ports the refusal comes inside.
            Err(_) if matches!(port, 80 | 443) => Admission::Inspect,
            Err(refusal) => Admission::Refuse(refusal),
        }
    }

    pub fn decide(
        &self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Result<Permit, Refusal> {
        self.view(caller)?.decide(caller, target, headers)
    }

    /// A reload can leave a sandbox with a role that is gone, or without a value that it now needs.
    fn view(&self, caller: Caller) -> Result<View<'_>, Refusal> {
        let refuse = |why: &'static str| Refusal::NoRule {
            service: None,
            why: why.into(),
        };
        let (role, reach) = match (&self.anonymous, self.by_role.get(caller.role)) {
            (Some(reach), _) => (None, reach),
            (None, Some((role, reach))) => (Some(&**role), reach),
            (None, None) => return Err(refuse("this sandbox's role is not in the policy")),
        };
        let mut needed = role.iter().flat_map(|role| &role.params);
        if !needed.all(|name| caller.params.contains_key(name)) {
            return Err(refuse("this sandbox lacks a parameter that its role needs"));
        }
        Ok(View {
            policy: self,
            role,
            reach,
        })
    }

    fn is_blocked(&self, host: &Host) -> bool {
        !self.blocked.catch_all().is_empty() || self.blocked.get(host).next().is_some()
    }
}

impl<'a> View<'a> {
    fn admit(self, host: &Host, port: u16) -> Result<Admission, Refusal> {
        if self.policy.is_blocked(host) {
            return Err(Refusal::Blocked);
        }
        let service = (self.listings(host))
            .filter(|listing| listing.pattern.port == port)
            .map(|listing| &listing.site.first)
            .min_by_key(|service| (service.tunnel, service.index));
        match service {
            Some(service) if service.tunnel => Ok(Admission::Tunnel(Permit::without_rule(Some(
                service.clone(),
            )))),
            Some(_) => Ok(Admission::Inspect),
            None if self.observes(host) => Ok(Admission::Inspect),
            None => Err(self.unlisted(host, &format!("{host}:{port}"))),
        }
    }

    fn decide(
        self,
        caller: Caller,
        target: &Target,
        headers: &HeaderMap,
    ) -> Result<Permit, Refusal> {
        let origin = target.origin();
        if self.policy.is_blocked(&origin.host) {
            return Err(Refusal::Blocked);
        }
        let mut sites = self.sites_at(origin).peekable();
        if sites.peek().is_none() {
            return if self.observes(&origin.host) {
                Ok(Permit::without_rule(None))
            } else {
                Err(self.unlisted(&origin.host, &origin.to_string()))
            };
        }
        let facts = Facts::gather(caller, target, headers)?;
        self.check_denials(sites, &facts)?;

        let method = target.method();
        let (rule, mut auth) = self.allowance(method, &facts, None)?;
        if let Some(second) = facts.second_method() {
            // Either method may be the one that counts, so neither borrows the other's secret.
            let (_, second_auth) = self.allowance(second, &facts, Some(rule.service.index))?;
            if second_auth != auth {
                auth = Auth::None;
            }
        }
        if auth == Auth::Inject && facts.methods().any(echoes_the_request) {
            auth = Auth::None;
        }
        Ok(Permit {
            service: Some(rule.service.clone()),
            rule: Some(rule.name.clone()),
            auth,
        })
    }

    fn check_denials(
        self,
        sites: impl Iterator<Item = &'a Site>,
        facts: &Facts,
    ) -> Result<(), Refusal> {
        let paths = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
        let matches = |position| {
            (self.policy.rules.get(position)).is_some_and(|rule: &Rule| {
                facts.methods().any(|method| rule.matches(method, facts))
            })
        };
        let first = sites.filter_map(|s| s.deny.find(paths, matches)).min();
        let Some(rule) = first.and_then(|position| self.policy.rules.get(position)) else {
            return Ok(());
        };
        Err(Refusal::Denied {
            service: rule.service.name.clone(),
            rule: rule.name.clone(),
            message: match &rule.effect {
                Effect::Deny { message, .. } => message.clone(),
                Effect::Allow { .. } => None,
            },
        })
    }

    /// The first `allow` rule that matches, from one service or from any.
    fn allowance(
        self,
        method: &Method,
        facts: &Facts,
        service: Option<usize>,
    ) -> Result<(&'a Rule, Auth), Refusal> {
        // Every reading must match, so the first is enough to find the candidates.
        let paths = || facts.target.readings().take(1).map(|(text, _)| text);
        let matches = |position| {
            self.policy.rules.get(position).is_some_and(|rule: &Rule| {
                service.is_none_or(|index| index == rule.service.index)
                    && rule.matches(method, facts)
            })
        };
        let first = (self.sites_at(facts.target.origin()))
            .filter_map(|site| site.allow.find(paths, matches))
            .min();
        let rule = first.and_then(|position| self.policy.rules.get(position));
        match rule.map(|rule| (rule, &rule.effect)) {
            Some((rule, Effect::Allow { auth, .. })) => Ok((rule, *auth)),
            _ => Err(self.no_rule(method, facts)),
        }
    }

    fn sites_at(self, origin: &Origin) -> impl Iterator<Item = &'a Site> {
        (self.listings(&origin.host))
            .filter(|listing| listing.pattern.has_scheme_and_port_of(origin))
            .map(|listing| &*listing.site)
            .filter(|site| !site.first.tunnel)
    }

    /// Every entry of `hosts` that covers the name, whatever its port. A name that one service
    /// lists, in whatever role, is closed to the lone `**` of another, which would get round its rules.
    fn listings(self, host: &Host) -> impl Iterator<Item = &'a Listing> {
        let claims = &self.policy.claims;
        let unclaimed =
            move |any: &&Listing| claims.get(host).all(|claim| claim.group == any.site.group);
        let catch_all = self.reach.catch_all().iter().filter(unclaimed);
        self.reach.get(host).chain(catch_all)
    }

    fn observes(self, host: &Host) -> bool {
        self.policy.unmatched == Unmatched::Observe
            && self.policy.claims.get(host).next().is_none()
            && self.reach.catch_all().is_empty()
    }
}

/// TRACE and TRACK reply with the request, credential and all.
fn echoes_the_request(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| name.eq_ignore_ascii_case(method.as_str()))
}
