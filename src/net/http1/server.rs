//! The server side of a connection from a client: reads requests and writes responses, in turn.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONNECTION, DATE, EXPECT, TE};
use http::response::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::ext::ReasonPhrase;

use super::buffered_stream::{Inbound, Shared, Wire};
use super::framing::{self, Framing};
use super::header_writer::{Fields, announced_trailers};
use super::message_writer::Sending;
use super::parse;
use super::{Body, Error};
use crate::common::body::BoxError;
use crate::common::message::{is_bodiless, lists, stated_length};
use crate::net::stream::{Controls, Stream};

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
/// The largest unread request body that is discarded in order to keep the connection alive.
const MAX_SKIPPED: u64 = 64 * 1024;
const SMALL_BODY: usize = 8 * 1024;

pub struct Server {
    wire: Shared,
    max_head: usize,
    terms: Terms,
}

/// What the current request requires of its response.
#[derive(Default)]
struct Terms {
    is_head: bool,
    is_connect: bool,
    is_http10: bool,
    takes_trailers: bool,
    persists: bool,
}

impl Server {
    pub fn new(stream: Stream, max_head: usize) -> Self {
        Self {
            wire: Wire::share(stream),
            max_head,
            terms: Terms::default(),
        }
    }

    /// Limits the size of reads to that which `controls` sets.
    pub fn follow(&self, controls: Arc<Controls>) {
        self.wire.lock().controls = Some(controls);
    }

    /// Call on a new connection, or after `send_response` has returned `Some(true)`.
    pub fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request<Body>, Error>> {
        let wire = &mut *self.wire.lock();
        ready!(poll_skip(wire, cx))?;
        let mut request = loop {
            if let Some(request) = ready!(wire.poll_parse(cx, self.max_head, parse::request))? {
                break request;
            }
        };
        let version = request.version();
        let (framing, persists) =
            framing::from_headers(request.headers_mut(), version, Framing::Length(0))?;
        self.terms = Terms {
            is_head: request.method() == Method::HEAD,
            is_connect: request.method() == Method::CONNECT,
            is_http10: version == Version::HTTP_10,
            takes_trailers: lists(request.headers(), &TE, "trailers"),
            persists,
        };
        let body = Body::new(&self.wire, wire, framing);
        let waits = wire.inbound == Inbound::Reading
            && version == Version::HTTP_11
            && lists(request.headers(), &EXPECT, "100-continue");
        wire.invitation = waits.then_some(CONTINUE);
        Poll::Ready(Ok(request.map(|()| body)))
    }

    /// How many bytes of the next request have arrived.
    pub fn begun(&self) -> usize {
        self.wire.lock().unread.len()
    }

    /// Runs `work`, unless the client hangs up first.
    pub fn unless_gone<F: Future>(
        &self,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| match work.as_mut().poll(cx) {
            Poll::Ready(done) => Poll::Ready(Some(done)),
            Poll::Pending => poll_gone(&mut self.wire.lock(), cx).map(|()| None),
        })
    }

    /// Returns whether another request may follow, or `None` if the response could not be finished.
    /// `is_last` sends `Connection: close`.
    pub async fn reply<B>(&mut self, reply: Response<B>, is_last: bool) -> Option<bool>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let sending = pin!(self.begin_reply(reply, is_last));
        self.unless_gone(sending).await?.ok()?;
        // An origin may answer before it has read all of the request.
        let inbound = poll_fn(|cx| poll_inbound(&mut self.wire.lock(), cx)).await;
        Some(self.terms.persists && can_go_past(inbound))
    }

    fn begin_reply<B>(&mut self, reply: Response<B>, is_last: bool) -> Sending<B>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let (head, body) = reply.into_parts();
        let (terms, mut wire) = (&mut self.terms, self.wire.lock());
        let length = body.size_hint().exact();
        let (stated, framing) = terms.framing(&head, length);

        let mut out = Vec::with_capacity(512 + length.unwrap_or(0).min(4096) as usize);
        match wire.invitation.take() {
            // Without a `100 Continue`, the client may or may not send its body.
            Some(CONTINUE) => terms.persists = false,
            rest => out.extend_from_slice(rest.unwrap_or_default()),
        }
        wire.reader.take().into_iter().for_each(Waker::wake);
        terms.persists &= !is_last
            && framing != Framing::UntilClose
            && can_go_past(wire.inbound)
            && (wire.inbound != Inbound::Reading || head.status.is_success())
            && !lists(&head.headers, &CONNECTION, "close");

        status_line(&mut out, &head, terms.is_http10);
        let mut fields = Fields::new(&mut out, &head.extensions);
        fields.copy(&head.headers);
        stated.into_iter().for_each(|stated| fields.frame(stated));
        if !head.headers.contains_key(DATE) {
            fields.add(&DATE, httpdate::fmt_http_date(SystemTime::now()).as_bytes());
        }
        match (terms.persists, terms.is_http10) {
            _ if terms.switches(head.status) || head.headers.contains_key(CONNECTION) => {}
            (false, _) => fields.add(&CONNECTION, b"close"),
            (true, true) => fields.add(&CONNECTION, b"keep-alive"),
            (true, false) => {}
        }
        fields.end();
        let trailers = terms
            .takes_trailers
            .then(|| announced_trailers(&head.headers));
        Sending::new(self.wire.clone(), out, body, framing, trailers)
    }

    /// Returns `None` if the connection has failed.
    pub fn into_stream(self) -> Option<Stream> {
        self.wire.lock().hand_over()
    }
}

impl Terms {
    /// Returns the framing that the response headers declare, and the framing that is really used.
    fn framing(&self, head: &Parts, length: Option<u64>) -> (Option<Framing>, Framing) {
        if self.switches(head.status) || head.status == StatusCode::NO_CONTENT {
            return (None, Framing::Length(0));
        }
        let stated = || stated_length(&head.headers);
        if is_bodiless(self.is_head, head.status) {
            return (stated().map(Framing::Length), Framing::Length(0));
        }
        let framing = match length.or_else(stated) {
            Some(length) => Framing::Length(length),
            None if self.is_http10 => Framing::UntilClose,
            None => Framing::Chunked,
        };
        (Some(framing), framing)
    }

    /// Whether a response with this status ends HTTP on the connection.
    fn switches(&self, status: StatusCode) -> bool {
        status.is_informational() || self.is_connect && status.is_success()
    }
}

/// Another task may hold the request body, which must not keep the connection open.
impl Drop for Server {
    fn drop(&mut self) {
        self.wire.lock().hand_over();
    }
}

/// Detects a disconnect, unless more than a small body or a stray CRLF is unread ahead of it.
fn poll_gone(wire: &mut Wire, cx: &mut Context<'_>) -> Poll<()> {
    let most = match poll_inbound(wire, cx) {
        Poll::Ready(Inbound::Read) => b"\r\n".len(),
        // If the body's reader is waiting on the connection, that reader detects the disconnect.
        Poll::Pending if wire.reader.is_none() => SMALL_BODY,
        _ => return Poll::Pending,
    };
    while wire.unread.len() <= most {
        if ready!(wire.poll_more(cx)).is_err() {
            return Poll::Ready(());
        }
    }
    Poll::Pending
}

/// Ready once the request body has been read or dropped.
fn poll_inbound(wire: &mut Wire, cx: &mut Context<'_>) -> Poll<Inbound> {
    if wire.inbound == Inbound::Reading {
        wire.owner = Some(cx.waker().clone());
        return Poll::Pending;
    }
    Poll::Ready(wire.inbound)
}

fn can_go_past(inbound: Inbound) -> bool {
    !matches!(inbound, Inbound::Abandoned(left) if left.is_none_or(|left| left > MAX_SKIPPED))
}

fn poll_skip(wire: &mut Wire, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
    loop {
        wire.inbound = match wire.inbound {
            Inbound::Read => return Poll::Ready(Ok(())),
            Inbound::Reading | Inbound::Abandoned(None) => return Poll::Ready(Err(Error::Closed)),
            Inbound::Abandoned(Some(0)) => Inbound::Read,
            Inbound::Abandoned(Some(left)) => {
                if wire.unread.is_empty() {
                    ready!(wire.poll_more(cx))?;
                }
                Inbound::Abandoned(Some(left - wire.take(left).len() as u64))
            }
        }
    }
}

fn status_line(out: &mut Vec<u8>, head: &Parts, is_http10: bool) {
    let usual = head.status.canonical_reason().unwrap_or_default();
    let reason = head.extensions.get::<ReasonPhrase>();
    let reason = reason.map_or(usual.as_bytes(), ReasonPhrase::as_bytes);
    let version = if is_http10 { "HTTP/1.0 " } else { "HTTP/1.1 " };
    let status = head.status.as_str().as_bytes();
    for part in [version.as_bytes(), status, b" ", reason, b"\r\n"] {
        out.extend_from_slice(part);
    }
}
