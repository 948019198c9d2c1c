//! Warns of single settings that are risky or have no effect.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use http::Method;
use ipnet::IpNet;

use crate::common::Scheme;
use crate::common::spanned::{Diagnostic, Position, Spanned};
use crate::config::diagnostics::nearest;
use crate::config::presets::Inherited;
use crate::config::settings::{PolicySyntax, RuleSyntax, ServiceSyntax, UnmatchedSyntax};
use crate::net::upstream::is_public;
use crate::policy::{Auth, Effect, NamePattern, Placeholder, Rule, RuleGrant, Service};

const KNOWN_METHODS: [&str; 22] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "TRACK",
    "QUERY",
    "ANY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
    "PURGE",
    "MERGE",
];

/// The cloud metadata service, which hands out a machine's credentials.
const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

pub fn check_policy(
    file: &PolicySyntax,
    services: &[Spanned<Arc<Service>>],
    service_sets: &[&[Arc<Service>]],
    used: &HashSet<Arc<str>>,
    warnings: &mut Vec<Diagnostic>,
) {
    if let Some(key) = (file.unmatched.as_ref()).filter(|key| key.value == UnmatchedSyntax::Observe)
    {
        let mut hosts = services.iter().flat_map(|service| &service.hosts);
        warnings.push(key.error(match hosts.any(|h| h.names == NamePattern::All) {
            true => "`unmatched: observe` has no effect, since a lone `**` lists every host",
            false => "`unmatched: observe` lets any request out to any host that is not listed",
        }));
    }
    for (name, _) in &file.secrets.0 {
        if !used.contains(name.as_str()) {
            warnings.push(name.error("no service uses this secret"));
        }
    }
    let clashing = BTreeSet::from_iter(service_sets.iter().flat_map(|set| clashes(set.iter())));
    for (index, name) in clashing {
        let why = format!("an earlier service gives `{name}` another placeholder");
        warnings.extend(services.get(index).map(|service| service.error(why)));
    }
}

/// Finds placeholder variables that two of these services set to different values. Returns the
/// later service's index and the variable.
fn clashes<'a>(services: impl Iterator<Item = &'a Arc<Service>>) -> Vec<(usize, &'a str)> {
    let (mut values, mut clashes) = (HashMap::new(), Vec::new());
    for service in services {
        for Placeholder { env, value } in &service.placeholders {
            for name in env {
                if *values.entry(name).or_insert(value) != value {
                    clashes.push((service.index, name.as_str()));
                }
            }
        }
    }
    clashes
}

pub fn check_service(
    service: &Service,
    at: Position,
    typed: &ServiceSyntax,
    preset: &Inherited,
    warnings: &mut Vec<Diagnostic>,
) {
    let mut warn = |at: Position, why: &str| warnings.push(at.error(why));
    let secret = service.credential.is_some();
    let lists = [&preset.allow, &typed.allow, &typed.also_allow, &typed.ask];
    let allows = lists.iter().any(|list| !list.items.is_empty());
    if service.hosts.is_empty() {
        if !preset.inherits_hosts || allows {
            warn(at, "this service lists no host, so it allows nothing");
        }
    } else if service.is_http() && !allows && typed.deny.items.is_empty() {
        warn(at, "this service has no `allow` rule, so it allows nothing");
    }
    if let Some(key) = typed.enforce.as_ref().filter(|key| !key.value) {
        warn(
            key.at,
            "`enforce: false` lets any request that has no rule out to these hosts",
        );
    }
    let tls = typed.postgres.as_ref().and_then(|it| it.tls.as_ref());
    if let Some(tls) = tls.filter(|tls| !tls.value) {
        let why = "whoever is on the way to the database can read its sessions and take them over";
        warn(tls.at, why);
    }
    if let Some(placeholder) = typed.placeholder.items.first().filter(|_| !secret) {
        warn(placeholder.at, "no `secret` takes this placeholder's place");
    }
    let hosts = service.hosts.iter().zip(&typed.hosts.items);
    for (host, Spanned { at, .. }) in hosts.filter(|_| !preset.inherits_hosts) {
        let wild = !matches!(host.names, NamePattern::Exact(_));
        let is_dialled = |addresses: IpNet| {
            let upstream = &service.upstream;
            let overlaps = |it: &IpNet| it.contains(&addresses) || addresses.contains(it);
            upstream.address.is_some()
                || upstream.via.is_some()
                || upstream.networks.iter().any(overlaps)
                || [addresses.network(), addresses.broadcast()]
                    .into_iter()
                    .any(is_public)
                || addresses.prefix_len() == 0
        };
        if host.names.addresses().is_some_and(|it| !is_dialled(it)) {
            warn(
                *at,
                "this is not public, so it is refused; add it to `upstream.networks`",
            );
        }
        let why = match (host.scheme, host.port) {
            _ if service.tunnel && wild => "anything can leave unread to any host that this covers",
            _ if host.names == NamePattern::All && allows => {
                "a sandbox can send data to any host, if only in the URL of a GET"
            }
            (Scheme::Http, _) if secret => "the secret travels to this host unencrypted",
            _ if secret && wild => {
                "the secret goes to every host that this covers; be sure that no stranger can own one"
            }
            (Scheme::Https, 80) if service.is_http() => {
                "this means HTTPS on port 80; for plain HTTP write `http://HOST`"
            }
            _ => continue,
        };
        warn(*at, why);
    }
    let places = typed.upstream.iter().flat_map(|u| &u.networks.items);
    for (network, Spanned { at, .. }) in service.upstream.networks.iter().zip(places) {
        if network.prefix_len() == 0 || network.contains(&std::net::IpAddr::V4(METADATA)) {
            warn(*at, "this network includes the cloud's metadata service");
        }
    }
}

pub fn check_rule(rule: &Rule, typed: &Spanned<RuleSyntax>, warnings: &mut Vec<Diagnostic>) {
    let mut warn = |why: String| warnings.push(typed.error(why));
    let methods = rule.request.methods();
    for method in methods.into_iter().flatten().map(Method::as_str) {
        if !KNOWN_METHODS.contains(&method) {
            warn(match nearest(method, KNOWN_METHODS.into_iter()) {
                Some(known) => format!("`{method}` is not a known method; did you mean `{known}`?"),
                None => format!("`{method}` is not a known method"),
            });
        }
    }
    let Effect::Allow(RuleGrant { auth, .. }) = rule.effect else {
        return;
    };
    let name = &rule.name;
    let writes = methods.is_none_or(|methods| !methods.iter().all(Method::is_safe));
    let unbounded = writes && rule.request.covers_every_path() && rule.conditions.is_empty();
    if unbounded && auth == Auth::Inject {
        warn(format!(
            "`{name}` lets a sandbox write to every path with the secret, \
             even to those that hand out new credentials"
        ));
    } else if unbounded && auth == Auth::Keep {
        warn(format!(
            "`{name}` lets a sandbox upload to every path, under a stranger's key too"
        ));
    }
    if matches!(&typed.value, RuleSyntax::Long(long) if long.message.is_some()) {
        warn(format!(
            "`{name}` refuses nothing, so its `message` is never shown"
        ));
    }
}
