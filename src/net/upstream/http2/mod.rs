//! An HTTP/2 connection to an origin. It uses h2 directly, since hyper cannot always tell whether a
//! failed request was sent.

mod body;
mod upload;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::Reason;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::header::{CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, Uri, Version};
use http_body::Body as _;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

pub use body::{Http2Body, poll_received};
use upload::Http2Upload;

use super::error::{FailedAttempt, Retryability, UpstreamError};
use super::replay_body::ReplayBody;
use super::settings::MAX_RESPONSE_HEAD;
use crate::common::Scheme;
use crate::net::http1::InterimSink;
use crate::net::stream::{BoxedStream, BufferSize};

pub const MAX_STREAMS: usize = 100;
/// Far more than all stream windows together, so that a client that stops reading blocks no other.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// How many stream windows' worth of memory unread small frames may take, beyond their bytes. Past
/// that, h2 closes the connection.
const SMALL_FRAME_WINDOWS: usize = 64;
/// How long a sent body stays buffered for a retry. An origin refuses a stream on reading its
/// headers.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection whose uploads have stalled for this long gets no new request, since they may have
/// used up its window.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection with no response for this long gets no new request, since it may be dead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Http2Connection {
    sender: SendRequest<Bytes>,
    pub buffers: BufferSize,
    /// The connection accepts no new request.
    retired: AtomicBool,
    /// A stream was reset. Origins and h2 both limit the resets on one connection.
    had_reset: AtomicBool,
    stalled_since: Mutex<Option<Instant>>,
    silent_since: Mutex<Option<Instant>>,
}

/// The task that finishes the request body after the response has begun.
pub type LateUpload = AbortOnDropHandle<()>;

impl Http2Connection {
    /// `streams` is the assumed stream limit until the origin's SETTINGS arrive.
    pub async fn handshake(
        stream: BoxedStream,
        buffers: BufferSize,
        streams: usize,
    ) -> Result<Arc<Self>, UpstreamError> {
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(streams)
            .initial_window_size(buffers.stream_window())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .data_frame_budget(SMALL_FRAME_WINDOWS * buffers.stream_window() as usize)
            .max_send_buffer_size(buffers.batch())
            .max_header_list_size(MAX_RESPONSE_HEAD as u32)
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(Arc::new(Self {
            sender,
            buffers,
            retired: AtomicBool::new(false),
            had_reset: AtomicBool::new(false),
            stalled_since: Mutex::default(),
            silent_since: Mutex::default(),
        }))
    }

    pub fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams().clamp(1, MAX_STREAMS)
    }

    pub fn accepts_requests(&self, now: Instant) -> bool {
        let within = |since: &Mutex<Option<Instant>>, most| {
            (since.lock()).is_none_or(|since| now.duration_since(since) < most)
        };
        !self.retired.load(Relaxed)
            && within(&self.stalled_since, STALL_TIMEOUT)
            && within(&self.silent_since, SILENCE_TIMEOUT)
    }

    pub fn is_closed(&self) -> bool {
        self.ready().is_err()
    }

    pub fn had_reset(&self) -> bool {
        self.had_reset.load(Relaxed)
    }

    fn ready(&self) -> Result<SendRequest<Bytes>, h2::Error> {
        let mut sender = self.sender.clone();
        match sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Err(error)) => Err(error),
            _ => Ok(sender),
        }
    }

    pub async fn send(
        self: &Arc<Self>,
        request: Request<()>,
        body: ReplayBody,
        interim: InterimSink<'_>,
    ) -> Result<(Response<Http2Body>, Option<LateUpload>), FailedAttempt> {
        let is_head = request.method() == Method::HEAD;
        let has_body = !body.is_end_stream();
        let is_safe_to_repeat = request.method().is_safe() && !has_body;
        let send = |mut sender: SendRequest<_>| sender.send_request(request, !has_body);
        let (response, stream) = match self.ready().map(send) {
            Ok(Ok(opened)) => opened,
            Ok(Err(error)) if !is_disconnect(&error) => {
                return Err(FailedAttempt::new(error, Retryability::Never));
            }
            Ok(Err(error)) | Err(error) => {
                self.retired.store(true, Relaxed);
                return Err(FailedAttempt::new(error, Retryability::Unsent(body)));
            }
        };
        self.silent_since.lock().get_or_insert_with(Instant::now);

        let mut upload = Http2Upload::new(body, stream, self);
        let mut reset_guard = ResetGuard(Some(self));
        let answer = exchange(response, &mut upload, interim).await;
        let answer = answer.map_err(|error| FailedAttempt::new(error, Retryability::Never))?;
        let response = match answer {
            Ok(response) => response,
            Err(error) => {
                let (is_refused, is_lost) = (is_unprocessed(&error), is_disconnect(&error));
                if is_refused || is_lost {
                    self.retired.store(true, Relaxed);
                }
                let retry = match is_refused {
                    true => Retryability::Refused(upload.body.rewound()),
                    false if is_safe_to_repeat && is_lost => Retryability::SafeToRepeat,
                    false => Retryability::Never,
                };
                return Err(FailedAttempt::new(error, retry));
            }
        };
        reset_guard.0 = None;
        *self.silent_since.lock() = None;
        let upload = upload.spawn_rest();
        let response = Http2Body::wrap(response, is_head, self, upload.as_ref());
        Ok((response, upload))
    }
}

/// Sends the body until the response begins. The outer error is that of the request body.
async fn exchange(
    mut response: ResponseFuture,
    upload: &mut Http2Upload,
    interim: InterimSink<'_>,
) -> Result<Result<Response<h2::RecvStream>, h2::Error>, UpstreamError> {
    let mut refusal_due = None;
    poll_fn(|cx| {
        if upload.poll(cx).map_err(UpstreamError::Body)?.is_ready()
            && upload.body.has_large_buffer()
        {
            let due = refusal_due.get_or_insert_with(|| Box::pin(sleep(REFUSAL_TIMEOUT)));
            if due.as_mut().poll(cx).is_ready() {
                upload.body.stop_buffering();
            }
        }
        // Polling the response discards interim ones, so it waits until none can come before it.
        while let Some(Ok(early)) = ready!(response.poll_informational(cx)) {
            interim(early);
        }
        Pin::new(&mut response).poll(cx).map(Ok)
    })
    .await
}

/// Sets `had_reset` when dropped, unless it was disarmed with `None`.
struct ResetGuard<'a>(Option<&'a Http2Connection>);

impl Drop for ResetGuard<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.0 {
            connection.had_reset.store(true, Relaxed);
        }
    }
}

/// RFC 9113 §8.7. h2 reports a GOAWAY only to the streams above its last stream id.
fn is_unprocessed(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

fn is_disconnect(error: &h2::Error) -> bool {
    error.is_io() || error.is_go_away()
}

pub fn request(
    head: &Parts,
    body: &ReplayBody,
    scheme: Scheme,
    host: &HeaderValue,
) -> Result<Request<()>, http::Error> {
    let uri = Uri::builder().scheme(scheme.as_str());
    let mut uri = uri.authority(host.as_bytes());
    if let Some(path) = head.uri.path_and_query() {
        uri = uri.path_and_query(path.clone());
    }
    let mut request = Request::new(());
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = uri.build()?;
    *request.version_mut() = Version::HTTP_2;
    let headers = request.headers_mut();
    headers.clone_from(&head.headers);
    headers.remove(HOST);
    let expects_body = !head.method.is_safe() && head.method != Method::DELETE;
    if let Some(length) = body.size_hint().exact()
        && (length > 0 || expects_body)
    {
        let entry = headers.entry(CONTENT_LENGTH);
        entry.or_insert_with(|| length.into());
    }
    Ok(request)
}
