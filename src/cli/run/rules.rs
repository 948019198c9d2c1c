//! Rules that would allow what was refused, and nothing more. The command chose their words, so
//! none may act as a pattern or as YAML.

use std::collections::{BTreeMap, BTreeSet};

use super::summary::Request;
use crate::learn::literal;
use crate::policy::Policy;
use crate::target::Host;

/// Only a missing rule gets one: a `deny` rule or a block is somebody's decision.
pub fn to_paste<'a>(
    refused: impl Iterator<Item = &'a Request>,
    policy: &Policy,
    role: &str,
) -> Vec<String> {
    let mut by_service = BTreeMap::<&str, BTreeSet<String>>::new();
    // With no rule, an origin stands for a tunnel.
    let mut by_origin = BTreeMap::<String, BTreeSet<String>>::new();
    for request in refused.filter(|request| request.code.as_deref() == Some("no_rule")) {
        if (request.host.as_deref()).is_none_or(|host| Host::parse(host).is_err()) {
            continue;
        }
        let rule = rule(request);
        let rules = match listing_service(request, policy) {
            // Only a refused CONNECT has no scheme.
            _ if rule.is_none() && request.scheme.is_some() => continue,
            Some(service) if rule.is_some() => by_service.entry(service).or_default(),
            _ => by_origin.entry(request.origin()).or_default(),
        };
        rules.extend(rule);
    }

    let mut lines = Vec::new();
    let items = |rules: BTreeSet<_>| (rules.into_iter()).map(|rule| format!("      - \"{rule}\""));
    for (service, rules) in by_service {
        lines.push(format!(
            "# To allow these, add to `allow` of the service `{service}` (`also_allow` with a preset):"
        ));
        lines.extend(items(rules));
    }
    if !by_origin.is_empty() {
        lines.push(match policy.role(role) {
            Some(_) => format!("# To allow these, add to `services`, and to those of `{role}`:"),
            None => "# To allow these, add to `services`:".to_owned(),
        });
    }
    let mut taken = (policy.services().iter().map(|s| s.name.to_string())).collect();
    for (origin, rules) in by_origin {
        let name = literal::service_name(&origin, &mut taken);
        lines.push(format!("  \"{name}\":"));
        lines.push(format!("    hosts: [\"{origin}\"]"));
        lines.push(match rules.is_empty() {
            true => "    tunnel: true  # unchecked; for HTTPS, write `allow` rules instead".into(),
            false => "    allow:".into(),
        });
        lines.extend(items(rules));
    }
    lines
}

fn rule(request: &Request) -> Option<String> {
    let method = literal::method(request.method.as_deref()?).ok()?;
    let path = literal::path(request.path.as_deref()?).ok()?;
    Some(format!("{method} {path}"))
}

/// A refusal also names a service that has the host only on another port, or as a tunnel.
fn listing_service<'a>(request: &'a Request, policy: &Policy) -> Option<&'a str> {
    let name = request.service.as_deref()?;
    let lists_it = match policy.services().iter().find(|s| &*s.name == name) {
        Some(service) => service.hosts.iter().any(|host| {
            let place = (Some(host.scheme.as_str()), Some(host.port));
            !service.tunnel && place == (request.scheme.as_deref(), request.port)
        }),
        // A reload brought it.
        None => true,
    };
    lists_it.then_some(name)
}
