//! Speaks HTTP with a client, and follows the connection through CONNECT, TLS and upgrades.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Version};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::body::Content;
use super::client::Client;
use super::connect::{self, Handoff};
use super::report::{self, Asked, Who};
use super::scope::Scope;
use super::{answer, hop, pipeline};
use crate::http1;
use crate::refusal::Refusal;
use crate::stream::{BATCH, Stream};
use crate::upstream::{self, BoxError};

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

async fn serve_http1(client: &Client, stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    let mut server = http1::Server::new(stream, hop::MAX_HEAD);
    let refusal = loop {
        let next = poll_fn(|cx| {
            let Poll::Ready(next) = server.poll_request(cx) else {
                if server.has_begun() {
                    client.awaited.store(true, Relaxed);
                }
                return client.poll_late(cx).map(|()| None);
            };
            Poll::Ready(Some(next))
        });
        let request = match next.await {
            Some(Ok(request)) => request.map(boxed),
            Some(Err(http1::Error::Http2)) => {
                return Some(Stage::Http2(server.into_stream()?, scope));
            }
            Some(Err(http1::Error::TooLarge)) => break Some(Refusal::HeadTooLarge),
            Some(Err(http1::Error::Malformed(why))) => {
                break Some(Refusal::BadRequest(
                    format!("it is not valid HTTP/1.1 ({why})").into(),
                ));
            }
            Some(Err(_)) => break None,
            None => break server.has_begun().then_some(Refusal::HeadTooSlow),
        };
        // No orderly close on failure: a reply that broke off must not look complete.
        let persists = Box::pin(answer_http1(client, &scope, &mut server, request)).await?;
        if let Some(handoff) = client.handoff.lock().take() {
            return Some(Stage::Handed(server.into_stream()?, handoff));
        }
        if !persists {
            break None;
        }
    };
    Box::pin(end_http1(client, &scope, server.into_stream()?, refusal)).await;
    None
}

/// Says whether the connection goes on. `None` if the client left or the reply broke off.
async fn answer_http1(
    client: &Client,
    scope: &Scope,
    server: &mut http1::Server,
    request: Request<upstream::Body>,
) -> Option<bool> {
    client.begin_request();
    let opens_tunnel = request.method() == Method::CONNECT && matches!(scope, Scope::Proxy);
    if request.version() == Version::HTTP_10 && !opens_tunnel {
        client.close_means_end.store(true, Relaxed);
    }
    let reply = if opens_tunnel {
        server
            .unless_gone(pin!(Box::pin(connect::handle(client, request))))
            .await?
    } else {
        server
            .unless_gone(pin!(pipeline::handle(client, scope, request)))
            .await?
    };
    server
        .reply(reply, client.gateway.clients.are_draining())
        .await
}

async fn end_http1(client: &Client, scope: &Scope, stream: Stream, refusal: Option<Refusal>) {
    client.awaited.store(false, Relaxed);
    let mut last = Vec::new();
    if let Some(refusal) = refusal {
        let (who, asked) = (Who::of(client, None), Asked::within(scope));
        let id = report::refusal(&client.gateway, who, asked, &refusal).await;
        last = answer::on_the_wire(&refusal, id);
    }
    close(stream, &last).await;
}

async fn serve_http2(client: &Arc<Client>, mut stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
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
                Content::Ours(_) => {}
                Content::Origin(download) => download.is_queued = true,
            }
            Ok::<_, Infallible>(reply)
        })
    });
    let served = {
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_send_buf_size(2 * BATCH)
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

/// No body costs no allocation.
fn boxed<B>(body: B) -> upstream::Body
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    if body.is_end_stream() {
        upstream::Body::default()
    } else {
        upstream::Body::new(body.map_err(Into::into))
    }
}

/// Writes `last` and closes, reading on for a while: closing over unread bytes would reset the
/// connection, and a client in the middle of an upload would never see its refusal.
pub async fn close(stream: Stream, last: &[u8]) {
    linger(stream, last, LINGER_QUIET).await;
}

/// The client is taken to be done when it closes too, or has been silent for `quiet`.
async fn linger(mut stream: Stream, last: &[u8], quiet: Duration) {
    let linger = async {
        stream.write_all(last).await?;
        stream.shutdown().await?;
        let mut ignored = Vec::with_capacity(1024);
        while timeout(quiet, stream.read_buf(&mut ignored)).await?? > 0 {
            ignored.clear();
        }
        std::io::Result::Ok(())
    };
    let _ = timeout(LINGER, linger).await;
}
