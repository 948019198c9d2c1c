//! One HTTP connection to an origin, in whichever version the two agreed on.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::header::{COOKIE, HOST};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version};
use http_body::Body as _;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::{Body, Failure, Incoming};
use crate::http1;
use crate::stream::{BATCH, Stream};
use crate::target::{Origin, Scheme};

const MAX_REPLY_HEAD: usize = 128 * 1024;
const MAX_STREAMS: usize = 100;
/// How much of a body its sender may send before we ask for it: an HTTP/2 stream's window.
pub const READ_AHEAD: u32 = 512 * 1024;
/// Far more than all the streams' windows, so that a client who stops reading holds up no other.
/// h2 also takes its allowance for unread small frames from this, and past that closes the
/// connection.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub struct Link {
    sender: Sender,
    scheme: Scheme,
    host: HeaderValue,
}

enum Sender {
    Http1(http1::Client),
    /// With the most streams that the origin allows. Each request in flight holds a clone of it.
    Http2(http2::SendRequest<Body>, Arc<AtomicUsize>),
}

/// A request that got no reply.
pub struct Unanswered {
    pub failure: Failure,
    /// Its body, if the request may go on another connection: none of it was written, or it is a
    /// bare read, which is safe to repeat.
    pub again: Option<Body>,
}

impl Link {
    pub async fn handshake(stream: Stream, origin: &Origin, http2: bool) -> Result<Self, Failure> {
        let sender = if http2 {
            let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(READ_AHEAD)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_send_buf_size(BATCH)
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
            Sender::Http1(http1::Client::new(stream, MAX_REPLY_HEAD))
        };
        Ok(Self {
            sender,
            scheme: origin.scheme,
            host: HeaderValue::try_from(origin.authority()).map_err(http::Error::from)?,
        })
    }

    /// For a link that no request has to itself.
    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(client) => !client.is_usable(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }

    pub fn has_room(&self) -> bool {
        match &self.sender {
            Sender::Http1(client) => client.is_usable(),
            Sender::Http2(sender, allowed) => {
                let in_flight = Arc::strong_count(allowed) - 1;
                sender.is_ready() && in_flight < allowed.load(Relaxed)
            }
        }
    }

    /// Whether the request that had it to itself has left it fit for another.
    pub fn is_free(&self) -> bool {
        matches!(&self.sender, Sender::Http1(client) if client.is_free())
    }

    /// A second handle, if the connection can carry several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, allowed) = &self.sender else {
            return None;
        };
        Some(Self {
            sender: Sender::Http2(sender.clone(), allowed.clone()),
            scheme: self.scheme,
            host: self.host.clone(),
        })
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// After a 101.
    pub fn upgrade(&mut self) -> Option<Stream> {
        match &mut self.sender {
            Sender::Http1(client) => client.upgrade(),
            Sender::Http2(..) => None,
        }
    }

    /// Names the origin in the way that this connection's version wants, and sends.
    pub async fn send(
        &mut self,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Incoming>, Unanswered> {
        let is_bare_read = head.method.is_safe() && body.is_end_stream();
        match &mut self.sender {
            Sender::Http1(client) => {
                join_cookies(&mut head.headers)?;
                match client.send(head, &self.host, body).await {
                    Ok(reply) => Ok(reply.map(Incoming::Left)),
                    Err(error) => Err(Unanswered {
                        again: (is_bare_read && error.is_disconnect()).then(Body::default),
                        failure: error.into(),
                    }),
                }
            }
            Sender::Http2(sender, _) => {
                let request = for_http2(head, body, self.scheme, &self.host)?;
                match Box::pin(sender.try_send_request(request)).await {
                    Ok(reply) => Ok(reply.map(Incoming::Right)),
                    Err(mut failed) => Err(Unanswered {
                        again: (failed.take_message().map(Request::into_body))
                            .or_else(|| is_bare_read.then(Body::default)),
                        failure: failed.into_error().into(),
                    }),
                }
            }
        }
    }
}

impl From<http::Error> for Unanswered {
    fn from(error: http::Error) -> Self {
        Self {
            failure: error.into(),
            again: None,
        }
    }
}

fn for_http2(
    head: &Parts,
    body: Body,
    scheme: Scheme,
    host: &HeaderValue,
) -> Result<Request<Body>, http::Error> {
    let mut uri = Uri::builder()
        .scheme(scheme.as_str())
        .authority(host.as_bytes());
    if let Some(path) = head.uri.path_and_query() {
        uri = uri.path_and_query(path.clone());
    }
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = uri.build()?;
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = head.headers.clone();
    request.headers_mut().remove(HOST);
    Ok(request)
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
