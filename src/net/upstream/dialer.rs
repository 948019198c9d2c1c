//! Resolves a host, checks its addresses and connects. It is called only after the verdict, since
//! even a DNS query carries data out.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::address_guard::{AllowedAddresses, VettedAddr};
use super::requester::PoolTotals;
use super::resolver::{OriginResolver, ResolvedAddresses};
use super::{ParentProxy, SendContext, UpstreamError, UpstreamSettings};
use crate::common::{Host, Origin, Scheme, Secret, boxed_cold};
use crate::net::connector::Connectors;
use crate::net::http1::ProxyRoute;
use crate::net::stream::{BoxedStream, BufferSize, StreamControls, TcpConnection};
use crate::net::tls::TrustRoots;

/// The wait before the next address is tried in parallel (RFC 8305 §5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// Keeps NAT mappings alive during a long wait for a response.
const KEEPALIVE: Duration = Duration::from_secs(60);
const KEEPALIVE_PROBES: u32 = 4;
/// How long one address family may take to resolve, once the other's addresses have failed.
const LATE_ANSWER: Duration = Duration::from_secs(2);
/// Behind a parent proxy, queries for outside names may get no answer at all.
const MAX_LOOKUP_FOR_PARENT: Duration = Duration::from_secs(3);

pub struct Dialer {
    trust: TrustRoots,
    parent: Option<ParentProxy>,
    resolver: OriginResolver,
    listeners: Vec<SocketAddr>,
    pub(super) totals: Arc<PoolTotals>,
    pub connectors: Connectors,
}

/// A host and port to connect to, and which of the host's addresses are allowed.
#[derive(Clone, Copy)]
struct DialTarget<'a> {
    host: &'a Host,
    port: u16,
    allowed: AllowedAddresses<'a>,
}

impl Dialer {
    /// `dns` replaces the system's name servers. `listeners` are the gateway's own.
    pub fn new(
        trust: TrustRoots,
        dns: Option<SocketAddr>,
        parent: Option<ParentProxy>,
        listeners: Vec<SocketAddr>,
    ) -> Self {
        Self {
            trust,
            parent,
            resolver: OriginResolver::new(dns),
            listeners,
            totals: Arc::new(PoolTotals::new()),
            connectors: Connectors::default(),
        }
    }

    pub(super) fn tls_config(
        &self,
        settings: &UpstreamSettings,
    ) -> Result<Arc<ClientConfig>, UpstreamError> {
        let config = self.trust.client_config(&settings.roots);
        let mut config = config.map_err(|error| UpstreamError::Tls(error.to_string()))?;
        if let Some(identity) = &settings.client {
            identity.install(&mut config);
        }
        Ok(Arc::new(config))
    }

    pub(super) async fn dial(
        &self,
        context: SendContext<'_>,
        host: &Host,
        port: u16,
        settings: &UpstreamSettings,
    ) -> Result<BoxedStream, UpstreamError> {
        let (host, port, allowed) = match &settings.address {
            Some((host, port)) => (host, *port, AllowedAddresses::Any),
            None => (host, port, AllowedAddresses::PublicAnd(&settings.networks)),
        };
        // The connector resolves the name, and applies its own list.
        if let Some(name) = &settings.via {
            let streams = &context.requester.connector_streams;
            let opened = boxed_cold(self.connectors.open(name, host, port, streams)).await;
            return opened.map_err(|why| UpstreamError::Connector(name.clone(), why));
        }
        let target = DialTarget {
            host,
            port,
            allowed,
        };
        let Some(parent) = self.parent_for(host, settings) else {
            return Ok(Box::new(self.connect_direct(context, target).await?));
        };
        let stream = boxed_cold(self.dial_parent(context, parent, target, settings)).await?;
        boxed_cold(parent.open_tunnel(stream, host, port)).await
    }

    /// Connects to the parent proxy, if plain HTTP for `origin` goes to it with a full URL. Parents
    /// seldom allow CONNECT to other ports than 443.
    pub(super) async fn dial_http_proxy(
        &self,
        context: SendContext<'_>,
        origin: &Origin,
        settings: &UpstreamSettings,
    ) -> Result<Option<(BoxedStream, ProxyRoute)>, UpstreamError> {
        let (host, port) = (&origin.host, origin.port);
        let allowed = match &settings.address {
            None => AllowedAddresses::PublicAnd(&settings.networks),
            Some(address) if (&address.0, address.1) == (host, port) => AllowedAddresses::Any,
            // A URL cannot name one host and lead to another.
            Some(_) => return Ok(None),
        };
        let Some(parent) = self.parent_for(host, settings) else {
            return Ok(None);
        };
        let target = DialTarget {
            host,
            port,
            allowed,
        };
        let stream = self.dial_parent(context, parent, target, settings).await?;
        let login = parent.login.clone();
        Ok(Some((stream, ProxyRoute { login })))
    }

    pub fn parent_login(&self) -> Option<Secret> {
        self.parent.as_ref()?.encoded_login()
    }

    fn parent_for(&self, host: &Host, settings: &UpstreamSettings) -> Option<&ParentProxy> {
        (self.parent.as_ref())
            .filter(|_| !settings.bypasses_parent && settings.via.is_none())
            .filter(|parent| parent.is_used_for(host))
    }

    async fn dial_parent(
        &self,
        context: SendContext<'_>,
        parent: &ParentProxy,
        target: DialTarget<'_>,
        settings: &UpstreamSettings,
    ) -> Result<BoxedStream, UpstreamError> {
        let max_wait = MAX_LOOKUP_FOR_PARENT.min(settings.timeouts.connect / 2);
        self.vet_for_parent(context, target, max_wait).await?;
        let stream = self.connect_to_parent(context, parent).await;
        stream.map_err(|why| UpstreamError::Parent(format!("cannot be reached: {why}")))
    }

    /// The parent proxy is given the name, which its own rules need, and may pick any of its
    /// addresses, so all must pass the guard. A name that does not resolve here passes too, since
    /// often only the parent can resolve it.
    async fn vet_for_parent(
        &self,
        context: SendContext<'_>,
        target: DialTarget<'_>,
        max_wait: Duration,
    ) -> Result<(), UpstreamError> {
        let (host, requester) = (target.host, context.requester);
        let addresses = match (host.ip(), target.allowed) {
            (Some(ip), _) => vec![ip],
            (None, AllowedAddresses::Any) => Vec::new(),
            (None, _) if host.is_localhost() => vec![Ipv4Addr::LOCALHOST.into()],
            (None, _) => self.resolver.lookup_within(max_wait, host, requester).await,
        };
        (addresses.into_iter()).try_for_each(|ip| self.vet(ip, target).map(drop))
    }

    async fn connect_to_parent(
        &self,
        context: SendContext<'_>,
        parent: &ParentProxy,
    ) -> Result<BoxedStream, UpstreamError> {
        let Origin { scheme, host, port } = parent.origin();
        let target = DialTarget {
            host,
            port: *port,
            allowed: AllowedAddresses::Any,
        };
        let stream = Box::new(self.connect_direct(context, target).await?);
        if *scheme == Scheme::Http {
            return Ok(stream);
        }
        let config = self.tls_config(&UpstreamSettings::default())?;
        let secured = tls_connect(stream, &config, host, Vec::new(), context.buffers).await?;
        Ok(Box::new(secured))
    }

    async fn connect_direct(
        &self,
        context: SendContext<'_>,
        target: DialTarget<'_>,
    ) -> Result<TcpConnection, UpstreamError> {
        let ResolvedAddresses { known, rest } =
            self.resolver.lookup(target.host, context.requester).await?;
        let first = self.connect_to_any(known, target);
        let stream = match rest {
            None => first.await?,
            Some(rest) => {
                let second = async { self.connect_to_any(rest.await?, target).await };
                boxed_cold(unless_other_succeeds(first, second)).await?
            }
        };
        let controls = StreamControls::new(context.buffers);
        Ok(TcpConnection::new(stream, controls))
    }

    async fn connect_to_any(
        &self,
        addresses: Vec<IpAddr>,
        target: DialTarget<'_>,
    ) -> Result<TcpStream, UpstreamError> {
        let mut vetted = Vec::new();
        let mut failure = UpstreamError::Resolve("it has no address".into());
        for ip in addresses {
            match self.vet(ip, target) {
                Ok(address) => vetted.push(address),
                Err(refused) => failure = refused,
            }
        }
        let mut waiting = vetted.into_iter().take(MAX_ADDRESSES);
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.extend(waiting.next().map(connect));
            match timeout(ATTEMPT_DELAY, attempts.next()).await {
                Ok(Some(Ok(stream))) => return Ok(stream),
                Ok(Some(Err(error))) => failure = UpstreamError::Connect(error),
                Ok(None) => return Err(failure),
                Err(_still_trying) => {}
            }
        }
    }

    fn vet(&self, ip: IpAddr, target: DialTarget<'_>) -> Result<VettedAddr, UpstreamError> {
        VettedAddr::new((ip, target.port).into(), target.allowed, &self.listeners)
    }
}

/// Returns the result of `first`, unless `second` succeeds earlier or soon after `first` fails.
async fn unless_other_succeeds<T>(
    first: impl Future<Output = Result<T, UpstreamError>>,
    second: impl Future<Output = Result<T, UpstreamError>>,
) -> Result<T, UpstreamError> {
    match select(pin!(first), pin!(second)).await {
        Either::Left((Ok(done), _)) | Either::Right((Ok(done), _)) => Ok(done),
        Either::Right((Err(_), first)) => first.await,
        Either::Left((Err(failure), second)) => {
            let late = timeout(LATE_ANSWER, second).await;
            late.ok().and_then(Result::ok).ok_or(failure)
        }
    }
}

pub(super) async fn tls_connect(
    stream: BoxedStream,
    config: &Arc<ClientConfig>,
    host: &Host,
    protocols: Vec<Vec<u8>>,
    buffers: BufferSize,
) -> Result<TlsStream<BoxedStream>, UpstreamError> {
    let name = ServerName::try_from(host.as_str().to_owned());
    let name = name.map_err(|error| UpstreamError::Tls(error.to_string()))?;
    let connector = TlsConnector::from(config.clone());
    let limit = Some(buffers.tls_buffer_limit());
    let connector = connector.with_alpn(protocols);
    let connecting = connector.connect_with(name, stream, |tls| tls.set_buffer_limit(limit));
    connecting.await.map_err(tls_failure)
}

fn tls_failure(error: std::io::Error) -> UpstreamError {
    match error.downcast::<rustls::Error>() {
        Ok(rustls::Error::InvalidCertificate(error)) => UpstreamError::Untrusted(error),
        Ok(error) => UpstreamError::Handshake(error),
        Err(error) => UpstreamError::Tls(error.to_string()),
    }
}

#[expect(clippy::disallowed_methods, reason = "the one place that dials")]
async fn connect(address: VettedAddr) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(address.get()).await?;
    stream.set_nodelay(true)?;
    // No TCP_USER_TIMEOUT: it also ends a connection whose origin is alive and has paused reading.
    let keepalive = TcpKeepalive::new()
        .with_time(KEEPALIVE)
        .with_interval(KEEPALIVE / KEEPALIVE_PROBES)
        .with_retries(KEEPALIVE_PROBES);
    SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    Ok(stream)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_kernel_gives_up_on_a_dead_origin_but_not_on_one_that_has_paused_reading() {
        #[expect(clippy::disallowed_methods, reason = "the test's own listener")]
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = VettedAddr::new(listener.local_addr().unwrap(), AllowedAddresses::Any, &[]);
        let stream = connect(address.unwrap()).await.unwrap();
        let socket = SockRef::from(&stream);
        assert_eq!(socket.tcp_user_timeout().unwrap(), None);
        let probing =
            socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
        let total = socket.tcp_keepalive_time().unwrap() + probing;
        assert_eq!(total.as_secs(), 120);
    }
}
