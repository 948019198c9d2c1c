//! Summaries of what a role has: its family's roles, its limits and the hosts that it can reach.

use std::sync::Arc;

use crate::common::Host;
use crate::common::limit::Limit;
use crate::policy::{HostMap, Policy, Role, Service};

impl Policy {
    /// The role, and every role that its sandboxes' descendants can have.
    pub fn family_roles(&self, root: &str) -> Vec<&Arc<Role>> {
        let mut roles = Vec::from_iter(self.role(root));
        let mut next = 0;
        while let Some(&role) = roles.get(next) {
            for child in role.children.iter().filter_map(|name| self.role(name)) {
                if !roles.iter().any(|known| Arc::ptr_eq(known, child)) {
                    roles.push(child);
                }
            }
            next += 1;
        }
        roles
    }

    /// Every limit that can apply to a sandbox of this role, the boundaries' included.
    pub fn limits_of(&self, role: &str) -> Vec<Arc<Limit>> {
        let mut limits = Vec::new();
        for policy in self.and_boundaries() {
            limits.extend(
                policy
                    .role(role)
                    .iter()
                    .flat_map(|role| role.limits.clone()),
            );
            for service in policy.services_of(role) {
                let of_rules = (policy.rules_of(service).iter()).flat_map(|rule| &rule.terms);
                let of_rules = of_rules.flat_map(|terms| &terms.limits);
                limits.extend(service.limits.iter().chain(of_rules).cloned());
            }
        }
        limits
    }

    /// The names for a sandbox's own machine, less those that the policy means for the gateway's.
    /// They are fit for `NO_PROXY`, where a name covers its subdomains and all ports.
    pub fn unlisted_loopback(&self, role: Option<&str>) -> Vec<&'static str> {
        let role = role.and_then(|name| self.role(name));
        let is_visible = |it: &&Arc<Service>| role.is_none_or(|role| it.is_visible_to(&role.team));
        let hosts = (self.services.iter().filter(is_visible)).flat_map(|service| &service.hosts);
        let mut listed = HostMap::default();
        hosts.clone().for_each(|it| listed.insert(&it.names, ()));
        let is_listed = |name: &str| {
            let is_under = |(listed, _): (&str, _)| listed.rsplit('.').next() == Some(name);
            listed.names().any(is_under)
                || Host::parse(name).is_ok_and(|host| listed.get(&host).next().is_some())
        };
        // Python's requests takes `::1` for the end of any address.
        let has_ipv6 =
            (hosts.filter_map(|host| host.names.addresses())).any(|it| it.addr().is_ipv6());
        let names = ["localhost", "127.0.0.1"].into_iter();
        let names = names.filter(|name| !is_listed(name));
        names.chain((!has_ipv6).then_some("::1")).collect()
    }
}
