//! One HTTP connection to an origin, in whichever version the two agreed on.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::header::{COOKIE, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::spelling::{self, Speller, Spelling};
use super::{Body, Failure};
use crate::stream::Stream;
use crate::target::Origin;

const MAX_REPLY_HEAD: usize = 128 * 1024;
const MAX_STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 512 * 1024;
/// Far more than all the streams' windows, so that a client who stops reading holds up no other.
/// h2 also takes its allowance for unread small frames from this, and past that closes the
/// connection.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub struct Link {
    sender: Sender,
    host: HeaderValue,
    pub last_used: Instant,
}

enum Sender {
    Http1(http1::SendRequest<Body>, spelling::Next),
    /// With the most streams that the origin allows. Each request in flight holds a clone of it.
    Http2(http2::SendRequest<Body>, Arc<AtomicUsize>),
}

/// The connections to one origin that can take a request.
pub type Shelf = Arc<Mutex<Vec<Link>>>;

/// A connection in use. It must outlive the reply's body, and goes back on its shelf when dropped.
pub struct Loan {
    link: Option<Link>,
    shelf: Option<Shelf>,
}

impl Link {
    pub async fn handshake(stream: Stream, origin: &Origin, http2: bool) -> Result<Self, Failure> {
        let host = HeaderValue::try_from(origin.authority()).map_err(http::Error::from)?;
        let sender = if http2 {
            let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_header_list_size(MAX_REPLY_HEAD as u32)
                .handshake(TokioIo::new(stream))
                .await?;
            let allowed = Arc::new(AtomicUsize::new(MAX_STREAMS));
            let shared = Arc::downgrade(&allowed);
            tokio::spawn(poll_fn(move |cx| {
                if let Some(allowed) = shared.upgrade() {
                    allowed.store(
                        connection.current_max_send_streams().min(MAX_STREAMS),
                        Relaxed,
                    );
                }
                Pin::new(&mut connection).poll(cx)
            }));
            Sender::Http2(sender, allowed)
        } else {
            let next = spelling::Next::default();
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_header_size(MAX_REPLY_HEAD)
                .handshake(TokioIo::new(Speller {
                    stream,
                    next: next.clone(),
                }))
                .await?;
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender, next)
        };
        Ok(Self {
            sender,
            host,
            last_used: Instant::now(),
        })
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender, _) => sender.is_closed(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }

    pub fn has_room(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender, _) => sender.is_ready(),
            Sender::Http2(sender, allowed) => {
                let in_flight = Arc::strong_count(allowed) - 1;
                sender.is_ready() && in_flight < allowed.load(Relaxed)
            }
        }
    }

    /// A second handle, if the connection can carry several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, allowed) = &self.sender else {
            return None;
        };
        Some(Self {
            sender: Sender::Http2(sender.clone(), allowed.clone()),
            host: self.host.clone(),
            last_used: self.last_used,
        })
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// Names the origin and frames the body in the way that this connection's version wants.
    pub fn address(&self, request: &mut Request<Body>, origin: &Origin) -> Result<(), Failure> {
        let mut uri = Uri::builder();
        if let Some(path) = request.uri().path_and_query() {
            uri = uri.path_and_query(path.clone());
        }
        if self.is_http2() {
            uri = uri
                .scheme(origin.scheme.as_str())
                .authority(self.host.as_bytes());
            *request.version_mut() = Version::HTTP_2;
            request.headers_mut().remove(HOST);
        } else {
            *request.version_mut() = Version::HTTP_11;
            // Said outright, since hyper would drop a GET's body of unknown length.
            let chunked =
                !request.body().is_end_stream() && request.body().size_hint().exact().is_none();
            let headers = request.headers_mut();
            headers.insert(HOST, self.host.clone());
            join_cookies(headers)?;
            if chunked {
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        *request.uri_mut() = uri.build()?;
        Ok(())
    }

    pub async fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Body>>> {
        match &mut self.sender {
            Sender::Http1(sender, next) => {
                *next.lock() = request.extensions_mut().get::<Spelling>().cloned();
                sender.try_send_request(request).await
            }
            Sender::Http2(sender, _) => sender.try_send_request(request).await,
        }
    }
}

/// HTTP/2 may split the Cookie field; HTTP/1.1 may not (RFC 9113 §8.2.3).
fn join_cookies(headers: &mut HeaderMap) -> Result<(), http::Error> {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        headers.insert(COOKIE, HeaderValue::try_from(crumbs.join(&b"; "[..]))?);
    }
    Ok(())
}

impl Loan {
    const MAX_IDLE_PER_ORIGIN: usize = 128;

    /// With no shelf, the connection is not used again.
    pub(super) fn new(link: Link, shelf: Option<Shelf>) -> Self {
        Self {
            link: Some(link),
            shelf,
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // An HTTP/2 connection never left the shelf.
        if let (Some(mut link), Some(shelf)) = (self.link.take(), &self.shelf)
            && !link.is_http2()
            && !link.is_closed()
        {
            link.last_used = Instant::now();
            let mut links = shelf.lock();
            if links.len() < Self::MAX_IDLE_PER_ORIGIN {
                links.push(link);
            }
        }
    }
}
