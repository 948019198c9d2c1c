//! The address guard: which addresses may be dialled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::UpstreamError;

/// An address that passed the guard. The dialler connects to nothing else.
#[derive(Clone, Copy, Debug)]
pub struct VettedAddr(SocketAddr);

/// Which addresses the operator allows besides the public ones.
#[derive(Clone, Copy)]
pub enum AllowedAddresses<'a> {
    PublicAnd(&'a [IpNet]),
    /// Any address: the operator configured this destination, and no sandbox chose it.
    Any,
}

impl VettedAddr {
    pub fn new(
        address: SocketAddr,
        allowed: AllowedAddresses<'_>,
        listeners: &[SocketAddr],
    ) -> Result<Self, UpstreamError> {
        let ip = address.ip().to_canonical();
        let address = SocketAddr::new(ip, address.port());
        let reachable = match allowed {
            AllowedAddresses::Any => true,
            AllowedAddresses::PublicAnd(networks) => {
                is_public(ip) || networks.iter().any(|network| network.contains(&ip))
            }
        };
        // The unspecified address is another name for this machine.
        if !reachable || ip.is_unspecified() {
            return Err(UpstreamError::Private(ip));
        }
        if listeners.iter().any(|&own| is_served_by(own, address)) {
            return Err(UpstreamError::OwnListener(address));
        }
        Ok(Self(address))
    }

    pub fn get(self) -> SocketAddr {
        self.0
    }
}

fn is_served_by(listener: SocketAddr, address: SocketAddr) -> bool {
    // Only this machine's own addresses can be bound. Binding sends nothing.
    #[expect(clippy::disallowed_methods, reason = "bound and closed unused")]
    let is_local = || UdpSocket::bind((address.ip(), 0)).is_ok();
    listener.port() == address.port()
        && (listener.ip().to_canonical() == address.ip()
            || listener.ip().is_unspecified() && is_local())
}

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// The special-purpose blocks of RFC 6890, multicast, and Azure's host agent.
const SPECIAL_V4: [Ipv4Net; 15] = [
    v4(0, 0, 0, 0, 8),
    v4(10, 0, 0, 0, 8),
    v4(100, 64, 0, 0, 10),
    v4(127, 0, 0, 0, 8),
    v4(168, 63, 129, 16, 32),
    v4(169, 254, 0, 0, 16),
    v4(172, 16, 0, 0, 12),
    v4(192, 0, 0, 0, 24),
    v4(192, 0, 2, 0, 24),
    v4(192, 88, 99, 0, 24),
    v4(192, 168, 0, 0, 16),
    v4(198, 18, 0, 0, 15),
    v4(198, 51, 100, 0, 24),
    v4(203, 0, 113, 0, 24),
    v4(224, 0, 0, 0, 3),
];
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Protocol assignments (Teredo among them) and documentation.
const SPECIAL_V6: [Ipv6Net; 3] = [v6(0x2001, 0, 23), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];

pub fn is_public(ip: IpAddr) -> bool {
    let inside = |high: u16, low: u16| {
        is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
    };
    match ip {
        IpAddr::V4(ip) => !SPECIAL_V4.iter().any(|block| block.contains(&ip)),
        IpAddr::V6(ip) => match ip.segments() {
            // NAT64 (RFC 6052) and 6to4 (RFC 3056) lead to the IPv4 address that they carry.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => inside(high, low),
            // So does ISATAP (RFC 5214), under any prefix.
            [.., 0 | 0x200, 0x5efe, high, low] if !inside(high, low) => false,
            _ => GLOBAL_V6.contains(&ip) && !SPECIAL_V6.iter().any(|block| block.contains(&ip)),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(ip: &str, networks: &[&str]) -> bool {
        let networks: Vec<IpNet> = networks.iter().map(|text| text.parse().unwrap()).collect();
        let address = SocketAddr::new(ip.parse().unwrap(), 443);
        VettedAddr::new(address, AllowedAddresses::PublicAnd(&networks), &[]).is_ok()
    }

    #[test]
    fn addresses_that_are_not_public_are_refused() {
        let private = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 \
            168.63.129.16 169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 \
            192.168.1.1 198.19.0.1 203.0.113.9 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 \
            ::ffff:10.0.0.1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::169.254.169.254 64:ff9b:1::1 \
            2002:7f00:1:: 2001::1 2001:db8::1 2600::5efe:10.0.0.1 fc00::1 fd00:ec2::254 fe80::1 \
            fec0::1 ff02::1 100::1";
        for ip in private.split_whitespace() {
            assert!(!passes(ip, &[]), "{ip}");
        }
    }

    #[test]
    fn public_addresses_pass() {
        let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.0.1 172.32.0.1 \
            223.255.255.255 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::";
        for ip in public.split_whitespace() {
            assert!(passes(ip, &[]), "{ip}");
        }
    }

    #[test]
    fn a_listed_network_opens_only_itself() {
        let networks = ["10.20.0.0/16"];
        assert!(passes("10.20.3.4", &networks) && passes("::ffff:10.20.3.4", &networks));
        assert!(!passes("10.21.0.1", &networks));
        assert!(!passes("0.0.0.0", &["0.0.0.0/0"]));
    }

    #[test]
    fn own_listeners_are_refused_even_when_named() {
        let listeners = ["127.0.0.1:9901", "0.0.0.0:3128"].map(|text| text.parse().unwrap());
        let passes = |text: &str| {
            VettedAddr::new(text.parse().unwrap(), AllowedAddresses::Any, &listeners).is_ok()
        };
        assert!(!passes("127.0.0.1:9901") && !passes("[::ffff:127.0.0.1]:9901"));
        assert!(!passes("127.0.0.1:3128"));
        assert!(passes("127.0.0.1:9902"));
    }
}
