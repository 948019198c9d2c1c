//! PostgreSQL with a client, up to its verdict: TLS, the startup packet and the sandbox's login.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use rustls::server::Acceptor;
use tokio_rustls::LazyConfigAcceptor;

use crate::common::{Host, Refusal, Secret};
use crate::net::stream::BoxedStream;
use crate::protocols::postgres::{ALPN, DatabaseTarget, Startup, StartupPacket, message};
use crate::proxy::authenticated::AuthenticatedSandbox;
use crate::proxy::client::ClientConnection;
use crate::proxy::pipeline::postgres::{self, MessageStream, SessionRelay, SessionRequest};
use crate::proxy::report::RequestSummary;
use crate::telemetry::audit::RequestId;

/// The first byte of a TLS handshake record. A startup packet begins with a zero.
const TLS_HANDSHAKE: u8 = 22;

/// What is known of the server that a client wants, before it has sent anything.
pub enum DialledServer {
    Named(Host, u16),
    /// A connection that came to this port without a name. TLS may give one, or else the
    /// database's name picks the service. The host is the address that was dialled.
    Redirected(Option<Host>, u16),
    /// `--postgres-listen`, at this address. The database's name picks the service.
    Listener(Option<Host>),
}

enum HandshakeError {
    Closed,
    /// Not yet recorded.
    Refused(Refusal),
    Recorded(Refusal, RequestId),
}

impl From<io::Error> for HandshakeError {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl From<Refusal> for HandshakeError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

struct Handshake<'a> {
    client: &'a ClientConnection,
    stream: MessageStream,
    server: DialledServer,
    sandbox: Option<AuthenticatedSandbox>,
}

/// Returns the stream, and the last bytes that it is to be sent before it closes.
pub async fn serve(
    client: &ClientConnection,
    stream: BoxedStream,
    server: DialledServer,
) -> (BoxedStream, Vec<u8>) {
    let mut handshake = Handshake {
        client,
        stream: MessageStream::new(stream),
        server,
        sandbox: client.tunnel_owner.get().cloned(),
    };
    let late = || bad_request("its login did not arrive in time");
    let opened = client.until_timeout(Box::pin(handshake.run())).await;
    let (refusal, id) = match opened.unwrap_or_else(|| Err(late())) {
        Ok(Some(relay)) => {
            let mut stream = handshake.stream.into_stream();
            let last = Box::pin(relay.run(client, &mut stream)).await;
            client.head_pending.store(false, Relaxed);
            return (stream, last);
        }
        Ok(None) | Err(HandshakeError::Closed) => {
            return (handshake.stream.into_stream(), Vec::new());
        }
        Err(HandshakeError::Refused(refusal)) => {
            let id = handshake.record(&refusal).await;
            (refusal, id)
        }
        Err(HandshakeError::Recorded(refusal, id)) => (refusal, id),
    };
    (handshake.stream.into_stream(), message::fatal(&refusal, id))
}

impl Handshake<'_> {
    /// `None` after a cancel request, which gets no reply.
    async fn run(&mut self) -> Result<Option<SessionRelay>, HandshakeError> {
        self.stream.read_more().await?;
        let mut has_tls = self.stream.unread.first() == Some(&TLS_HANDSHAKE);
        if has_tls {
            self.accept_tls().await?;
        }
        let mut asked_for_gss = false;
        loop {
            match self.next_packet().await? {
                StartupPacket::Startup(startup) => return self.open(startup).await.map(Some),
                StartupPacket::Cancel(key) => {
                    let cancelled = async {
                        self.identify_without_password().await?;
                        let (_busy, sandbox) = (self.client.busy(), self.sandbox.as_ref());
                        let sessions = &self.client.gateway.postgres;
                        sessions.cancel(self.client, sandbox, &key).await
                    };
                    if let Err(refusal) = cancelled.await {
                        self.record(&refusal).await;
                    }
                    return Ok(None);
                }
                // It could be a third party's, and pass for the client's (CVE-2021-23214).
                _ if !self.stream.unread.is_empty() => {
                    return Err(bad_request(
                        "it sent data behind its request for encryption",
                    ));
                }
                StartupPacket::SslRequest if !has_tls => {
                    self.stream.send(b"S").await?;
                    self.accept_tls().await?;
                    has_tls = true;
                }
                StartupPacket::GssEncRequest if !has_tls && !asked_for_gss => {
                    self.stream.send(b"N").await?;
                    asked_for_gss = true;
                }
                _ => return Err(bad_request("it asked for encryption twice")),
            }
        }
    }

    async fn next_packet(&mut self) -> Result<StartupPacket, HandshakeError> {
        loop {
            if let Some((packet, length)) = StartupPacket::parse(&self.stream.unread)? {
                self.stream.unread.drain(..length);
                return Ok(packet);
            }
            self.stream.read_more().await?;
        }
    }

    async fn accept_tls(&mut self) -> Result<(), HandshakeError> {
        let (client, gateway) = (self.client, &self.client.gateway);
        let closed = MessageStream::new(Box::new(tokio::io::empty()));
        let stream = std::mem::replace(&mut self.stream, closed).into_stream();
        let handshake = async {
            let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
            let named = start.client_hello().server_name().map(Host::parse);
            let named = named.transpose()?;
            if let (DialledServer::Redirected(_, port), Some(host)) = (&self.server, &named) {
                self.server = DialledServer::Named(host.clone(), *port);
            }
            let host = match &self.server {
                DialledServer::Named(host, _) => Some(host),
                DialledServer::Redirected(address, _) | DialledServer::Listener(address) => {
                    named.as_ref().or(address.as_ref())
                }
            };
            let host = host.context("it named no host")?.as_str();
            match &self.sandbox {
                Some(sandbox) => sandbox.admit_interception(gateway, host)?,
                None if gateway.interceptor.has_leaf(host) => {}
                None => gateway.quotas.unauthenticated.admit_new_host(host)?,
            }
            let mut config = Arc::unwrap_or_clone(gateway.interceptor.for_host(host)?);
            config.alpn_protocols = vec![ALPN.into()];
            let limit = Some(client.buffers().tls_buffer_limit());
            let accepted = start.into_stream_with(config.into(), |tls| tls.set_buffer_limit(limit));
            anyhow::Ok(accepted.await?)
        };
        let secured = handshake.await.map_err(|error| {
            gateway.metrics.handshake_failures.inc();
            let peer = client.peer.as_str();
            tracing::warn!(
                "TLS with the PostgreSQL client {peer} failed: {error}. Does it trust the CA?"
            );
            HandshakeError::Closed
        })?;
        self.stream = MessageStream::new(Box::new(secured));
        Ok(())
    }

    async fn open(&mut self, startup: Startup) -> Result<SessionRelay, HandshakeError> {
        self.stream.send(&startup.negotiation).await?;
        self.identify_without_password().await?;
        let sandbox = match self.sandbox.clone() {
            Some(sandbox) => sandbox,
            None => self.identify_by_password().await?,
        };
        // Before the verdict, or libpq would take a refusal for a fault of TLS and try without.
        (self.stream.send(&message::authentication(message::AUTH_OK))).await?;
        let (client, name) = (self.client, startup.database.as_str());
        let _busy = client.busy();
        client.begin_request();
        let snapshot = client.gateway.snapshot.load_full();
        let find = |port| (snapshot.policy).find_database(&sandbox.sandbox().role, name, port);
        let target = match &self.server {
            DialledServer::Named(host, port) => DatabaseTarget::new(host.clone(), *port, name),
            DialledServer::Redirected(_, port) => find(Some(*port))?,
            DialledServer::Listener(_) => find(None)?,
        };
        let settings = startup.settings;
        let request = SessionRequest { target, settings };
        let opened = postgres::open(client, sandbox, snapshot, request).await;
        opened.map_err(|(refusal, id)| HandshakeError::Recorded(refusal, id))
    }

    /// A client that is asked for a password gives up if it has none. So it is asked only if
    /// nothing else can show who it is.
    async fn identify_without_password(&mut self) -> Result<(), Refusal> {
        let (client, snapshot) = (self.client, self.client.gateway.snapshot.load_full());
        let policy = &snapshot.policy;
        let is_known = client.gateway.settings.sandbox.is_some()
            || policy.is_anonymous()
            || (policy.role_index().roles_at(client.peer.ip()).next()).is_some();
        if self.sandbox.is_none() && is_known {
            self.sandbox = Some(client.authenticate(&snapshot, None).await?);
        }
        Ok(())
    }

    async fn identify_by_password(&mut self) -> Result<AuthenticatedSandbox, HandshakeError> {
        let request = message::authentication(message::AUTH_CLEARTEXT);
        self.stream.send(&request).await?;
        let malformed = || bad_request("it sent no password of at most 16 KiB");
        let body = match self.stream.receive().await {
            Ok((b'p', body)) => body,
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error.into()),
            _ => return Err(malformed()),
        };
        let password = message::take_string(&mut body.as_slice()).ok_or_else(malformed)?;
        let password = Secret::new(String::from_utf8_lossy(password).trim());
        let snapshot = self.client.gateway.snapshot.load_full();
        let sandbox = self.client.authenticate(&snapshot, Some(password)).await?;
        Ok(self.sandbox.insert(sandbox).clone())
    }

    fn record(&self, refusal: &Refusal) -> impl Future<Output = RequestId> {
        let server = match &self.server {
            DialledServer::Named(host, port) => Some((host, *port)),
            _ => None,
        };
        let summary = RequestSummary::database_server(server);
        (self.client.reporter(self.sandbox.as_ref(), summary)).refusal(refusal)
    }
}

fn bad_request(why: &'static str) -> HandshakeError {
    HandshakeError::Refused(Refusal::bad_request(why))
}
