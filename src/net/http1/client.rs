//! The client side of a connection to an origin. The caller drives it; there is no background task.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use tokio::task::AbortHandle;
use tokio::task::coop::unconstrained;

use super::buffered_stream::{BufferedStream, InboundBodyState, SharedStream};
use super::framing::{self, BodyFraming};
use super::header_writer::{HeaderWriter, announced_trailers};
use super::message_writer::MessageWriter;
use super::{Http1Error, IncomingBody, lenient, parse};
use crate::common::BoxError;
use crate::common::headers::is_bodiless;
use crate::net::stream::{BoxedStream, StreamControls};

/// How long an upload may continue after its response has ended. Nothing else would stop an upload
/// that the origin no longer reads.
pub const LATE_UPLOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// Receives each interim response.
pub type InterimSink<'a> = &'a (dyn Fn(Response<()>) + Sync);

/// The peer is a proxy, which takes a full `http://` URL (RFC 9112 §3.2.2).
pub struct ProxyRoute {
    pub login: Option<HeaderValue>,
}

pub struct Http1Client {
    io: SharedStream,
    proxy: Option<Box<ProxyRoute>>,
    max_head: usize,
    /// The last response allowed keep-alive.
    keep_alive: bool,
    /// The task that finishes the request body after the response has begun.
    upload: Option<AbortHandle>,
}

impl Http1Client {
    pub fn new(stream: BoxedStream, max_head: usize) -> Self {
        let io = BufferedStream::new_shared(stream);
        io.lock().is_origin = true;
        Self {
            io,
            proxy: None,
            max_head,
            keep_alive: false,
            upload: None,
        }
    }

    /// Limits the size of reads to that which `controls` sets.
    pub fn set_controls(&self, controls: Arc<StreamControls>) {
        self.io.lock().controls = Some(controls);
    }

    pub fn set_proxy(&mut self, proxy: ProxyRoute) {
        self.proxy = Some(Box::new(proxy));
    }

    pub fn is_proxied(&self) -> bool {
        self.proxy.is_some()
    }

    /// Call on a new connection, or when `is_usable`. Only the URI's path and query are used.
    pub async fn send<B>(
        &mut self,
        head: &Parts,
        host: &HeaderValue,
        body: B,
        interim: InterimSink<'_>,
    ) -> Result<Response<IncomingBody>, Http1Error>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin + Send + 'static,
    {
        (self.keep_alive, self.upload) = (false, None);
        self.io.lock().is_sending = true;
        let mut writer = Some(self.begin_request(head, host, body));
        let response = poll_fn(|cx| {
            if let Some(Poll::Ready(sent)) = writer.as_mut().map(|it| Pin::new(it).poll(cx)) {
                writer = None;
                // Ignore write errors: an origin that stopped reading may still have responded.
                if let Err(error @ Http1Error::Body(_)) = sent {
                    return Poll::Ready(Err(error));
                }
            }
            self.poll_response(cx, &head.method, interim)
        });
        let response = response.await?;
        if let Some(writer) = writer {
            let io = self.io.clone();
            let upload = tokio::spawn(async move {
                if let Err(Http1Error::Body(_)) = writer.await {
                    io.lock().take_stream();
                }
            });
            // After an error status, the origin is unlikely to read the rest of the body.
            self.keep_alive &= response.status().is_success();
            self.upload = Some(upload.abort_handle());
        }
        Ok(response)
    }

    /// Whether the request and the response are both complete, and keep-alive is allowed.
    pub fn is_idle(&self) -> bool {
        let io = self.io.lock();
        self.keep_alive
            && !io.is_sending
            && !io.is_doubtful
            && io.inbound == InboundBodyState::Complete
            && io.unread.is_empty()
    }

    /// Whether the connection is idle, and the origin has neither sent more nor closed it. This
    /// makes a system call only if the runtime has seen the socket become readable.
    pub fn is_usable(&self) -> bool {
        let readable = unconstrained(poll_fn(|cx| self.io.lock().poll_fill(cx)));
        self.is_idle() && readable.now_or_never().is_none()
    }

    /// Takes the stream after a 101 response.
    pub fn upgrade(&mut self) -> Option<BoxedStream> {
        let mut io = self.io.lock();
        (!io.is_sending).then(|| io.take_stream())?
    }

    fn begin_request<B>(&self, head: &Parts, host: &HeaderValue, body: B) -> MessageWriter<B>
    where
        B: http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
    {
        let length = (body.is_end_stream().then_some(0)).or_else(|| body.size_hint().exact());
        let framing = length.map_or(BodyFraming::Chunked, BodyFraming::Length);
        let (mark, query) = head.uri.query().map_or(("", ""), |query| ("?", query));
        let path = head.uri.path();
        let path = if path.is_empty() { "/" } else { path };
        let mut out = Vec::with_capacity(512);
        out.extend_from_slice(head.method.as_str().as_bytes());
        out.push(b' ');
        if self.is_proxied() {
            out.extend_from_slice(b"http://");
            out.extend_from_slice(host.as_bytes());
        }
        for part in [path, mark, query, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        let mut fields = HeaderWriter::new(&mut out, &head.extensions);
        fields.add(&HOST, host.as_bytes());
        if let Some(login) = self.proxy.as_ref().and_then(|proxy| proxy.login.as_ref()) {
            fields.add(&PROXY_AUTHORIZATION, login.as_bytes());
        }
        fields.copy(&head.headers);
        if length != Some(0) || head.headers.contains_key(CONTENT_LENGTH) {
            fields.add_framing(framing);
        }
        fields.end();
        let trailers = length.is_none().then(|| announced_trailers(&head.headers));
        MessageWriter::new(self.io.clone(), out, body, framing, trailers)
    }

    fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
        method: &Method,
        interim: InterimSink<'_>,
    ) -> Poll<Result<Response<IncomingBody>, Http1Error>> {
        let io = &mut *self.io.lock();
        let mut response = loop {
            let (strict, lenient) = (parse::response, lenient::response);
            let response = ready!(io.poll_parse_or(cx, self.max_head, strict, lenient))?;
            let status = response.status();
            if status == StatusCode::SWITCHING_PROTOCOLS || !status.is_informational() {
                break response;
            }
            interim(response);
        };
        let framing;
        let version = response.version();
        (framing, self.keep_alive) = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => (BodyFraming::Length(0), false),
            status if is_bodiless(method == Method::HEAD, status) => (
                BodyFraming::Length(0),
                framing::of_bodiless(response.headers_mut(), version, status),
            ),
            _ => framing::of_response(response.headers_mut(), version)?,
        };
        let body = IncomingBody::new(&self.io, io, framing);
        Poll::Ready(Ok(response.map(|()| body)))
    }
}

/// An upload continues only if the origin completed its response and allowed keep-alive.
impl Drop for Http1Client {
    fn drop(&mut self) {
        let Some(upload) = self.upload.take().filter(|it| !it.is_finished()) else {
            return;
        };
        if self.keep_alive && self.io.lock().inbound == InboundBodyState::Complete {
            tokio::spawn(tokio::time::sleep(LATE_UPLOAD_TIMEOUT).map(move |()| upload.abort()));
        } else {
            upload.abort();
        }
    }
}
