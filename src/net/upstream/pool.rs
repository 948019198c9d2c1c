//! The connection pool, keyed by origin. Each pool has one set of upstream settings, so a
//! connection made under one service's roots or networks never carries another's request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Response};
use http_body::Body as _;
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_rustls::client::TlsStream;

use super::connection::{OriginBody, UpstreamConnection};
use super::dialer::{Dialer, tls_connect};
use super::error::{FailedAttempt, Retryability, UpstreamError};
use super::origin_connections::{ConnectionNeeds, OriginConnections, PoolCheckout};
use super::replay_body::ReplayBody;
use super::settings::{MAX_RESPONSE_HEAD, UpstreamSettings};
use super::{PooledConnection, SendContext, http2};
use crate::common::{Body, Host, Origin, Scheme, boxed_cold};
use crate::net::http1::{self, InterimSink};
use crate::net::stream::{BoxedStream, BufferSize, StreamControls};

/// The most attempts at a request that the origin keeps refusing unprocessed.
const MAX_ATTEMPTS: u32 = 10;
/// The backoff before the third attempt. It doubles with each further attempt.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
/// How many times a request waits for another request's dial before it dials for itself.
const MAX_WAITS: usize = 4;
/// A larger upload can fill an HTTP/2 connection's window, so it gets a connection to itself.
const LARGE_UPLOAD: u64 = 1 << 20;

pub struct Pool {
    dialer: Arc<Dialer>,
    settings: UpstreamSettings,
    tls: OnceCell<Arc<ClientConfig>>,
    /// Holds only origins that have a connection, so the caps on connections bound its size.
    origins: Mutex<HashMap<Origin, Arc<OriginConnections>>>,
}

impl Pool {
    pub fn new(dialer: Arc<Dialer>, settings: UpstreamSettings) -> Self {
        Self {
            dialer,
            settings,
            tls: OnceCell::new(),
            origins: Mutex::default(),
        }
    }

    /// Sends a request, whose URI need hold only a path and query, to `origin`.
    pub async fn send(
        &self,
        context: SendContext<'_>,
        origin: &Origin,
        head: &mut Parts,
        body: Body,
        interim: InterimSink<'_>,
    ) -> Result<(Response<OriginBody>, PooledConnection), UpstreamError> {
        let mut needs = ConnectionNeeds {
            http2: needs_http2(head, origin),
            buffers: context.buffers,
            exclusive: body.size_hint().lower() > LARGE_UPLOAD,
            avoids_idle: false,
            end_to_end: origin.scheme == Scheme::Http && needs_tunnel(head),
        };
        let (mut body, mut refusals) = (ReplayBody::new(body), 0);
        loop {
            let connections = self.connections_to(origin)?;
            let (upstream, is_new) = match connections.take(context.requester, needs) {
                Some(upstream) => (upstream, false),
                None => {
                    let connect = || self.connect(context, origin, &connections, needs);
                    boxed_cold(self.with_connect_timeout(connect())).await?
                }
            };
            let mut pooled =
                PooledConnection::new(upstream, connections, context.requester.clone(), needs);
            let was_sent = context.sent.swap(true, Relaxed);
            let FailedAttempt { failure, retry } =
                match pooled.send(head, body, context.has_secret, interim).await {
                    Ok(response) => return Ok((response, pooled)),
                    Err(unanswered) => unanswered,
                };
            drop(pooled);
            if matches!(retry, Retryability::Unsent(_) | Retryability::Refused(_)) {
                context.sent.store(was_sent, Relaxed);
            }
            body = match retry {
                // An origin may close an idle connection just as we reuse it.
                Retryability::SafeToRepeat if !is_new && !needs.avoids_idle => {
                    needs.avoids_idle = true;
                    ReplayBody::default()
                }
                Retryability::Unsent(body) if !is_new => body,
                Retryability::Unsent(body) | Retryability::Refused(Some(body))
                    if refusals + 1 < MAX_ATTEMPTS =>
                {
                    if refusals > 0 {
                        boxed_cold(back_off(refusals)).await;
                    }
                    refusals += 1;
                    body
                }
                Retryability::Refused(_) => return Err(UpstreamError::Unprocessed),
                _ => return Err(failure),
            };
        }
    }

    /// Opens an unpooled TCP connection, for an opaque tunnel.
    pub async fn tunnel(
        &self,
        context: SendContext<'_>,
        host: &Host,
        port: u16,
    ) -> Result<BoxedStream, UpstreamError> {
        #[expect(clippy::disallowed_methods, reason = "the pool dials")]
        let dialled = self.dialer.dial(context, host, port, &self.settings);
        self.with_connect_timeout(dialled).await
    }

    /// Starts TLS on a connection to `host`, and verifies its certificate.
    pub async fn start_tls(
        &self,
        stream: BoxedStream,
        host: &Host,
        protocols: Vec<Vec<u8>>,
        buffers: BufferSize,
    ) -> Result<TlsStream<BoxedStream>, UpstreamError> {
        let build = async || self.dialer.tls_config(&self.settings);
        let config = self.tls.get_or_try_init(build).await?;
        tls_connect(stream, config, host, protocols, buffers).await
    }

    /// Closes expired idle connections. Requests in flight are not affected.
    pub fn sweep(&self, now: Instant) {
        let is_wanted = |connections: &Arc<OriginConnections>| {
            // Checked first, since a request that ends now returns its connection to the idle list.
            let is_in_use = Arc::strong_count(connections) > 1;
            connections.sweep(now) || is_in_use
        };
        self.origins.lock().retain(|_, it| is_wanted(it));
    }

    fn connections_to(&self, origin: &Origin) -> Result<Arc<OriginConnections>, http::Error> {
        let mut origins = self.origins.lock();
        if let Some(connections) = origins.get(origin) {
            return Ok(connections.clone());
        }
        let host = HeaderValue::try_from(origin.authority())?;
        let totals = self.dialer.totals.clone();
        let connections = Arc::new(OriginConnections::new(origin.scheme, host, totals));
        origins.insert(origin.clone(), connections.clone());
        Ok(connections)
    }

    async fn with_connect_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, UpstreamError>>,
    ) -> Result<T, UpstreamError> {
        let done = timeout(self.settings.timeouts.connect, work).await;
        done.unwrap_or(Err(UpstreamError::ConnectTimeout))
    }

    /// Waits for a dial in progress, or dials. Also returns whether the connection is new.
    async fn connect(
        &self,
        context: SendContext<'_>,
        origin: &Origin,
        connections: &OriginConnections,
        needs: ConnectionNeeds,
    ) -> Result<(UpstreamConnection, bool), UpstreamError> {
        let max_wait = self.settings.timeouts.connect / 2;
        let mut waited_for = None;
        for _ in 0..MAX_WAITS {
            match connections.take_or_dial(context.requester, needs, max_wait) {
                PoolCheckout::Ready(upstream) => return Ok((upstream, false)),
                PoolCheckout::Wait(mut failed) => {
                    if let Ok(Ok(())) = timeout(max_wait, failed.changed()).await {
                        break;
                    }
                }
                PoolCheckout::Dial(others) => {
                    waited_for = others;
                    break;
                }
            }
        }
        let opened = boxed_cold(self.open(context, origin, connections, needs)).await;
        match (&opened, &waited_for) {
            (Ok(upstream), _) => connections.register(upstream, context.requester, needs),
            (Err(_), Some(others)) => others.send_replace(()),
            (Err(_), None) => {}
        }
        Ok((opened?, true))
    }

    async fn open(
        &self,
        context: SendContext<'_>,
        origin: &Origin,
        connections: &OriginConnections,
        needs: ConnectionNeeds,
    ) -> Result<UpstreamConnection, UpstreamError> {
        let new_client = |stream| {
            let client = http1::Http1Client::new(stream, MAX_RESPONSE_HEAD);
            client.set_controls(StreamControls::new(needs.buffers));
            client
        };
        if origin.scheme == Scheme::Http && needs.http2.is_none() && !needs.end_to_end {
            #[expect(clippy::disallowed_methods, reason = "the pool dials")]
            let dialled = self.dialer.dial_http_proxy(context, origin, &self.settings);
            if let Some((stream, route)) = boxed_cold(dialled).await? {
                let mut client = new_client(stream);
                client.set_proxy(route);
                return Ok(UpstreamConnection::Http1(client, needs.buffers));
            }
        }
        #[expect(clippy::disallowed_methods, reason = "the pool dials")]
        let dialled = (self.dialer).dial(context, &origin.host, origin.port, &self.settings);
        let (mut stream, mut is_http2) = (dialled.await?, needs.http2 == Some(true));
        if origin.scheme == Scheme::Https {
            let protocols = match needs.http2 {
                Some(false) => vec![b"http/1.1".to_vec()],
                _ => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
            };
            let secured = self
                .start_tls(stream, &origin.host, protocols, needs.buffers)
                .await?;
            is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            stream = Box::new(secured);
        }
        if is_http2 {
            let streams = connections.expected_streams();
            let connection =
                http2::Http2Connection::handshake(stream, needs.buffers, streams).await?;
            return Ok(UpstreamConnection::Http2(connection));
        }
        Ok(UpstreamConnection::Http1(new_client(stream), needs.buffers))
    }
}

/// `Some(false)` for a WebSocket upgrade, and `Some(true)` for gRPC without TLS, which has no ALPN.
fn needs_http2(head: &Parts, origin: &Origin) -> Option<bool> {
    let is_grpc = || {
        let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes());
        head.version == http::Version::HTTP_2
            && kind.is_some_and(|kind| kind.starts_with(b"application/grpc"))
    };
    if head.headers.contains_key(UPGRADE) {
        Some(false)
    } else {
        (origin.scheme == Scheme::Http && is_grpc()).then_some(true)
    }
}

/// A parent proxy would not relay an upgrade, and may answer TRACE itself, with the gateway's login.
fn needs_tunnel(head: &Parts) -> bool {
    let is_method = |name: &&str| name.eq_ignore_ascii_case(head.method.as_str());
    head.headers.contains_key(UPGRADE) || ["TRACE", "TRACK"].iter().any(is_method)
}

/// Sleeps with jitter, so that requests that were refused together are not retried together.
async fn back_off(refusals: u32) {
    let longest = FIRST_BACKOFF * (1 << refusals);
    sleep(longest.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
}
