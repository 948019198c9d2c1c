//! Speaks HTTP with a client, and follows the connection through CONNECT, TLS and upgrades.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::body::{Content, Reply};
use super::client::{Client, Order};
use super::connect::{self, Handoff};
use super::report::{self, Asked, Who};
use super::scope::Scope;
use super::wire::Wire;
use super::{answer, hop, pipeline};
use crate::refusal::Refusal;
use crate::stream::{Stream, rewind};

const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 512 * 1024;
/// Room for many streams, so that one upload to a slow origin does not stall the rest.
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;
const LINGER_QUIET: Duration = Duration::from_millis(500);
const LINGER: Duration = Duration::from_secs(10);

pub enum Stage {
    Http1(Stream, Arc<Scope>),
    Http2(Stream, Arc<Scope>),
    Handed(Stream, Handoff),
}

/// Each stage is boxed, so that an idle connection holds only the state of the one it is in.
pub async fn serve(client: &Arc<Client>, first: Stage) {
    let mut next = Some(first);
    while let Some(stage) = next {
        next = match stage {
            Stage::Http1(stream, scope) => Box::pin(serve_http1(client, stream, scope)).await,
            Stage::Http2(stream, scope) => Box::pin(serve_http2(client, stream, scope)).await,
            Stage::Handed(stream, handoff) => Box::pin(handoff.run(client, stream)).await,
        };
    }
}

struct Handler {
    client: Arc<Client>,
    scope: Arc<Scope>,
}

impl hyper::service::Service<Request<Incoming>> for Handler {
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Reply>, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (client, scope) = (self.client.clone(), self.scope.clone());
        let busy = client.begin_request();
        let is_connect =
            request.method() == Method::CONNECT && request.version() < http::Version::HTTP_2;
        if request.version() == http::Version::HTTP_10 && !is_connect {
            client.close_means_end.store(true, Relaxed);
        }
        let is_head = request.method() == Method::HEAD;
        Box::pin(async move {
            let reply = match *scope {
                Scope::Proxy if is_connect => Box::pin(connect::handle(&client, request)).await,
                _ => pipeline::handle(&client, &scope, request).await,
            };
            Ok(reply.map(|content| match content {
                // On HTTP/2, hyper would send it.
                Content::Ours(_) if is_head => Reply::new(Content::empty(), busy),
                content => Reply::new(content, busy),
            }))
        })
    }
}

async fn serve_http1(client: &Arc<Client>, stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    let handler = Handler {
        client: client.clone(),
        scope: scope.clone(),
    };
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        // The watchdog times heads, and tells a stalled one from an idle connection.
        .header_read_timeout(None)
        .max_header_size(hop::MAX_HEAD)
        .serve_connection(TokioIo::new(Wire::new(stream, client.clone())), handler);
    let mut finishing = false;
    let ended = poll_fn(|cx| {
        match client.poll_order(cx) {
            Poll::Ready(Order::TimeOut) => return Poll::Ready(None),
            Poll::Ready(Order::Finish) if !finishing => {
                finishing = true;
                Pin::new(&mut connection).graceful_shutdown();
            }
            _ => {}
        }
        connection.poll_without_shutdown(cx).map(Some)
    })
    .await;
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let mut wire = io.into_inner();
    wire.owes_reply |= ended.is_none();
    let refusal = match ended {
        Some(Ok(())) => {
            let handoff = client.handoff.lock().take();
            if let Some(handoff) = handoff {
                return Some(Stage::Handed(rewind(&read_buf, wire.stream), handoff));
            }
            Box::pin(close(wire.stream, b"")).await;
            return None;
        }
        Some(Err(error)) if error.is_parse_version_h2() => {
            return Some(Stage::Http2(rewind(&read_buf, wire.stream), scope));
        }
        Some(Err(error)) if error.is_parse_too_large() => Refusal::HeadTooLarge,
        Some(Err(error)) if error.is_parse() => {
            Refusal::BadRequest(format!("it is not valid HTTP/1.1 ({error})").into())
        }
        None if !read_buf.is_empty() => Refusal::HeadTooSlow,
        // No orderly close here: a reply that broke off must not look complete.
        Some(Err(_)) | None => return None,
    };
    Box::pin(refuse_head(client, &scope, wire, refusal)).await;
    None
}

async fn refuse_head(client: &Client, scope: &Scope, wire: Wire, refusal: Refusal) {
    client.awaited.store(false, Relaxed);
    let id = report::refusal(
        &client.gateway,
        Who::of(client, None),
        Asked::within(scope),
        &refusal,
    )
    .await;
    // Behind a pipelined request, hyper's own status has already gone out.
    let reply = if wire.owes_reply {
        answer::on_the_wire(&refusal, id)
    } else {
        Vec::new()
    };
    close(wire.stream, &reply).await;
}

async fn serve_http2(client: &Arc<Client>, stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    client.awaited.store(false, Relaxed);
    let connection = http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // Above our own limit, so that most heads past it get a refusal that says why.
        .max_header_list_size(2 * hop::MAX_HEAD as u32)
        .serve_connection(
            TokioIo::new(stream),
            Handler {
                client: client.clone(),
                scope,
            },
        );
    let mut connection = pin!(connection);
    if client.unless_told(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
    None
}

/// Writes `last` and closes, reading on for a while: closing over unread bytes would reset the
/// connection, and a client in the middle of an upload would never see its refusal.
pub async fn close(mut stream: Stream, last: &[u8]) {
    let linger = async {
        stream.write_all(last).await?;
        stream.shutdown().await?;
        let mut ignored = Vec::with_capacity(16 * 1024);
        while timeout(LINGER_QUIET, stream.read_buf(&mut ignored)).await?? > 0 {
            ignored.clear();
        }
        std::io::Result::Ok(())
    };
    let _ = timeout(LINGER, linger).await;
}
