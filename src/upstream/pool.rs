//! Verified connections, kept by origin. A pool serves one set of upstream settings, so a
//! connection made under one service's trust or networks never carries another's request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{CONTENT_TYPE, UPGRADE};
use http::{Request, Response};
use http_body::Body as _;
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::OnceCell;

use super::dial::secure;
use super::link::{Link, Loan, Shelf};
use super::{Body, Dialer, Failure, Settings};
use crate::stream::Stream;
use crate::target::{Host, Origin, Scheme};

const IDLE: Duration = Duration::from_secs(55);
/// Past this many origins, connections to further ones are used once and closed.
const MAX_ORIGINS: usize = 1024;

pub struct Pool {
    dialer: Arc<Dialer>,
    settings: Settings,
    tls: OnceCell<Arc<ClientConfig>>,
    shelves: Mutex<HashMap<Origin, Shelf>>,
}

/// The HTTP versions that can carry a request.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Either,
    /// A WebSocket upgrade.
    Http1,
    /// gRPC without TLS, where nothing is negotiated.
    Http2,
}

impl Need {
    fn of(request: &Request<Body>, origin: &Origin) -> Self {
        let headers = request.headers();
        let is_grpc = || {
            let kind = headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes());
            request.version() == http::Version::HTTP_2
                && kind.is_some_and(|kind| kind.starts_with(b"application/grpc"))
        };
        if headers.contains_key(UPGRADE) {
            Self::Http1
        } else if origin.scheme == Scheme::Http && is_grpc() {
            Self::Http2
        } else {
            Self::Either
        }
    }

    fn is_met_by(self, link: &Link) -> bool {
        self == Self::Either || link.is_http2() == (self == Self::Http2)
    }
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

    /// Sends `request`, whose URI need hold only a path and query, to `origin`.
    pub async fn send(
        &self,
        origin: &Origin,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Loan), Failure> {
        let need = Need::of(&request, origin);
        let shelf = self.shelf(origin);
        // An origin may close a kept connection just as we use it. The request then goes on a new
        // one if none of it was written, or if it is a bare read, which is safe to repeat.
        if let Some(mut link) = shelf.as_ref().and_then(|shelf| take(shelf, need)) {
            link.address(&mut request, origin)?;
            let spare = copy_if_repeatable(&request);
            request = match link.send(request).await {
                Ok(reply) => return Ok((reply, Loan::new(link, shelf))),
                Err(mut failed) => match (failed.take_message(), spare) {
                    (Some(unsent), _) => unsent,
                    (None, Some(spare)) if !failed.error().is_parse() => spare,
                    (None, _) => return Err(failed.into_error().into()),
                },
            };
        }
        let mut link = Box::pin(self.in_time(self.open(origin, need))).await?;
        if let (Some(shelf), Some(shared)) = (&shelf, link.share()) {
            shelf.lock().push(std::mem::replace(&mut link, shared));
        }
        link.address(&mut request, origin)?;
        let reply = link
            .send(request)
            .await
            .map_err(|failed| failed.into_error())?;
        Ok((reply, Loan::new(link, shelf)))
    }

    /// A bare connection, for an opaque tunnel.
    pub async fn tunnel(&self, host: &Host, port: u16) -> Result<Stream, Failure> {
        self.in_time(self.dialer.dial(host, port, &self.settings))
            .await
    }

    /// Lets go of connections that have been idle for long. Requests in flight are not disturbed.
    pub fn sweep(&self, now: Instant) {
        self.shelves.lock().retain(|_, shelf| {
            let mut links = shelf.lock();
            links.retain(|link| !link.is_closed() && now.duration_since(link.last_used) < IDLE);
            !links.is_empty() || Arc::strong_count(shelf) > 1
        });
    }

    fn shelf(&self, origin: &Origin) -> Option<Shelf> {
        let mut shelves = self.shelves.lock();
        if let Some(shelf) = shelves.get(origin) {
            return Some(shelf.clone());
        }
        (shelves.len() < MAX_ORIGINS).then(|| shelves.entry(origin.clone()).or_default().clone())
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let done = tokio::time::timeout(self.settings.timeouts.connect, work).await;
        done.unwrap_or(Err(Failure::ConnectTimeout))
    }

    async fn open(&self, origin: &Origin, need: Need) -> Result<Link, Failure> {
        let stream = self
            .dialer
            .dial(&origin.host, origin.port, &self.settings)
            .await?;
        if origin.scheme == Scheme::Http {
            return Link::handshake(stream, origin, need == Need::Http2).await;
        }
        let config = self
            .tls
            .get_or_try_init(async || self.dialer.tls_config(&self.settings))
            .await?;
        let protocols = match need {
            Need::Http1 => vec![b"http/1.1".to_vec()],
            Need::Either | Need::Http2 => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
        };
        let stream = secure(stream, config, &origin.host, protocols).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Link::handshake(Box::new(stream), origin, http2).await
    }
}

/// The most recently used connection that fits, so that spare ones go idle and close.
fn take(shelf: &Shelf, need: Need) -> Option<Link> {
    let mut links = shelf.lock();
    let (index, link) = (links.iter_mut().enumerate())
        .rfind(|(_, link)| need.is_met_by(link) && link.has_room())?;
    match link.share() {
        Some(shared) => {
            link.last_used = Instant::now();
            Some(shared)
        }
        None => Some(links.remove(index)),
    }
}

fn copy_if_repeatable(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method().is_safe() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(Body::default());
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.headers_mut() = request.headers().clone();
        *copy.extensions_mut() = request.extensions().clone();
        copy
    })
}
