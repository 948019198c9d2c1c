//! Enforces a secret's `hosts`: neither it nor anything derived from it goes elsewhere.

use super::context;
use crate::net::upstream::UpstreamSettings;
use crate::policy::{HostPattern, NamePattern};
use crate::secrets::{SecretName, SecretSpecs};

/// Checks a service that sends the secret `reference` to `hosts`.
pub fn check_service(
    specs: &SecretSpecs,
    reference: &str,
    hosts: &[HostPattern],
    upstream: &UpstreamSettings,
) -> Result<(), String> {
    for (name, allowed) in bindings(specs, reference) {
        for host in hosts {
            if !host.is_within(allowed) {
                return Err(refusal(
                    name,
                    allowed,
                    &format!("this service sends it to `{host}`"),
                ));
            }
            let dialled = upstream.address.clone().map(|(address, port)| HostPattern {
                scheme: host.scheme,
                names: NamePattern::Exact(address),
                port,
            });
            if let Some(dialled) = dialled.filter(|dialled| !dialled.is_within(allowed)) {
                let why = format!("`upstream.address` sends it to `{dialled}`");
                return Err(refusal(name, allowed, &why));
            }
        }
    }
    Ok(())
}

/// Checks the servers at which the source of the secret `user` uses other secrets.
pub fn check_source(specs: &SecretSpecs, user: &str) -> Result<(), String> {
    let Some(spec) = specs.secrets.get(user) else {
        return Ok(());
    };
    for (name, allowed) in spec.needs.iter().flat_map(|need| bindings(specs, need)) {
        for server in specs.servers(&spec.source) {
            let why = match server.and_then(host_of) {
                Some(host) if host.is_within(allowed) => continue,
                Some(host) => format!("`{user}` uses it at `{host}`"),
                None => format!("the policy does not name the server at which `{user}` uses it"),
            };
            return Err(refusal(name, allowed, &why));
        }
    }
    Ok(())
}

/// The entries whose `hosts` apply to the secret `reference`.
pub fn bindings<'a>(
    specs: &'a SecretSpecs,
    reference: &str,
) -> Vec<(&'a SecretName, &'a [HostPattern])> {
    let origins = specs.origins(reference).into_iter();
    (origins.filter_map(|name| Some((name, specs.secrets.get(name)?.hosts.as_deref()?)))).collect()
}

fn host_of(url: &str) -> Option<HostPattern> {
    let url = context::url(url).ok()?;
    HostPattern::parse(&format!("{}://{}", url.scheme()?, url.authority()?)).ok()
}

fn refusal(name: &str, allowed: &[HostPattern], why: &str) -> String {
    let allowed = Vec::from_iter(allowed.iter().map(|host| format!("`{host}`"))).join(", ");
    format!("the secret `{name}`, and all that is made from it, may go only to {allowed}; {why}")
}
