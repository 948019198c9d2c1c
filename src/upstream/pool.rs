//! Verified connections, kept by origin. A pool serves one set of upstream settings, so a
//! connection made under one service's trust or networks never carries another's request.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use http::Response;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::request::Parts;
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::OnceCell;

use super::dial::secure;
use super::link::{Link, Unanswered};
use super::shelf::{Loan, Shelf};
use super::{Body, Dialer, Failure, Incoming, Settings};
use crate::rare::rare;
use crate::stream::Stream;
use crate::target::{Host, Origin, Scheme};

/// Past this many origins, connections to further ones are used once and closed.
const MAX_ORIGINS: usize = 1024;

pub struct Pool {
    dialer: Arc<Dialer>,
    settings: Settings,
    tls: OnceCell<Arc<ClientConfig>>,
    shelves: Mutex<HashMap<Origin, Arc<Shelf>>>,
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
    fn of(head: &Parts, origin: &Origin) -> Self {
        let headers = &head.headers;
        let is_grpc = || {
            let kind = headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes());
            head.version == http::Version::HTTP_2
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

    /// Sends a request, whose URI need hold only a path and query, to `origin`.
    pub async fn send(
        &self,
        origin: &Origin,
        head: &mut Parts,
        mut body: Body,
    ) -> Result<(Response<Incoming>, Loan), Failure> {
        let need = Need::of(head, origin);
        let shelf = self.shelf(origin);
        let mut kept = (shelf.as_ref()).and_then(|shelf| shelf.take(|link| need.is_met_by(link)));
        loop {
            let is_new = kept.is_none();
            let mut link = match kept.take() {
                Some(link) => link,
                None => rare(self.in_time(self.open(origin, need))).await?,
            };
            if is_new && let (Some(shelf), Some(shared)) = (&shelf, link.share()) {
                shelf.put(shared);
            }
            body = match link.send(head, body).await {
                Ok(reply) => return Ok((reply, Loan::new(link, shelf))),
                // An origin may close a kept connection just as we use it.
                Err(Unanswered {
                    again: Some(body), ..
                }) if !is_new => body,
                Err(Unanswered { failure, .. }) => return Err(failure),
            };
        }
    }

    /// A bare connection, for an opaque tunnel.
    pub async fn tunnel(&self, host: &Host, port: u16) -> Result<Stream, Failure> {
        self.in_time(self.dialer.dial(host, port, &self.settings))
            .await
    }

    /// Lets go of connections that have been idle for long. Requests in flight are not disturbed.
    pub fn sweep(&self, now: Instant) {
        let is_wanted = |shelf: &Arc<Shelf>| shelf.sweep(now) > 0 || Arc::strong_count(shelf) > 1;
        self.shelves.lock().retain(|_, shelf| is_wanted(shelf));
    }

    fn shelf(&self, origin: &Origin) -> Option<Arc<Shelf>> {
        let mut shelves = self.shelves.lock();
        if let Some(shelf) = shelves.get(origin) {
            return Some(shelf.clone());
        }
        let new = || Arc::new(Shelf::new(self.dialer.spares.clone()));
        (shelves.len() < MAX_ORIGINS)
            .then(|| shelves.entry(origin.clone()).or_insert_with(new).clone())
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
