//! Checks that no tunnel reaches an inspected host, which would bypass that host's rules, and that
//! no port is listed for both HTTP and PostgreSQL.

use std::collections::HashSet;
use std::sync::Arc;

use crate::common::spanned::{Diagnostic, Spanned};
use crate::policy::{HostMap, HostPattern, Service};

pub fn check(
    services: &[Spanned<Arc<Service>>],
    warnings: &mut Vec<Diagnostic>,
) -> Result<(), Diagnostic> {
    check_databases(services)?;
    if !services.iter().any(|service| service.tunnel) {
        return Ok(());
    }
    let entries = || (services.iter()).flat_map(|s| s.hosts.iter().map(move |host| (s, host)));
    let mut tunnels = HostMap::<(_, &HostPattern)>::default();
    let mut inspected = HostMap::default();
    for entry @ (service, host) in entries() {
        match service.tunnel {
            true => tunnels.insert(&host.names, entry),
            false => inspected.insert(&host.names, entry),
        }
    }
    let mut warned = HashSet::new();
    for (service, host) in entries() {
        let opposite = if service.tunnel { &inspected } else { &tunnels };
        for &(other, other_host) in opposite.overlapping(&host.names) {
            let (tunnel, inspected_service) = match service.tunnel {
                true => (service, other),
                false => (other, service),
            };
            let (name, inspected_service) = (&tunnel.name, &inspected_service.name);
            if host.port == other_host.port {
                return Err(tunnel.error(format!(
                    "the tunnel `{name}` would get round the rules of `{inspected_service}`: \
                     {host} overlaps {other_host}; a host is either tunnelled or inspected"
                )));
            }
            if warned.insert(tunnel.index) {
                warnings.push(tunnel.error(format!(
                    "the tunnel `{name}` reaches a host of `{inspected_service}` on another port, \
                     where no rule applies and no secret is masked"
                )));
            }
        }
    }
    Ok(())
}

fn check_databases(services: &[Spanned<Arc<Service>>]) -> Result<(), Diagnostic> {
    if services.iter().all(|service| service.postgres.is_none()) {
        return Ok(());
    }
    let inspected = services.iter().filter(|service| !service.tunnel);
    let entries = inspected.flat_map(|s| s.hosts.iter().map(move |host| (s, host)));
    let (mut http, mut databases) = (HostMap::<(_, &HostPattern)>::default(), HostMap::default());
    for entry @ (service, host) in entries.clone() {
        match service.is_http() {
            true => http.insert(&host.names, entry),
            false => databases.insert(&host.names, entry),
        }
    }
    for (service, host) in entries {
        let opposite = if service.is_http() { &databases } else { &http };
        let mut overlapping = opposite.overlapping(&host.names);
        if let Some((other, other_host)) = overlapping.find(|(_, it)| it.port == host.port) {
            return Err(service.error(format!(
                "{host} overlaps {other_host} of `{}`; a port speaks either HTTP or PostgreSQL",
                other.name
            )));
        }
    }
    Ok(())
}
