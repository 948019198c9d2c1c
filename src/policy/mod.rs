//! The compiled policy and its verdicts. No I/O and no clock: the same request always gets the same
//! answer, here and in `explain`. Only this module can make a `Permit`.

mod facts;
mod fields;
mod glob;
mod hosts;
mod index;
mod no_rule;
mod request;
mod rule;
mod service;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use http::{HeaderMap, Method};

pub use fields::{Fields, ValuePattern};
pub use hosts::{HostMap, HostPattern, Names};
pub use request::RequestPattern;
pub use rule::{Effect, Excuse, Match, Place, Rule};
pub use service::{Auth, Credential, Inject, Placeholder, Service, Strip};

use crate::refusal::Refusal;
use crate::target::{Host, Origin, Target};
use facts::Facts;
use index::RuleIndex;

pub struct Policy {
    services: Vec<Arc<Service>>,
    /// In the order that settles which of two matching rules decides.
    rules: Vec<Rule>,
    sites: Vec<Site>,
    hosts: HostMap<Listing>,
    blocked: HostMap<()>,
    unmatched: Unmatched,
}

/// What happens to a host that no service lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unmatched {
    Deny,
    Observe,
}

/// The services that have the same `hosts`. They share one index, so that many services on one host
/// cost no more than one service with many rules.
struct Site {
    first: Arc<Service>,
    secrets: Vec<Arc<str>>,
    allow: RuleIndex,
    deny: RuleIndex,
}

struct Listing {
    site: usize,
    pattern: HostPattern,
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
        block: &[Names],
        unmatched: Unmatched,
    ) -> Self {
        let sites = sites(&services, &rules);
        let mut hosts = HostMap::default();
        for (site, Site { first, .. }) in sites.iter().enumerate() {
            for host in &first.hosts {
                let pattern = host.clone();
                hosts.insert(&host.names, Listing { site, pattern });
            }
        }
        let mut blocked = HostMap::default();
        block.iter().for_each(|names| blocked.insert(names, ()));
        Self {
            services,
            rules,
            sites,
            hosts,
            blocked,
            unmatched,
        }
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The secrets that can go to this host, on any port or scheme. Names may repeat.
    pub fn secrets_for<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Arc<str>> {
        (self.hosts.get(host))
            .filter_map(|listing| self.sites.get(listing.site))
            .flat_map(|site| &site.secrets)
    }

    pub fn admit(&self, host: &Host, port: u16) -> Admission {
        let refusal = if self.is_blocked(host) {
            Refusal::Blocked
        } else {
            let service = (self.listings(host))
                .filter(|listing| listing.pattern.port == port)
                .filter_map(|listing| Some(&self.sites.get(listing.site)?.first))
                .min_by_key(|service| (service.tunnel, service.index));
            match service {
                Some(service) if service.tunnel => {
                    return Admission::Tunnel(Permit::without_rule(Some(service.clone())));
                }
                Some(_) => return Admission::Inspect,
                None if self.observes(host) => return Admission::Inspect,
                None => self.unlisted(host, &format!("{host}:{port}")),
            }
        };
        // Clients hide the body of a failed CONNECT, so on the web's ports the refusal comes inside.
        match port {
            80 | 443 => Admission::Inspect,
            _ => Admission::Refuse(refusal),
        }
    }

    pub fn decide(&self, target: &Target, headers: &HeaderMap) -> Result<Permit, Refusal> {
        let origin = target.origin();
        if self.is_blocked(&origin.host) {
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
        let facts = Facts::gather(target, headers)?;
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

    fn check_denials<'a>(
        &self,
        sites: impl Iterator<Item = &'a Site>,
        facts: &Facts,
    ) -> Result<(), Refusal> {
        let paths = || facts.folded_paths().iter().map(|(text, _)| text.as_str());
        let matches = |position| {
            (self.rules.get(position)).is_some_and(|rule: &Rule| {
                facts.methods().any(|method| rule.matches(method, facts))
            })
        };
        let first = sites.filter_map(|s| s.deny.find(paths, matches)).min();
        let Some(rule) = first.and_then(|position| self.rules.get(position)) else {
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
        &self,
        method: &Method,
        facts: &Facts,
        service: Option<usize>,
    ) -> Result<(&Rule, Auth), Refusal> {
        // Every reading must match, so the first is enough to find the candidates.
        let paths = || facts.target.readings().take(1).map(|(text, _)| text);
        let matches = |position| {
            self.rules.get(position).is_some_and(|rule: &Rule| {
                service.is_none_or(|index| index == rule.service.index)
                    && rule.matches(method, facts)
            })
        };
        let first = (self.sites_at(facts.target.origin()))
            .filter_map(|site| site.allow.find(paths, matches))
            .min();
        let rule = first.and_then(|position| self.rules.get(position));
        match rule.map(|rule| (rule, &rule.effect)) {
            Some((rule, Effect::Allow { auth, .. })) => Ok((rule, *auth)),
            _ => Err(self.no_rule(method, facts)),
        }
    }

    fn sites_at<'a>(&'a self, origin: &Origin) -> impl Iterator<Item = &'a Site> {
        (self.listings(&origin.host))
            .filter(|listing| listing.pattern.has_scheme_and_port_of(origin))
            .filter_map(|listing| self.sites.get(listing.site))
            .filter(|site| !site.first.tunnel)
    }

    /// Every entry of `hosts` that covers the name, whatever its port. A name that one service
    /// lists is closed to the lone `**` of another, or a second port would get round its rules.
    fn listings<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Listing> {
        let unclaimed = |any: &&Listing| self.hosts.get(host).all(|named| named.site == any.site);
        let catch_all = self.hosts.catch_all().iter().filter(unclaimed);
        self.hosts.get(host).chain(catch_all)
    }

    fn observes(&self, host: &Host) -> bool {
        self.unmatched == Unmatched::Observe && self.listings(host).next().is_none()
    }

    fn is_blocked(&self, host: &Host) -> bool {
        !self.blocked.catch_all().is_empty() || self.blocked.get(host).next().is_some()
    }
}

/// TRACE and TRACK reply with the request, credential and all.
fn echoes_the_request(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| name.eq_ignore_ascii_case(method.as_str()))
}

fn sites(services: &[Arc<Service>], rules: &[Rule]) -> Vec<Site> {
    let mut numbers = HashMap::new();
    let mut groups = Vec::new();
    let mut group_of = Vec::with_capacity(services.len());
    for service in services {
        let key = (service.tunnel, &service.hosts);
        let number = *numbers.entry(key).or_insert_with(|| {
            groups.push((service.clone(), Vec::new(), Vec::new(), Vec::new()));
            groups.len() - 1
        });
        group_of.push(number);
        if let Some((_, secrets, ..)) = groups.get_mut(number) {
            secrets.extend(service.credential.iter().map(|c| c.secret.clone()));
        }
    }
    for (position, rule) in rules.iter().enumerate() {
        let number = group_of.get(rule.service.index);
        if let Some((_, _, allow, deny)) = number.and_then(|&number| groups.get_mut(number)) {
            match rule.effect {
                Effect::Allow { .. } => allow.push(position),
                Effect::Deny { .. } => deny.push(position),
            }
        }
    }
    let patterns = |position| {
        let rule: Option<&Rule> = rules.get(position);
        rule.into_iter().flat_map(|rule| rule.request.tokens())
    };
    (groups.into_iter())
        .map(|(first, mut secrets, allow, deny)| {
            secrets.sort_unstable();
            secrets.dedup();
            Site {
                first,
                secrets,
                allow: RuleIndex::new(allow, patterns),
                deny: RuleIndex::new(deny, patterns),
            }
        })
        .collect()
}
