//! A veth pair from the sandbox to a namespace that holds nothing but the gateway's listeners.
//!
//! A listener in the sandbox's own namespace, on any address, would keep a server there from
//! binding the same port on 0.0.0.0. Constants and layouts are those of rtnetlink(7).

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use ipnet::{IpNet, Ipv4Net};

use super::sockets::{NamespaceSockets, NetNamespace, SocketKind};
use crate::net::netlink::{NLM_F_ACK, NLM_F_CREATE, Netlink, attribute, family_and_bytes};

/// Listed names get their addresses from here. RFC 2544 keeps 198.18.0.0/15 off the internet.
pub const NAME_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 16);

/// The addresses of the two ends of the veth pair.
pub struct VethAddresses {
    pub sandbox: IpAddr,
    gateway: IpAddr,
    prefix: u8,
}

pub const IPV4: VethAddresses = VethAddresses {
    sandbox: IpAddr::V4(Ipv4Addr::new(198, 19, 255, 254)),
    gateway: IpAddr::V4(Ipv4Addr::new(198, 19, 255, 253)),
    prefix: 30,
};
/// From the IPv6 benchmarking block (RFC 5180).
pub const IPV6: VethAddresses = VethAddresses {
    sandbox: IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 2)),
    gateway: IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1)),
    prefix: 126,
};

/// Interface indexes. Some kernels give each new namespace a few tunnel devices.
const LOOPBACK: u32 = 1;
const SANDBOX_END: u32 = 100;
const GATEWAY_END: u32 = 101;

const RTM_NEWLINK: u16 = 16;
const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;
const IFF_UP: u32 = 1;
const IFLA_IFNAME: u16 = 3;
const IFLA_LINKINFO: u16 = 18;
const IFLA_NET_NS_FD: u16 = 28;
const IFLA_INFO_KIND: u16 = 1;
const IFLA_INFO_DATA: u16 = 2;
const VETH_INFO_PEER: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_F_NODAD: u8 = 2;
const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const RTA_GATEWAY: u16 = 5;
/// A route's table, protocol, scope and type: main, static, universe and unicast.
const UNICAST: [u8; 4] = [254, 4, 0, 1];
/// The same four fields: local, static, host and local.
const LOCAL: [u8; 4] = [255, 4, 254, 2];

/// Whether `network` is apart from loopback, multicast and the addresses of the pair itself.
pub fn can_route(network: IpNet) -> bool {
    let own = [
        IPV4.sandbox,
        IPV6.sandbox,
        NAME_POOL.addr().into(),
        Ipv4Addr::LOCALHOST.into(),
        Ipv6Addr::LOCALHOST.into(),
    ];
    let first = network.addr();
    !first.is_loopback()
        && !first.is_multicast()
        && !own.iter().any(|ip| network.contains(ip))
        && !IpNet::from(NAME_POOL).contains(&network)
}

/// Creates the pair, and routes only [`NAME_POOL`] and `addresses` across it.
pub fn create(sockets: &NamespaceSockets, addresses: &BTreeSet<IpNet>) -> io::Result<()> {
    let sandbox = Netlink::new(sockets.open(NetNamespace::Sandbox, SocketKind::Route)?);
    let gateway = Netlink::new(sockets.open(NetNamespace::Gateway, SocketKind::Route)?);
    let namespace = sockets.open(NetNamespace::Gateway, SocketKind::Namespace)?;
    let name = attribute(IFLA_IFNAME, b"keystile\0");
    let peer_namespace = attribute(IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
    let peer = [interface(GATEWAY_END, 0), name.clone(), peer_namespace].concat();
    let veth = [
        attribute(IFLA_INFO_KIND, b"veth"),
        attribute(IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer)),
    ];
    let veth = attribute(IFLA_LINKINFO, &veth.concat());
    let pair = [interface(SANDBOX_END, 0), name, veth];
    send_request(&sandbox, RTM_NEWLINK, &pair)?;
    send_request(&gateway, RTM_NEWLINK, &[interface(LOOPBACK, IFF_UP)])?;
    send_request(&gateway, RTM_NEWLINK, &[interface(GATEWAY_END, IFF_UP)])?;
    send_request(&sandbox, RTM_NEWLINK, &[interface(SANDBOX_END, IFF_UP)])?;

    let networks = addresses.iter().copied().chain([NAME_POOL.into()]);
    let (v4, v6): (Vec<_>, Vec<_>) = networks.partition(|network| network.addr().is_ipv4());
    for (ends, networks) in [(IPV4, v4), (IPV6, v6)] {
        if !networks.is_empty() {
            add_address(&sandbox, SANDBOX_END, ends.sandbox, ends.prefix)?;
            add_address(&gateway, GATEWAY_END, ends.gateway, ends.prefix)?;
        }
        for network in networks {
            let via = attribute(RTA_GATEWAY, &family_and_bytes(ends.gateway).1);
            add_route(&sandbox, network, UNICAST, via)?;
            let device = attribute(RTA_OIF, &LOOPBACK.to_ne_bytes());
            add_route(&gateway, network, LOCAL, device)?;
        }
    }
    Ok(())
}

/// A `struct ifinfomsg` that sets `flags`.
fn interface(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn add_address(socket: &Netlink, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
    let (family, bytes) = family_and_bytes(address);
    let header = [[family, prefix, IFA_F_NODAD, 0], index.to_ne_bytes()].concat();
    send_request(socket, RTM_NEWADDR, &[header, attribute(IFA_LOCAL, &bytes)])
}

fn add_route(socket: &Netlink, to: IpNet, kind: [u8; 4], next_hop: Vec<u8>) -> io::Result<()> {
    let (family, bytes) = family_and_bytes(to.addr());
    let header = [[family, to.prefix_len(), 0, 0], kind, [0; 4]].concat();
    let parts = [header, attribute(RTA_DST, &bytes), next_hop];
    send_request(socket, RTM_NEWROUTE, &parts)
}

fn send_request(socket: &Netlink, kind: u16, parts: &[Vec<u8>]) -> io::Result<()> {
    (socket.request(kind, NLM_F_CREATE | NLM_F_ACK, &parts.concat())).map(drop)
}
