//! The hosts that a role lists, sorted by how the sandbox reaches them without the proxy.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::veth;
use crate::common::Host;
use crate::policy::{HostMap, HostPattern, NamePattern, Service};

const LOOPBACK: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

#[derive(Default)]
pub struct ListedHosts {
    pub(super) hostname: Option<Host>,
    /// The loopback entries of the host's /etc/hosts, which the sandbox keeps.
    aliases: HashMap<Host, Vec<IpAddr>>,
    /// Listeners on the sandbox's loopback. With `None`, the host is read from SNI or `Host`.
    pub(super) loopback: BTreeMap<SocketAddr, Option<Host>>,
    /// The hosts that are reached across the veth pair, each with its port.
    pub(super) names: HostMap<u16>,
    /// The entries of `names` that are IP addresses or networks.
    pub(super) addresses: BTreeSet<IpNet>,
}

impl ListedHosts {
    pub fn new(services: &[Arc<Service>]) -> Self {
        let system = rustix::system::uname();
        let mut listed = Self {
            hostname: Host::parse(&system.nodename().to_string_lossy()).ok(),
            ..Self::default()
        };
        for (name, address) in loopback_names() {
            listed.aliases.entry(name).or_default().push(address);
        }
        for service in services {
            (service.hosts.iter()).for_each(|pattern| listed.add(pattern, service.is_http()));
        }
        listed
    }

    fn add(&mut self, HostPattern { names, port, .. }: &HostPattern, is_http: bool) {
        match names {
            NamePattern::Exact(host) if self.is_always_sandbox(host) => {
                return self.add_loopback(host, *port);
            }
            NamePattern::Exact(host)
            | NamePattern::LabelUnder(_, host)
            | NamePattern::OneLabelUnder(host)
            | NamePattern::AnyUnder(host)
                if host.is_localhost() =>
            {
                // curl and browsers take these names for loopback without asking a resolver.
                for ip in LOOPBACK {
                    self.loopback.entry(SocketAddr::new(ip, *port)).or_default();
                }
                if is_http {
                    return;
                }
            }
            // Such a network would take the sandbox's own addresses, or those of listed names.
            NamePattern::Network(network) if !veth::can_route(*network) => return,
            _ => self.addresses.extend(names.addresses()),
        }
        self.names.insert(names, *port);
    }

    /// The ports on which `host` is reached across the veth pair. A lone `**` does not match the
    /// sandbox's own names.
    pub(super) fn ports_of(&self, host: &Host) -> BTreeSet<u16> {
        let is_own = !self.own_addresses(host).is_empty();
        let named = self
            .names
            .get(host)
            .filter(|_| !self.is_always_sandbox(host));
        let any = self.names.catch_all().iter().filter(|_| !is_own);
        named.chain(any).copied().collect()
    }

    /// Hosts for which a client asks no name server: addresses, and the names that mDNS takes. A
    /// network's first address stands for it, since listeners take every address on their port.
    pub(super) fn hosts_without_dns(&self) -> impl Iterator<Item = Host> {
        (self.names.names().filter(|(_, wildcard)| !wildcard))
            .filter_map(|(name, _)| Host::parse(name).ok())
            .filter(|host| host.ip().is_some() || host.as_str().ends_with(".local"))
            .chain(self.names.networks().map(|network| network.addr().into()))
    }

    /// If a listed IP address and a listed name need the same listener, the address wins.
    fn add_loopback(&mut self, host: &Host, port: u16) {
        for ip in self.own_addresses(host) {
            let listed = self.loopback.entry(SocketAddr::new(ip, port)).or_default();
            if listed.is_none() || host.ip().is_some() {
                *listed = Some(host.clone());
            }
        }
    }

    /// Whether a listed service occupies this port of the sandbox's loopback.
    pub fn occupies_port(&self, port: u16) -> bool {
        self.loopback.keys().any(|address| address.port() == port)
    }

    /// Empty unless `host` is the sandbox itself.
    pub(super) fn own_addresses(&self, host: &Host) -> Vec<IpAddr> {
        let standard = self.standard_addresses(host);
        match self.aliases.get(host) {
            Some(addresses) if standard.is_empty() && host.ip().is_none() => addresses.clone(),
            _ => standard,
        }
    }

    /// Like `own_addresses`, but ignores the aliases from /etc/hosts.
    fn standard_addresses(&self, host: &Host) -> Vec<IpAddr> {
        let is_on_link = |ip| ip == veth::IPV4.sandbox || ip == veth::IPV6.sandbox;
        match host.ip() {
            Some(ip) if ip.is_loopback() || is_on_link(ip) => vec![ip],
            Some(ip) if ip.is_unspecified() => LOOPBACK.into(),
            None if host.is_localhost() || self.hostname.as_ref() == Some(host) => LOOPBACK.into(),
            _ => Vec::new(),
        }
    }

    /// Whether `host` always means the sandbox itself, whatever a resolver answers.
    fn is_always_sandbox(&self, host: &Host) -> bool {
        !self.standard_addresses(host).is_empty() && !host.as_str().ends_with(".localhost")
    }
}

/// The names that the host's /etc/hosts gives to loopback, in its order.
pub fn loopback_names() -> Vec<(Host, IpAddr)> {
    let original = std::fs::read("/etc/hosts").unwrap_or_default();
    let mut names = Vec::new();
    for line in String::from_utf8_lossy(&original).lines() {
        let entry = line.split('#').next().unwrap_or_default();
        let mut words = entry.split_whitespace();
        let address = words.next().and_then(|word| word.parse::<IpAddr>().ok());
        if let Some(address) = address.filter(IpAddr::is_loopback) {
            names.extend(words.filter_map(|word| Some((Host::parse(word).ok()?, address))));
        }
    }
    names
}
