//! HTTP/2 with a client. Each request has a task of its own. It uses h2 directly, since hyper
//! cannot send an interim response.

mod corked_stream;
mod frames;
mod header_filter;
mod hpack;
mod huffman;
mod memory;
mod request_fields;
mod stream;
#[cfg(test)]
mod tests;
mod tracked_stream;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use h2::server::{Builder, Connection};
use parking_lot::Mutex;

use super::{LINGER, SessionState, linger};
use crate::common::{Refusal, boxed_cold};
use crate::net::stream::{BATCH, BoxedStream};
use crate::proxy::client::ClientConnection;
use crate::proxy::scope::OriginScope;
use crate::proxy::upload_window::UploadWindow;
use corked_stream::CorkedStream;
use frames::FrameTracker;
use header_filter::HeaderFilter;
use memory::ConnectionMemory;
use tracked_stream::TrackedStream;

const MAX_STREAMS: u32 = 256;
/// Four full TLS records.
const MAX_CORKED: usize = 64 * 1024;

/// The state that a connection's requests share.
struct Session {
    client: Arc<ClientConnection>,
    scope: Arc<OriginScope>,
    /// The size of the response headers queued since the connection's last memory check.
    queued: AtomicUsize,
}

pub async fn serve(
    client: &Arc<ClientConnection>,
    stream: BoxedStream,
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
    let limit = client.controls.batch().min(MAX_CORKED);
    let stream = Mutex::new(CorkedStream::new(stream, limit));
    let served = {
        let frames = Mutex::new(FrameTracker::new());
        let tracked = TrackedStream {
            stream: &stream,
            frames: &frames,
            filter: Box::new(HeaderFilter::new()),
        };
        let mut connection = boxed_cold(handshake(client, tracked, uploads)).await?;
        let (mut memory, mut is_ending) = (ConnectionMemory::new(client, uploads.clone()), false);
        poll_fn(|cx| {
            if !is_ending
                && (client.poll_timeout(cx).is_ready() || client.gateway.clients.are_draining())
            {
                is_ending = true;
                connection.graceful_shutdown();
            }
            stream.lock().cork();
            let polled = poll_requests(cx, &mut connection, &session);
            let flushed = stream.lock().poll_uncork(cx);
            if polled.is_pending() {
                if let Poll::Ready(Err(_)) = flushed {
                    return Poll::Ready(Ok(false));
                }
                memory.check(cx, &mut frames.lock(), session.queued.swap(0, Relaxed))?;
            }
            polled.map(
                |ended| match ended.as_ref().err().and_then(protocol_violation) {
                    Some(refusal) => Err(refusal),
                    None => Ok(ended.is_ok()),
                },
            )
        })
        .await
    };
    match served {
        // Closing now would answer the client's window updates with a reset, losing unread data.
        Ok(true) => linger(Box::new(stream.into_inner()), b"", LINGER).await,
        Ok(false) => {}
        Err(refusal) => {
            boxed_cold(client.connection_reporter(&session.scope).refusal(&refusal)).await;
        }
    }
    None
}

async fn handshake<'a>(
    client: &ClientConnection,
    stream: TrackedStream<'a>,
    uploads: &UploadWindow,
) -> Option<Box<Connection<TrackedStream<'a>, Bytes>>> {
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_window_size(uploads.stream_size())
        .initial_connection_window_size(uploads.connection_size())
        .max_send_buffer_size(BATCH)
        .max_header_list_size(request_fields::MAX_HEADER_LIST as u32)
        .handshake(stream);
    client.until_timeout(handshake).await?.ok().map(Box::new)
}

fn poll_requests(
    cx: &mut Context<'_>,
    connection: &mut Connection<TrackedStream<'_>, Bytes>,
    session: &Arc<Session>,
) -> Poll<Result<(), h2::Error>> {
    while let Some((request, respond)) = ready!(connection.poll_accept(cx)).transpose()? {
        session.client.begin_request();
        // Boxed, or spawning it would copy the whole future.
        tokio::spawn(Box::pin(stream::serve(session.clone(), request, respond)));
    }
    Poll::Ready(Ok(()))
}

/// The refusal to record if h2 has ended the connection for a fault of the client's.
fn protocol_violation(error: &h2::Error) -> Option<Refusal> {
    let reason = error.reason().filter(|&it| it != Reason::NO_ERROR)?;
    let why = || format!("it is not valid HTTP/2 ({})", reason.description());
    (error.is_library()).then(|| Refusal::BadRequest(why().into()))
}
