//! Gives a listed host an address across the veth pair, and the gateway a listener on each of its
//! ports. All of it is created lazily, so a run whose clients use the proxy pays nothing.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};

use ipnet::{IpNet, Ipv4AddrRange};
use parking_lot::Mutex;

use super::sockets::{NamespaceSockets, NetNamespace};
use super::veth;
use crate::common::Host;

pub struct HostRoutes {
    sockets: Arc<NamespaceSockets>,
    /// The listed addresses and networks, which are routed in addition to the pool for names.
    literals: BTreeSet<IpNet>,
    has_veth: OnceLock<bool>,
    ports: Mutex<BTreeSet<u16>>,
    assigned: Mutex<AssignedAddresses>,
}

/// An address is never reused, so a client may cache it for the whole run.
struct AssignedAddresses {
    by_name: HashMap<Host, IpAddr>,
    by_address: HashMap<IpAddr, Host>,
    free: Ipv4AddrRange,
}

impl HostRoutes {
    pub fn new(sockets: Arc<NamespaceSockets>, literals: BTreeSet<IpNet>) -> Self {
        let assigned = AssignedAddresses {
            by_name: HashMap::new(),
            by_address: HashMap::new(),
            free: veth::NAME_POOL.hosts(),
        };
        Self {
            sockets,
            literals,
            has_veth: OnceLock::new(),
            ports: Mutex::default(),
            assigned: assigned.into(),
        }
    }

    /// Returns the host's address, and gives each new listener to `serve`. It blocks.
    pub fn open(
        &self,
        host: &Host,
        ports: &BTreeSet<u16>,
        serve: impl Fn(TcpListener),
    ) -> Option<IpAddr> {
        let has_veth = self.has_veth.get_or_init(|| {
            let warn = |error: &_| {
                tracing::warn!(
                    "only clients that use the proxy can get out: cannot make a veth pair: {error}"
                );
            };
            veth::create(&self.sockets, &self.literals)
                .inspect_err(warn)
                .is_ok()
        });
        has_veth.then_some(())?;
        let mut families = vec![IpAddr::from(Ipv4Addr::UNSPECIFIED)];
        if self.literals.iter().any(|it| it.addr().is_ipv6()) {
            families.push(Ipv6Addr::UNSPECIFIED.into());
        }
        for &port in ports.iter().filter(|&&port| self.ports.lock().insert(port)) {
            for &any in &families {
                let address = SocketAddr::new(any, port);
                match self.sockets.listen(NetNamespace::Gateway, address) {
                    Ok(listener) => serve(listener),
                    Err(error) => {
                        tracing::warn!("cannot listen on port {port} for the sandbox: {error}")
                    }
                }
            }
        }
        host.ip().or_else(|| self.assign(host))
    }

    fn assign(&self, name: &Host) -> Option<IpAddr> {
        let mut assigned = self.assigned.lock();
        if let Some(&address) = assigned.by_name.get(name) {
            return Some(address);
        }
        let mut free = assigned.free.by_ref().map(IpAddr::from);
        let address = free.find(|&address| !self.literals.contains(&address.into()))?;
        assigned.by_name.insert(name.clone(), address);
        assigned.by_address.insert(address, name.clone());
        Some(address)
    }

    pub fn name_at(&self, address: IpAddr) -> Option<Host> {
        self.assigned.lock().by_address.get(&address).cloned()
    }
}
