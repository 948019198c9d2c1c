//! From a host name to a TCP connection. Called only after the verdict, since even a DNS query
//! carries data out.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;

use super::guard::{Reach, VettedAddr};
use super::{Failure, Settings};
use crate::target::Host;
use crate::tls::Trust;

/// How long one address has before the next is tried beside it (RFC 8305 §5).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// Keeps a NAT from forgetting a connection while a model thinks.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Dialer {
    pub(super) trust: Trust,
    dns: Option<SocketAddr>,
    resolver: OnceCell<TokioResolver>,
    listeners: Vec<SocketAddr>,
}

impl Dialer {
    /// `dns` replaces the system's name servers. `listeners` are the gateway's own.
    pub fn new(trust: Trust, dns: Option<SocketAddr>, listeners: Vec<SocketAddr>) -> Self {
        Self {
            trust,
            dns,
            resolver: OnceCell::new(),
            listeners,
        }
    }

    pub(super) async fn dial(
        &self,
        host: &Host,
        port: u16,
        settings: &Settings,
    ) -> Result<TcpStream, Failure> {
        let (host, port, reach) = match &settings.address {
            Some((host, port)) => (host, *port, Reach::Named),
            None => (host, port, Reach::Networks(&settings.networks)),
        };
        let mut vetted = Vec::new();
        let mut failure = Failure::Resolve("it has no address".into());
        for ip in self.resolve(host).await? {
            match VettedAddr::new(SocketAddr::new(ip, port), reach, &self.listeners) {
                Ok(address) => vetted.push(address),
                Err(refused) => failure = refused,
            }
        }
        let mut waiting = vetted.into_iter().take(MAX_ADDRESSES);
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.extend(waiting.next().map(connect));
            match tokio::time::timeout(STAGGER, attempts.next()).await {
                Ok(Some(Ok(stream))) => return Ok(stream),
                Ok(Some(Err(error))) => failure = Failure::Connect(error),
                Ok(None) => return Err(failure),
                Err(_still_trying) => {}
            }
        }
    }

    /// The host's addresses, IPv4 and IPv6 by turns, so that one dead family costs one stagger.
    async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, Failure> {
        if let Some(ip) = host.ip() {
            return Ok(vec![ip]);
        }
        let failed = |error: NetError| Failure::Resolve(error.to_string());
        let resolver = self
            .resolver
            .get_or_try_init(async || resolver(self.dns))
            .await;
        let found = resolver
            .map_err(failed)?
            .lookup_ip(host.as_str())
            .await
            .map_err(failed)?;
        let (v4, v6): (Vec<_>, Vec<_>) = found.iter().partition(IpAddr::is_ipv4);
        let mut ranked: Vec<_> = v4
            .into_iter()
            .enumerate()
            .chain(v6.into_iter().enumerate())
            .collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        Ok(ranked.into_iter().map(|(_, ip)| ip).collect())
    }
}

fn resolver(dns: Option<SocketAddr>) -> Result<TokioResolver, NetError> {
    let mut builder = match dns {
        None => TokioResolver::builder_tokio()?,
        Some(address) => {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            let config = ResolverConfig::from_name_servers(vec![server]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        }
    };
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    builder.build()
}

#[expect(clippy::disallowed_methods, reason = "the one place that dials")]
async fn connect(address: VettedAddr) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(address.get()).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream)
}
