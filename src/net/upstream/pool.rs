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

use super::connection::{Incoming, Link};
use super::dialer::{Dialer, secure};
use super::error::{Failure, Retry, Unanswered};
use super::origin_connections::{Found, Shelf, Want};
use super::replay_body::Replay;
use super::settings::{MAX_REPLY_HEAD, Settings};
use super::{Loan, Sender, http2};
use crate::common::body::Body;
use crate::common::runtime::cold::rare;
use crate::common::target::{Host, Origin, Scheme};
use crate::net::http1;
use crate::net::stream::{Controls, Stream};

/// The most attempts at a request that the origin keeps refusing unprocessed.
const MAX_SENDINGS: u32 = 10;
/// The backoff before the third attempt. It doubles with each further attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// How many times a request waits for another request's dial before it dials for itself.
const MAX_WAITS: usize = 4;
/// A larger upload can fill an HTTP/2 connection's window, so it gets a connection to itself.
const LARGE_UPLOAD: u64 = 1 << 20;

pub struct Pool {
    dialer: Arc<Dialer>,
    settings: Settings,
    tls: OnceCell<Arc<ClientConfig>>,
    /// Holds only origins that have a connection, so the caps on connections bound its size.
    shelves: Mutex<HashMap<Origin, Arc<Shelf>>>,
}

impl Pool {
    pub fn new(dialer: Arc<Dialer>, settings: Settings) -> Self {
        Self {
            dialer,
            settings,
            tls: OnceCell::new(),
            shelves: Mutex::default(),
        }
    }

    /// Sends a request, whose URI need hold only a path and query, to `origin`.
    pub async fn send(
        &self,
        sender: Sender<'_>,
        origin: &Origin,
        head: &mut Parts,
        body: Body,
    ) -> Result<(Response<Incoming>, Loan), Failure> {
        let mut want = Want {
            http2: needs_http2(head, origin),
            buffers: sender.buffers,
            alone: body.size_hint().lower() > LARGE_UPLOAD,
            avoids_idle: false,
        };
        let (mut body, mut refusals) = (Replay::new(body), 0);
        loop {
            let shelf = self.connections_to(origin)?;
            let (link, is_new) = match shelf.take(sender.tenant, want) {
                Some(link) => (link, false),
                None => rare(self.in_time(self.connect(sender, origin, &shelf, want))).await?,
            };
            let mut loan = Loan::new(link, shelf, sender.tenant.clone(), want);
            let was_sent = sender.sent.swap(true, Relaxed);
            let Unanswered { failure, retry } = match loan.send(head, body).await {
                Ok(reply) => return Ok((reply, loan)),
                Err(unanswered) => unanswered,
            };
            drop(loan);
            if matches!(retry, Retry::Unsent(_) | Retry::Refused(_)) {
                sender.sent.store(was_sent, Relaxed);
            }
            body = match retry {
                // An origin may close an idle connection just as we reuse it.
                Retry::BareRead if !is_new && !want.avoids_idle => {
                    want.avoids_idle = true;
                    Replay::default()
                }
                Retry::Unsent(body) if !is_new => body,
                Retry::Unsent(body) | Retry::Refused(Some(body)) if refusals + 1 < MAX_SENDINGS => {
                    if refusals > 0 {
                        rare(pause(refusals)).await;
                    }
                    refusals += 1;
                    body
                }
                Retry::Refused(_) => return Err(Failure::NotBegun),
                _ => return Err(failure),
            };
        }
    }

    /// Opens an unpooled TCP connection, for an opaque tunnel.
    pub async fn tunnel(
        &self,
        sender: Sender<'_>,
        host: &Host,
        port: u16,
    ) -> Result<Stream, Failure> {
        #[expect(clippy::disallowed_methods, reason = "the pool dials")]
        let dialled = self.dialer.dial(sender, host, port, &self.settings);
        self.in_time(dialled).await
    }

    /// Closes expired idle connections. Requests in flight are not affected.
    pub fn sweep(&self, now: Instant) {
        let is_wanted = |shelf: &Arc<Shelf>| {
            // Checked first, since a request that ends now returns its connection to the idle list.
            let is_in_use = Arc::strong_count(shelf) > 1;
            shelf.sweep(now) || is_in_use
        };
        self.shelves.lock().retain(|_, shelf| is_wanted(shelf));
    }

    fn connections_to(&self, origin: &Origin) -> Result<Arc<Shelf>, http::Error> {
        let mut shelves = self.shelves.lock();
        if let Some(shelf) = shelves.get(origin) {
            return Ok(shelf.clone());
        }
        let host = HeaderValue::try_from(origin.authority())?;
        let shelf = Arc::new(Shelf::new(origin.scheme, host, self.dialer.totals.clone()));
        shelves.insert(origin.clone(), shelf.clone());
        Ok(shelf)
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let done = timeout(self.settings.timeouts.connect, work).await;
        done.unwrap_or(Err(Failure::ConnectTimeout))
    }

    /// Waits for a dial in progress, or dials. Also returns whether the connection is new.
    async fn connect(
        &self,
        sender: Sender<'_>,
        origin: &Origin,
        shelf: &Shelf,
        want: Want,
    ) -> Result<(Link, bool), Failure> {
        let patience = self.settings.timeouts.connect / 2;
        let mut waited_for = None;
        for _ in 0..MAX_WAITS {
            match shelf.find(sender.tenant, want, patience) {
                Found::Link(link) => return Ok((link, false)),
                Found::Wait(mut failed) => {
                    if let Ok(Ok(())) = timeout(patience, failed.changed()).await {
                        break;
                    }
                }
                Found::Dial(others) => {
                    waited_for = others;
                    break;
                }
            }
        }
        let opened = rare(self.open(sender, origin, shelf, want)).await;
        match (&opened, &waited_for) {
            (Ok(link), _) => shelf.add(link, sender.tenant, want),
            (Err(_), Some(others)) => others.send_replace(()),
            (Err(_), None) => {}
        }
        Ok((opened?, true))
    }

    async fn open(
        &self,
        sender: Sender<'_>,
        origin: &Origin,
        shelf: &Shelf,
        want: Want,
    ) -> Result<Link, Failure> {
        #[expect(clippy::disallowed_methods, reason = "the pool dials")]
        let dialled = (self.dialer).dial(sender, &origin.host, origin.port, &self.settings);
        let (mut stream, mut is_http2) = (dialled.await?, want.http2 == Some(true));
        if origin.scheme == Scheme::Https {
            let build = async || self.dialer.tls_config(&self.settings);
            let config = self.tls.get_or_try_init(build).await?;
            let protocols = match want.http2 {
                Some(false) => vec![b"http/1.1".to_vec()],
                _ => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
            };
            let secured = secure(stream, config, &origin.host, protocols, want.buffers).await?;
            is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            stream = Box::new(secured);
        }
        if is_http2 {
            let streams = shelf.expected_streams();
            let connection = http2::Connection::handshake(stream, want.buffers, streams).await?;
            return Ok(Link::Http2(connection));
        }
        let client = http1::Client::new(stream, MAX_REPLY_HEAD);
        client.follow(Controls::new(want.buffers));
        Ok(Link::Http1(client, want.buffers))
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

/// Sleeps with jitter, so that requests that were refused together are not retried together.
async fn pause(refusals: u32) {
    let longest = FIRST_PAUSE * (1 << refusals);
    sleep(longest.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
}
