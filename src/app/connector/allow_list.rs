//! What a connector may dial, whatever a gateway asks for.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::common::Host;
use crate::net::upstream::UpstreamSettings;
use crate::policy::{HostPattern, NamePattern};

/// Where a name under a wildcard may lead, beside public addresses. Not to loopback or link-local
/// ones, which hold a machine's own services and its cloud's metadata.
const PRIVATE_NETWORKS: [IpNet; 5] = [
    v4(10, 0, 8),
    v4(100, 64, 10),
    v4(172, 16, 12),
    v4(192, 168, 16),
    v6([0xfc00, 0, 0], 7),
];

/// The metadata services that lie inside those networks.
const METADATA: [IpNet; 6] = [
    // Alibaba
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(100, 100, 100, 200), 32)),
    // AWS, Google, Oracle, Akamai and Scaleway
    v6([0xfd00, 0xec2, 0], 32),
    v6([0xfd20, 0xce, 0], 64),
    v6([0xfd00, 0xc1, 0], 64),
    v6([0xfd00, 0xa9fe, 0xa9fe], 64),
    v6([0xfd00, 0x42, 0], 120),
];

const fn v6([a, b, c]: [u16; 3], prefix: u8) -> IpNet {
    let address = Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0);
    IpNet::V6(Ipv6Net::new_assert(address, prefix))
}

/// The parts of `network` that are left without `METADATA`.
fn without_metadata(network: IpNet) -> Vec<IpNet> {
    match METADATA.iter().find(|it| network.contains(*it)) {
        None => vec![network],
        Some(&found) if found == network => Vec::new(),
        Some(_) => {
            let halves = network.subnets(network.prefix_len() + 1);
            halves
                .into_iter()
                .flatten()
                .flat_map(without_metadata)
                .collect()
        }
    }
}

const fn v4(a: u8, b: u8, prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), prefix))
}

#[derive(Clone)]
pub struct AllowedOrigin(HostPattern);

impl FromStr for AllowedOrigin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = HostPattern::parse(text)?;
        if text.contains("://") || !text.ends_with(&format!(":{}", pattern.port)) {
            return Err("expected HOST:PORT, such as wiki.corp.example:443".into());
        }
        match pattern.names {
            NamePattern::All => Err(
                "a lone `**` would open the whole network; name hosts, domains or networks".into(),
            ),
            _ => Ok(Self(pattern)),
        }
    }
}

/// How to dial this host and port, if the list has them.
pub fn dial_settings(list: &[AllowedOrigin], host: &Host, port: u16) -> Option<UpstreamSettings> {
    let patterns = list.iter().map(|it| &it.0).filter(|it| it.port == port);
    let matching = patterns.filter(|it| it.names.matches(host));
    let is_named = matching
        .map(|it| matches!(it.names, NamePattern::Exact(_)) || host.ip().is_some())
        .max()?;
    Some(UpstreamSettings {
        address: is_named.then(|| (host.clone(), port)),
        networks: PRIVATE_NETWORKS
            .into_iter()
            .flat_map(without_metadata)
            .collect(),
        bypasses_parent: true,
        ..UpstreamSettings::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_leads_to_no_metadata_service() {
        let (list, host) = (
            ["*.dev.test:80".parse().unwrap()],
            Host::parse("a.dev.test").unwrap(),
        );
        let networks = dial_settings(&list, &host, 80).unwrap().networks;
        let has = |ip: &str| {
            let ip: std::net::IpAddr = ip.parse().unwrap();
            networks.iter().any(|it| it.contains(&ip))
        };
        let metadata = [
            "169.254.169.254",
            "100.100.100.200",
            "fd00:ec2::254",
            "fd20:ce::254",
            "fd00:c1::a9fe:a9fe",
            "fd00:a9fe:a9fe::1",
            "fd00:42::42",
        ];
        assert_eq!(metadata.map(has), [false; 7]);
        let private = [
            "10.1.2.3",
            "100.100.100.201",
            "100.64.0.1",
            "fd00:ec3::1",
            "fc00::1",
        ];
        assert_eq!(private.map(has), [true; 5]);
    }

    #[test]
    fn only_a_listed_host_and_port_is_dialled_and_a_wildcard_is_vetted() {
        let list = ["wiki.corp.test:443", "*.dev.test:8443", "10.20.0.0/16:5432"];
        let list = list.map(|text| text.parse().unwrap());
        let is_unvetted = |host, port| {
            dial_settings(&list, &Host::parse(host).unwrap(), port).map(|it| it.address.is_some())
        };
        assert_eq!(is_unvetted("wiki.corp.test", 443), Some(true));
        assert_eq!(is_unvetted("10.20.3.4", 5432), Some(true));
        assert_eq!(is_unvetted("a.dev.test", 8443), Some(false));
        for (host, port) in [
            ("wiki.corp.test", 22),
            ("a.b.dev.test", 8443),
            ("10.21.0.1", 5432),
        ] {
            assert_eq!(is_unvetted(host, port), None, "{host}");
        }
    }

    #[test]
    fn an_entry_needs_a_port_and_a_host() {
        for text in [
            "wiki.corp.test",
            "https://wiki.corp.test:443",
            "**:443",
            "a.test:443/x",
            "",
        ] {
            assert!(text.parse::<AllowedOrigin>().is_err(), "{text}");
        }
    }
}
