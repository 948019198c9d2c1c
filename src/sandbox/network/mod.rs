//! The sandbox's network namespace, as `run` uses it from outside.

mod hosts_file;
mod listed_hosts;
mod name_server;
mod program_finder;
mod routes;
mod sockets;
mod veth;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use socket2::Socket;
use tokio::sync::oneshot;

pub use super::process::channel::PROXY_PORT;
pub use listed_hosts::ListedHosts;
pub(super) use sockets::run_helper;

use super::GeneratedFile;
use super::process::SandboxProcess;
use crate::common::Host;
use crate::proxy::{ListenerKind, Listeners, Namespace};
use name_server::NameServer;
use program_finder::ProgramFinder;
use routes::HostRoutes;
use sockets::{NamespaceSockets, NetNamespace, SocketKind};

pub struct SandboxNetwork {
    sockets: Arc<NamespaceSockets>,
    programs: ProgramFinder,
    routes: HostRoutes,
    /// From the policy at the start of the run.
    listed: ListedHosts,
    dns_socket: Socket,
}

impl SandboxNetwork {
    pub fn new(sandbox: &SandboxProcess, listed: ListedHosts) -> anyhow::Result<Self> {
        let procfs = sandbox.procfs().try_clone_to_owned()?;
        let sockets = Arc::new(NamespaceSockets::new(procfs));
        Ok(Self {
            dns_socket: sandbox.udp_socket().try_clone_to_owned()?.into(),
            programs: ProgramFinder::new(sockets.clone()),
            routes: HostRoutes::new(sockets.clone(), listed.addresses.clone()),
            listed,
            sockets,
        })
    }

    /// Binds the listed services of the host's loopback at the same addresses in the sandbox.
    pub fn listen_on_loopback(&self) -> anyhow::Result<Vec<(TcpListener, ListenerKind)>> {
        let mut listeners = Vec::new();
        for (&address, host) in &self.listed.loopback {
            match self.sockets.listen(NetNamespace::Sandbox, address) {
                Ok(listener) => listeners.push((listener, ListenerKind::Direct(host.clone()))),
                Err(error) if address.is_ipv6() && lacks_ipv6(&error) => {}
                Err(error) => {
                    let what =
                        format!("the policy lists {address}, which is not free in the sandbox");
                    return Err(error).context(what);
                }
            }
        }
        Ok(listeners)
    }

    /// Starts the name server for the other listed hosts. Returns /etc/hosts and /etc/resolv.conf.
    pub fn serve_names(
        self: &Arc<Self>,
        listeners: Listeners,
        role: Arc<str>,
    ) -> anyhow::Result<Vec<GeneratedFile>> {
        let mut named = Vec::new();
        for host in self.listed.hosts_without_dns() {
            let serve = |listener| listeners.add(listener, ListenerKind::Direct(None));
            let address = self.routes.open(&host, &self.listed.ports_of(&host), serve);
            named.extend(address.filter(|_| host.ip().is_none()).map(|ip| (host, ip)));
        }
        let name_server = NameServer {
            network: self.clone(),
            listeners,
            role,
            listed: None,
        };
        (name_server.start(self.dns_socket.try_clone()?))
            .context("cannot start the sandbox's name server")?;
        Ok(hosts_file::generate(&self.listed, &named))
    }
}

impl Namespace for SandboxNetwork {
    fn tcp_socket(&self, peer: IpAddr) -> io::Result<OwnedFd> {
        self.sockets
            .open(NetNamespace::Sandbox, SocketKind::tcp(peer))
    }

    fn own_addresses(&self, host: &Host) -> Vec<IpAddr> {
        self.listed.own_addresses(host)
    }

    fn name_at(&self, address: IpAddr) -> Option<Host> {
        self.routes.name_at(address)
    }

    fn program(&self, client: SocketAddr, server: SocketAddr) -> oneshot::Receiver<PathBuf> {
        self.programs.find(client, server)
    }
}

/// Whether binding `::1` failed because IPv6 is switched off.
pub fn lacks_ipv6(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)
    )
}
