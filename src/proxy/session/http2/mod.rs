//! HTTP/2 with a client. Each request has a task of its own.

mod frames;
mod memory;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::{Method, Request};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::{LINGER, SessionState, boxed, linger};
use crate::common::{Refusal, boxed_cold};
use crate::net::stream::{BATCH, BoxedStream};
use crate::proxy::client::ClientConnection;
use crate::proxy::quota::MemoryKind;
use crate::proxy::scope::OriginScope;
use crate::proxy::upload_window::UploadWindow;
use crate::proxy::{headers, pipeline};
use frames::{FrameTracker, TrackedStream};
use memory::{ConnectionMemory, STREAM_OVERHEAD};

const MAX_STREAMS: u32 = 256;

/// The state that a connection's requests share.
struct Session {
    client: Arc<ClientConnection>,
    scope: Arc<OriginScope>,
    /// The size of the response headers queued since the connection's last memory check.
    queued: AtomicUsize,
}

pub async fn serve(
    client: &Arc<ClientConnection>,
    mut stream: BoxedStream,
    scope: Arc<OriginScope>,
) -> Option<SessionState> {
    client.head_pending.store(false, Relaxed);
    let uploads = (client.upload_window)
        .get_or_init(|| Arc::new(UploadWindow::new(client.quota(), client.cap())));
    let session = Arc::new(Session {
        client: client.clone(),
        scope,
        queued: AtomicUsize::new(0),
    });
    let service = service_fn(|request: Request<Incoming>| {
        let session = session.clone();
        client.begin_request();
        let is_head = request.method() == Method::HEAD;
        // Boxed, or spawning it would copy the whole future.
        Box::pin(async move {
            let Session { client, scope, .. } = &*session;
            let mut response = pipeline::request(client, scope, request.map(boxed)).await;
            (session.queued).fetch_add(memory::response_size(response.headers()), Relaxed);
            let prepared = response.body_mut().prepare_for_http2(is_head, |length| {
                let mut charge = client.charge(MemoryKind::UnreadResponses);
                charge.set(length + STREAM_OVERHEAD).map(|()| charge)
            });
            prepared.inspect_err(|_| client.abort())?;
            Ok::<_, Refusal>(response)
        })
    });
    let served = {
        let frames = Mutex::new(FrameTracker::new());
        let tracked = TrackedStream {
            stream: &mut stream,
            frames: &frames,
        };
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(uploads.stream_size())
                .initial_connection_window_size(uploads.connection_size())
                .max_send_buf_size(BATCH)
                // Above our own limit, so that most oversized headers get a refusal with a reason.
                .max_header_list_size(2 * headers::MAX_HEAD as u32)
                .serve_connection(TokioIo::new(tracked), service)
        );
        let (mut memory, mut is_ending) = (ConnectionMemory::new(client, uploads.clone()), false);
        poll_fn(|cx| {
            if !is_ending
                && (client.poll_timeout(cx).is_ready() || client.gateway.clients.are_draining())
            {
                is_ending = true;
                connection.as_mut().graceful_shutdown();
            }
            let polled = connection.as_mut().poll(cx);
            if polled.is_pending() {
                memory.check(cx, &mut frames.lock(), session.queued.swap(0, Relaxed))?;
            }
            polled.map(Ok::<_, Refusal>)
        })
        .await
    };
    match served {
        // Closing now would answer the client's window updates with a reset, losing unread data.
        Ok(Ok(())) => linger(stream, b"", LINGER).await,
        Ok(Err(_broken)) => {}
        Err(refusal) => {
            boxed_cold(client.connection_reporter(&session.scope).refusal(&refusal)).await;
        }
    }
    None
}
