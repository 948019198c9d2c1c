//! The client side of a connection to an origin. The caller drives it; there is no background task.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use tokio::task::AbortHandle;
use tokio::task::coop::unconstrained;

use super::buffered_stream::{Inbound, Shared, Wire};
use super::framing::{self, Framing};
use super::header_writer::{Fields, announced_trailers};
use super::message_writer::Sending;
use super::parse;
use super::{Body, Error};
use crate::common::body::BoxError;
use crate::common::message::is_bodiless;
use crate::net::stream::{Controls, Stream};

/// How long an upload may continue after its response has ended. Nothing else would stop an upload
/// that the origin no longer reads.
pub const LATE_UPLOAD: Duration = Duration::from_secs(10);

pub struct Client {
    wire: Shared,
    max_head: usize,
    /// The last response allowed keep-alive.
    persists: bool,
    /// The task that finishes the request body after the response has begun.
    upload: Option<AbortHandle>,
}

impl Client {
    pub fn new(stream: Stream, max_head: usize) -> Self {
        Self {
            wire: Wire::share(stream),
            max_head,
            persists: false,
            upload: None,
        }
    }

    /// Limits the size of reads to that which `controls` sets.
    pub fn follow(&self, controls: Arc<Controls>) {
        self.wire.lock().controls = Some(controls);
    }

    /// Call on a new connection, or when `is_usable`. Only the URI's path and query are sent.
    pub async fn send<B>(
        &mut self,
        head: &Parts,
        host: &HeaderValue,
        body: B,
    ) -> Result<Response<Body>, Error>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin + Send + 'static,
    {
        (self.persists, self.upload) = (false, None);
        self.wire.lock().sending = true;
        let mut sending = Some(self.request(head, host, body));
        let reply = poll_fn(|cx| {
            if let Some(Poll::Ready(sent)) = sending.as_mut().map(|it| Pin::new(it).poll(cx)) {
                sending = None;
                // Write errors are ignored: an origin that stopped reading may still have
                // responded.
                if let Err(error @ Error::Body(_)) = sent {
                    return Poll::Ready(Err(error));
                }
            }
            self.poll_reply(cx, &head.method)
        });
        let reply = reply.await?;
        if let Some(sending) = sending {
            let wire = self.wire.clone();
            let upload = tokio::spawn(async move {
                if let Err(Error::Body(_)) = sending.await {
                    wire.lock().hand_over();
                }
            });
            // After an error status, the origin is unlikely to read the rest of the body.
            self.persists &= reply.status().is_success();
            self.upload = Some(upload.abort_handle());
        }
        Ok(reply)
    }

    /// Whether the request and the response are both complete, and keep-alive is allowed.
    pub fn is_free(&self) -> bool {
        let wire = self.wire.lock();
        self.persists && !wire.sending && wire.inbound == Inbound::Read && wire.unread.is_empty()
    }

    /// Whether the connection is idle, and the origin has neither sent more nor closed it. This
    /// makes a system call only if the runtime has seen the socket become readable.
    pub fn is_usable(&self) -> bool {
        let news = unconstrained(poll_fn(|cx| self.wire.lock().poll_fill(cx)));
        self.is_free() && news.now_or_never().is_none()
    }

    /// Takes the stream after a 101 response.
    pub fn upgrade(&mut self) -> Option<Stream> {
        let mut wire = self.wire.lock();
        (!wire.sending).then(|| wire.hand_over())?
    }

    fn request<B>(&self, head: &Parts, host: &HeaderValue, body: B) -> Sending<B>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let length = (body.is_end_stream().then_some(0)).or_else(|| body.size_hint().exact());
        let framing = length.map_or(Framing::Chunked, Framing::Length);
        let (mark, query) = head.uri.query().map_or(("", ""), |query| ("?", query));
        let path = Some(head.uri.path())
            .filter(|path| !path.is_empty())
            .unwrap_or("/");
        let mut out = Vec::with_capacity(512);
        let method = head.method.as_str();
        for part in [method, " ", path, mark, query, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        let mut fields = Fields::new(&mut out, &head.extensions);
        fields.add(&HOST, host.as_bytes());
        fields.copy(&head.headers);
        if length != Some(0) || head.headers.contains_key(CONTENT_LENGTH) {
            fields.frame(framing);
        }
        fields.end();
        let trailers = length.is_none().then(|| announced_trailers(&head.headers));
        Sending::new(self.wire.clone(), out, body, framing, trailers)
    }

    fn poll_reply(
        &mut self,
        cx: &mut Context<'_>,
        method: &Method,
    ) -> Poll<Result<Response<Body>, Error>> {
        let wire = &mut *self.wire.lock();
        let mut reply = loop {
            let reply = ready!(wire.poll_parse(cx, self.max_head, parse::reply))?;
            let status = reply.status();
            if status == StatusCode::SWITCHING_PROTOCOLS || !status.is_informational() {
                break reply;
            }
        };
        let framing;
        let version = reply.version();
        (framing, self.persists) = match reply.status() {
            StatusCode::SWITCHING_PROTOCOLS => (Framing::Length(0), false),
            status if is_bodiless(method == Method::HEAD, status) => (
                Framing::Length(0),
                framing::persists(reply.headers(), version),
            ),
            _ => framing::from_headers(reply.headers_mut(), version, Framing::UntilClose)?,
        };
        let body = Body::new(&self.wire, wire, framing);
        Poll::Ready(Ok(reply.map(|()| body)))
    }
}

/// An upload continues only if the origin completed its response and allowed keep-alive.
impl Drop for Client {
    fn drop(&mut self) {
        let Some(upload) = self.upload.take().filter(|it| !it.is_finished()) else {
            return;
        };
        if self.persists && self.wire.lock().inbound == Inbound::Read {
            tokio::spawn(tokio::time::sleep(LATE_UPLOAD).map(move |()| upload.abort()));
        } else {
            upload.abort();
        }
    }
}
