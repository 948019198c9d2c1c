//! HTTP/2 with a client. Each request has a task of its own.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use http::{Method, Request};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::caps::{self, Caps, STREAM_OVERHEAD};
use super::frames::{Frames, Watched};
use super::{LINGER, Stage, boxed, linger, record};
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::net::stream::{BATCH, Stream};
use crate::proxy::body::Content;
use crate::proxy::client::Client;
use crate::proxy::scope::Scope;
use crate::proxy::share::Memory;
use crate::proxy::upload_window::UploadWindow;
use crate::proxy::{hop, pipeline};

const MAX_STREAMS: u32 = 256;

/// What a connection's requests share.
struct Session {
    client: Arc<Client>,
    scope: Arc<Scope>,
    /// The size of the headers of the replies that the connection has yet to take note of.
    queued: AtomicUsize,
}

pub async fn serve(client: &Arc<Client>, mut stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    client.awaited.store(false, Relaxed);
    let uploads = (client.upload_window).get_or_init(|| Arc::new(UploadWindow::new(client)));
    let session = Arc::new(Session {
        client: client.clone(),
        scope,
        queued: AtomicUsize::new(0),
    });
    let answer = service_fn(|request: Request<Incoming>| {
        let session = session.clone();
        client.begin_request();
        let is_head = request.method() == Method::HEAD;
        // Boxed, or the runtime would copy all its state about.
        Box::pin(async move {
            let Session { client, scope, .. } = &*session;
            let mut reply = pipeline::handle(client, scope, request.map(boxed)).await;
            (session.queued).fetch_add(caps::reply_size(reply.headers()), Relaxed);
            match reply.body_mut() {
                // hyper would send it.
                ours @ Content::Ours(_) if is_head => *ours = Content::empty(),
                Content::Ours(body) => {
                    let charge = client.charge(Memory::UnreadHeads);
                    (body.charge_to(charge, STREAM_OVERHEAD)).inspect_err(|_| client.abort())?;
                }
                Content::Origin(download) => download.is_queued = true,
                Content::Loopback(_) => {}
            }
            Ok::<_, Refusal>(reply)
        })
    });
    let served = {
        let frames = Mutex::new(Frames::new());
        let watched = Watched {
            stream: &mut stream,
            frames: &frames,
        };
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(uploads.of_stream())
                .initial_connection_window_size(uploads.of_connection())
                .max_send_buf_size(BATCH)
                // Above our own limit, so that most heads past it get a refusal that says why.
                .max_header_list_size(2 * hop::MAX_HEAD as u32)
                .serve_connection(TokioIo::new(watched), answer)
        );
        let (mut caps, mut is_ending) = (Caps::new(client, uploads.clone()), false);
        poll_fn(|cx| {
            if !is_ending
                && (client.poll_late(cx).is_ready() || client.gateway.clients.are_draining())
            {
                is_ending = true;
                connection.as_mut().graceful_shutdown();
            }
            let polled = connection.as_mut().poll(cx);
            if polled.is_pending() {
                caps.check(cx, &mut frames.lock(), session.queued.swap(0, Relaxed))?;
            }
            let ended: Poll<Result<_, Refusal>> = polled.map(Ok);
            ended
        })
        .await
    };
    match served {
        // The client's window updates would draw a reset, which loses what it has yet to read.
        Ok(Ok(())) => linger(stream, b"", LINGER).await,
        Ok(Err(_broken)) => {}
        Err(refusal) => drop(rare(record(client, &session.scope, &refusal)).await),
    }
    None
}
