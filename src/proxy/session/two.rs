//! HTTP/2 with a client. Each request has a task of its own.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Method, Request};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::{LINGER, Stage, boxed, linger};
use crate::proxy::body::Content;
use crate::proxy::client::Client;
use crate::proxy::scope::Scope;
use crate::proxy::{hop, pipeline};
use crate::stream::{BATCH, Stream};
use crate::upstream::READ_AHEAD;

const MAX_STREAMS: u32 = 256;
/// Room for many streams, so that one upload to a slow origin does not stall the rest.
const CONNECTION_WINDOW: u32 = 32 * READ_AHEAD;

pub async fn serve(client: &Arc<Client>, mut stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    client.awaited.store(false, Relaxed);
    let answer = service_fn(|request: Request<Incoming>| {
        let (client, scope) = (client.clone(), scope.clone());
        client.begin_request();
        let is_head = request.method() == Method::HEAD;
        // Boxed, or the runtime would copy all its state about.
        Box::pin(async move {
            let mut reply = pipeline::handle(&client, &scope, request.map(boxed)).await;
            match reply.body_mut() {
                // hyper would send it.
                ours @ Content::Ours(_) if is_head => *ours = Content::empty(),
                Content::Ours(_) | Content::Loopback(_) => {}
                Content::Origin(download) => download.is_queued = true,
            }
            Ok::<_, Infallible>(reply)
        })
    });
    let served = {
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(READ_AHEAD)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_send_buf_size(BATCH)
                // Above our own limit, so that most heads past it get a refusal that says why.
                .max_header_list_size(2 * hop::MAX_HEAD as u32)
                .serve_connection(TokioIo::new(&mut stream), answer)
        );
        let mut is_ending = false;
        poll_fn(|cx| {
            if !is_ending
                && (client.poll_late(cx).is_ready() || client.gateway.clients.are_draining())
            {
                is_ending = true;
                connection.as_mut().graceful_shutdown();
            }
            connection.as_mut().poll(cx)
        })
        .await
    };
    // The client's window updates would draw a reset, which loses what it has yet to read.
    if served.is_ok() {
        linger(stream, b"", LINGER).await;
    }
    None
}
