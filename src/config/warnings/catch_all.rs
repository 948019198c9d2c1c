//! Warns of hosts that a lone `**` does not reach, because another service lists them.

use std::sync::Arc;

use crate::common::spanned::{Diagnostic, Spanned};
use crate::policy::{HostMap, HostPattern, NamePattern, Service};

const MAX_QUOTED: usize = 3;

pub fn check(
    services: &[Spanned<Arc<Service>>],
    service_sets: &[&[Arc<Service>]],
    warnings: &mut Vec<Diagnostic>,
) {
    let all = Vec::from_iter(services.iter().map(|service| service.value.clone()));
    for service in services {
        for any in (service.hosts.iter()).filter(|host| host.names == NamePattern::All) {
            let has_it = |set: &&&[Arc<Service>]| set.iter().any(|it| it.index == service.index);
            let mut sets = service_sets.iter().filter(has_it);
            let all = Vec::from_iter(
                all.iter()
                    .filter(|it| it.is_visible_to(&service.team))
                    .cloned(),
            );
            let closed = sets.find_map(|own| describe(&closed_hosts(any, own, &all)));
            warnings.extend(closed.map(|hosts| {
                service.error(format!(
                    "`{any}` leaves out the hosts that other services list, so it refuses {hosts}; \
                     to allow one, add it to this service's `hosts`"
                ))
            }));
        }
    }
}

/// The listed hosts that a sandbox with the services `own` cannot reach on the port of `any`. On
/// the web's ports, a service of its own that lists the name is meant to take the place of `any`.
fn closed_hosts<'a>(
    any: &HostPattern,
    own: &[Arc<Service>],
    all: &'a [Arc<Service>],
) -> Vec<(HostPattern, &'a Service)> {
    let mut reachable = HostMap::default();
    for (service, host) in own
        .iter()
        .flat_map(|it| it.hosts.iter().map(move |host| (it, host)))
    {
        if host.port == any.port || (service.is_http() && matches!(any.port, 80 | 443)) {
            reachable.insert(&host.names, host.names.clone());
        }
    }
    let mut closed = Vec::new();
    for service in all {
        for names in service.hosts.iter().map(|host| &host.names) {
            let covers = |other| names.is_within(std::slice::from_ref(other));
            if *names != NamePattern::All && !reachable.overlapping(names).any(covers) {
                let names = names.clone();
                closed.push((HostPattern { names, ..*any }, &**service));
            }
        }
    }
    closed
}

fn describe(closed: &[(HostPattern, &Service)]) -> Option<String> {
    let quote = |(host, service): &(_, &Service)| format!("`{host}` (in `{}`)", service.name);
    let quoted = Vec::from_iter(closed.iter().take(MAX_QUOTED).map(quote)).join(", ");
    match closed.len() {
        0 => None,
        1..=MAX_QUOTED => Some(quoted),
        count => Some(format!("{quoted} and {} more", count - MAX_QUOTED)),
    }
}
