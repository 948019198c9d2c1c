//! From a host name to a TCP connection. Called only after the verdict, since even a DNS query
//! carries data out.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::guard::{Reach, VettedAddr};
use super::shelf::Spares;
use super::{Failure, Parent, Settings};
use crate::rare::rare;
use crate::stream::{Stream, TLS_BUFFER, Tcp};
use crate::target::{Host, Scheme};
use crate::tls::Trust;

/// How long one address has before the next is tried beside it (RFC 8305 §5).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// Keeps a NAT from forgetting a connection while a model thinks.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Dialer {
    trust: Trust,
    parent: Option<Parent>,
    dns: Option<SocketAddr>,
    resolver: OnceCell<TokioResolver>,
    listeners: Vec<SocketAddr>,
    pub(super) spares: Arc<Spares>,
}

impl Dialer {
    /// `dns` replaces the system's name servers. `listeners` are the gateway's own.
    pub fn new(
        trust: Trust,
        dns: Option<SocketAddr>,
        parent: Option<Parent>,
        listeners: Vec<SocketAddr>,
    ) -> Self {
        Self {
            trust,
            parent,
            dns,
            resolver: OnceCell::new(),
            listeners,
            spares: Arc::new(Spares::new()),
        }
    }

    pub(super) fn tls_config(&self, settings: &Settings) -> Result<Arc<ClientConfig>, Failure> {
        let config = self.trust.client_config(&settings.roots);
        let mut config = config.map_err(|error| Failure::Tls(error.to_string()))?;
        if let Some(identity) = &settings.client {
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity.0.clone()));
        }
        Ok(Arc::new(config))
    }

    pub(super) async fn dial(
        &self,
        host: &Host,
        port: u16,
        settings: &Settings,
    ) -> Result<Stream, Failure> {
        let (host, port, reach) = match &settings.address {
            Some((host, port)) => (host, *port, Reach::Named),
            None => (host, port, Reach::Networks(&settings.networks)),
        };
        match self.parent.as_ref().filter(|parent| parent.carries(host)) {
            Some(parent) => rare(self.through(parent, host, port, reach)).await,
            None => Ok(Box::new(self.direct(host, port, reach).await?)),
        }
    }

    /// The parent resolves names, often because nothing behind it can. So only an address that is
    /// written out can be vetted here.
    async fn through(
        &self,
        parent: &Parent,
        host: &Host,
        port: u16,
        reach: Reach<'_>,
    ) -> Result<Stream, Failure> {
        if let Some(ip) = host.ip() {
            VettedAddr::new(SocketAddr::new(ip, port), reach, &self.listeners)?;
        } else if is_localhost(host) && matches!(reach, Reach::Networks(_)) {
            VettedAddr::new(
                SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port),
                reach,
                &self.listeners,
            )?;
        }
        let reached = async {
            let origin = parent.origin();
            let stream = Box::new(self.direct(&origin.host, origin.port, Reach::Named).await?);
            if origin.scheme == Scheme::Http {
                return Ok(stream as Stream);
            }
            let config = self.tls_config(&Settings::default())?;
            Ok::<Stream, Failure>(Box::new(
                secure(stream, &config, &origin.host, Vec::new()).await?,
            ))
        };
        let stream = reached
            .await
            .map_err(|failure| Failure::Parent(format!("cannot be reached: {failure}")))?;
        parent.open_tunnel(stream, host, port).await
    }

    async fn direct(&self, host: &Host, port: u16, reach: Reach<'_>) -> Result<Tcp, Failure> {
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
                Ok(Some(Ok(stream))) => return Ok(Tcp::new(stream, None)),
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

/// RFC 6761 §6.3.
fn is_localhost(host: &Host) -> bool {
    host.as_str().rsplit('.').next() == Some("localhost")
}

pub(super) async fn secure(
    stream: Stream,
    config: &Arc<ClientConfig>,
    host: &Host,
    protocols: Vec<Vec<u8>>,
) -> Result<TlsStream<Stream>, Failure> {
    let name = ServerName::try_from(host.as_str().to_owned());
    let name = name.map_err(|error| Failure::Tls(error.to_string()))?;
    let connector = TlsConnector::from(config.clone());
    connector
        .with_alpn(protocols)
        .connect_with(name, stream, |tls| tls.set_buffer_limit(Some(TLS_BUFFER)))
        .await
        .map_err(tls_failure)
}

fn tls_failure(error: std::io::Error) -> Failure {
    match error.downcast::<rustls::Error>() {
        Ok(error @ rustls::Error::InvalidCertificate(_)) => Failure::Untrusted(error),
        Ok(error) => Failure::Tls(error.to_string()),
        Err(error) => Failure::Tls(error.to_string()),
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
    // Keepalive is silent while data waits, and a dead HTTP/2 connection would stall all its users.
    #[cfg(target_os = "linux")]
    SockRef::from(&stream).set_tcp_user_timeout(Some(2 * KEEPALIVE))?;
    Ok(stream)
}
