//! The sandbox's name server, on its loopback. It answers for the sandbox's own names and those
//! that the role lists. It never forwards a query, so none can leave.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hickory_resolver::proto::op::{Message, ResponseCode};
use socket2::Socket;
use tokio::net::UdpSocket;
use tokio::task::spawn_blocking;

use super::{ListedHosts, SandboxNetwork};
use crate::common::Host;
use crate::net::dns;
use crate::proxy::{ListenerKind, Listeners};

/// Also where resolvers look if there is no resolv.conf.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
const MAX_QUERY: usize = 1232;

pub struct NameServer {
    pub network: Arc<SandboxNetwork>,
    pub listeners: Listeners,
    pub role: Arc<str>,
    /// A cache, with the generation of the policy that it was computed from.
    pub listed: Option<(u64, ListedHosts)>,
}

impl NameServer {
    #[expect(clippy::disallowed_methods, reason = "the sandbox's DNS listener")]
    pub fn start(mut self, socket: Socket) -> io::Result<()> {
        socket.bind(&SocketAddr::from((ADDRESS, 53)).into())?;
        socket.set_nonblocking(true)?;
        let socket = UdpSocket::from_std(socket.into())?;
        tokio::spawn(async move {
            let mut buffer = [0; MAX_QUERY];
            loop {
                if let Ok((length, peer)) = socket.recv_from(&mut buffer).await
                    && let Some(response) =
                        self.answer(buffer.get(..length).unwrap_or_default()).await
                {
                    let _ = socket.send_to(&response, peer).await;
                }
            }
        });
        Ok(())
    }

    async fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let message = Message::from_vec(query).ok()?;
        let name = message.queries.first()?.name().to_ascii();
        let addresses = match Host::parse(&name) {
            Ok(name) if name.ip().is_none() => self.resolve(name).await,
            _ => Vec::new(),
        };
        let response = dns::answer(query, &addresses)?;
        if !addresses.is_empty() {
            return Some(response);
        }
        let mut response = Message::from_vec(&response).ok()?;
        response.metadata.response_code = ResponseCode::NXDomain;
        response.to_vec().ok()
    }

    async fn resolve(&mut self, name: Host) -> Vec<IpAddr> {
        let snapshot = self.listeners.snapshot();
        (self.listed).take_if(|(generation, _)| *generation != snapshot.generation);
        let (_, listed) = self.listed.get_or_insert_with(|| {
            let services = snapshot.policy.services_of(&self.role);
            (snapshot.generation, ListedHosts::new(services))
        });
        let ports = listed.ports_of(&name);
        if ports.is_empty() {
            return listed.own_addresses(&name);
        }
        let (network, listeners) = (self.network.clone(), self.listeners.clone());
        let serve = move |listener| listeners.add(listener, ListenerKind::Direct(None));
        let opened = spawn_blocking(move || network.routes.open(&name, &ports, serve)).await;
        opened.into_iter().flatten().collect()
    }
}
