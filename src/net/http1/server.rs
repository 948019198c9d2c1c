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

use super::buffered_stream::{BufferedStream, CONTINUE, InboundBodyState, SharedStream};
use super::framing::{self, BodyFraming};
use super::header_writer::{HeaderWriter, announced_trailers};
use super::message_writer::MessageWriter;
use super::{Http1Error, IncomingBody, parse};
use crate::common::BoxError;
use crate::common::headers::{content_length, has_token, is_bodiless};
use crate::net::stream::{BoxedStream, StreamControls};

/// The largest unread request body that is discarded in order to keep the connection alive.
const MAX_SKIPPED: u64 = 64 * 1024;
const SMALL_BODY: usize = 8 * 1024;

pub struct Http1Server {
    io: SharedStream,
    max_head: usize,
    constraints: ResponseConstraints,
}

/// What the current request requires of its response.
#[derive(Default)]
struct ResponseConstraints {
    is_head: bool,
    is_connect: bool,
    is_http10: bool,
    accepts_trailers: bool,
    keep_alive: bool,
}

impl Http1Server {
    pub fn new(stream: BoxedStream, max_head: usize) -> Self {
        Self {
            io: BufferedStream::new_shared(stream),
            max_head,
            constraints: ResponseConstraints::default(),
        }
    }

    /// Limits the size of reads to that which `controls` sets.
    pub fn set_controls(&self, controls: Arc<StreamControls>) {
        self.io.lock().controls = Some(controls);
    }

    /// Call on a new connection, or after `send_response` has returned `Some(true)`.
    pub fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Request<IncomingBody>, Http1Error>> {
        let io = &mut *self.io.lock();
        ready!(poll_skip_body(io, cx))?;
        let mut request = loop {
            if let Some(request) = ready!(io.poll_parse(cx, self.max_head, parse::request))? {
                break request;
            }
        };
        let version = request.version();
        let (framing, keep_alive) = framing::of_request(request.headers_mut(), version)?;
        self.constraints = ResponseConstraints {
            is_head: request.method() == Method::HEAD,
            is_connect: request.method() == Method::CONNECT,
            is_http10: version == Version::HTTP_10,
            accepts_trailers: has_token(request.headers(), &TE, "trailers"),
            keep_alive,
        };
        let body = IncomingBody::new(&self.io, io, framing);
        let expects_continue = io.inbound == InboundBodyState::Reading
            && version == Version::HTTP_11
            && has_token(request.headers(), &EXPECT, "100-continue");
        io.pending_100_continue = expects_continue.then_some(CONTINUE);
        Poll::Ready(Ok(request.map(|()| body)))
    }

    /// How many bytes of the next request have arrived.
    pub fn buffered_len(&self) -> usize {
        self.io.lock().unread.len()
    }

    /// Runs `work`, unless the client hangs up first.
    pub fn unless_disconnected<F: Future>(
        &self,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| match work.as_mut().poll(cx) {
            Poll::Ready(done) => Poll::Ready(Some(done)),
            Poll::Pending => poll_disconnect(&mut self.io.lock(), cx).map(|()| None),
        })
    }

    /// Writes interim responses as far as the client reads. The rest precede the final response.
    pub fn send_interim(&self, cx: &mut Context<'_>, responses: Vec<Response<()>>) {
        let mut io = self.io.lock();
        // HTTP/1.0 has none (RFC 9110 §15.2). Some HTTP/1.1 clients take one for the final response,
        // so an origin may have sent it only because we spoke HTTP/2 (RFC 8297 §3).
        let is_safe =
            |it: &Response<()>| !self.constraints.is_http10 && it.version() != Version::HTTP_2;
        for response in responses.into_iter().filter(is_safe) {
            let (mut out, (head, ())) = (io.pending_interim.to_vec(), response.into_parts());
            status_line(&mut out, &head, false);
            let mut fields = HeaderWriter::new(&mut out, &head.extensions);
            fields.copy(&head.headers);
            fields.end();
            io.pending_interim = out.into();
        }
        let _ = io.poll_write_interim(cx);
    }

    /// Returns whether another request may follow, or `None` if the response could not be finished.
    /// `is_last` sends `Connection: close`.
    pub async fn send_response<B>(&mut self, response: Response<B>, is_last: bool) -> Option<bool>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let writer = pin!(self.begin_response(response, is_last));
        self.unless_disconnected(writer).await?.ok()?;
        // An origin may answer before it has read all of the request.
        let inbound = poll_fn(|cx| poll_body_released(&mut self.io.lock(), cx)).await;
        Some(self.constraints.keep_alive && can_skip_body(inbound))
    }

    fn begin_response<B>(&mut self, response: Response<B>, is_last: bool) -> MessageWriter<B>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let (head, body) = response.into_parts();
        let (constraints, mut io) = (&mut self.constraints, self.io.lock());
        let length = body.size_hint().exact();
        let (stated, framing) = constraints.framing(&head, length);

        let mut out = Vec::with_capacity(512 + length.unwrap_or(0).min(4096) as usize);
        match io.pending_100_continue.take() {
            // Without a `100 Continue`, the client may or may not send its body.
            Some(CONTINUE) => constraints.keep_alive = false,
            rest => out.extend_from_slice(rest.unwrap_or_default()),
        }
        out.extend_from_slice(&std::mem::take(&mut io.pending_interim));
        io.body_waker.take().into_iter().for_each(Waker::wake);
        constraints.keep_alive &= !is_last
            && framing != BodyFraming::UntilClose
            && can_skip_body(io.inbound)
            && (io.inbound != InboundBodyState::Reading || head.status.is_success())
            && !has_token(&head.headers, &CONNECTION, "close");

        status_line(&mut out, &head, constraints.is_http10);
        let mut fields = HeaderWriter::new(&mut out, &head.extensions);
        fields.copy(&head.headers);
        if let Some(stated) = stated {
            fields.add_framing(stated);
        }
        if !head.headers.contains_key(DATE) {
            fields.add(&DATE, httpdate::fmt_http_date(SystemTime::now()).as_bytes());
        }
        match (constraints.keep_alive, constraints.is_http10) {
            _ if constraints.switches_protocol(head.status)
                || head.headers.contains_key(CONNECTION) => {}
            (false, _) => fields.add(&CONNECTION, b"close"),
            (true, true) => fields.add(&CONNECTION, b"keep-alive"),
            (true, false) => {}
        }
        fields.end();
        let trailers = constraints
            .accepts_trailers
            .then(|| announced_trailers(&head.headers));
        MessageWriter::new(self.io.clone(), out, body, framing, trailers)
    }

    /// Returns `None` if the connection has failed.
    pub fn into_stream(self) -> Option<BoxedStream> {
        self.io.lock().take_stream()
    }
}

impl ResponseConstraints {
    /// Returns the framing that the response headers declare, and the framing that is really used.
    fn framing(&self, head: &Parts, length: Option<u64>) -> (Option<BodyFraming>, BodyFraming) {
        if self.switches_protocol(head.status) || head.status == StatusCode::NO_CONTENT {
            return (None, BodyFraming::Length(0));
        }
        let stated = || content_length(&head.headers);
        if is_bodiless(self.is_head, head.status) {
            return (stated().map(BodyFraming::Length), BodyFraming::Length(0));
        }
        let framing = match length.or_else(stated) {
            Some(length) => BodyFraming::Length(length),
            None if self.is_http10 => BodyFraming::UntilClose,
            None => BodyFraming::Chunked,
        };
        (Some(framing), framing)
    }

    /// Whether a response with this status ends HTTP on the connection.
    fn switches_protocol(&self, status: StatusCode) -> bool {
        status.is_informational() || self.is_connect && status.is_success()
    }
}

/// Another task may hold the request body, which must not keep the connection open.
impl Drop for Http1Server {
    fn drop(&mut self) {
        self.io.lock().take_stream();
    }
}

/// Detects a disconnect, unless more than a small body or a stray CRLF is unread ahead of it.
fn poll_disconnect(io: &mut BufferedStream, cx: &mut Context<'_>) -> Poll<()> {
    let max = match poll_body_released(io, cx) {
        Poll::Ready(InboundBodyState::Complete) => b"\r\n".len(),
        // If the body's reader is waiting on the connection, that reader detects the disconnect.
        Poll::Pending if io.body_waker.is_none() => SMALL_BODY,
        _ => return Poll::Pending,
    };
    while io.unread.len() <= max {
        if ready!(io.poll_fill_or_fail(cx)).is_err() {
            return Poll::Ready(());
        }
    }
    Poll::Pending
}

/// Ready once the request body has been read or dropped.
fn poll_body_released(io: &mut BufferedStream, cx: &mut Context<'_>) -> Poll<InboundBodyState> {
    if io.inbound == InboundBodyState::Reading {
        io.connection_waker = Some(cx.waker().clone());
        return Poll::Pending;
    }
    Poll::Ready(io.inbound)
}

fn can_skip_body(inbound: InboundBodyState) -> bool {
    !matches!(inbound, InboundBodyState::Abandoned(left) if left.is_none_or(|left| left > MAX_SKIPPED))
}

fn poll_skip_body(io: &mut BufferedStream, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
    loop {
        io.inbound = match io.inbound {
            InboundBodyState::Complete => return Poll::Ready(Ok(())),
            InboundBodyState::Reading | InboundBodyState::Abandoned(None) => {
                return Poll::Ready(Err(Http1Error::Closed));
            }
            InboundBodyState::Abandoned(Some(0)) => InboundBodyState::Complete,
            InboundBodyState::Abandoned(Some(left)) => {
                if io.unread.is_empty() {
                    ready!(io.poll_fill_or_fail(cx))?;
                }
                InboundBodyState::Abandoned(Some(left - io.take(left).len() as u64))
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
