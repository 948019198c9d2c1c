//! HTTP/1.1 with a client: one request after another, all in the connection's own task.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::{Method, Request, Response, Version};

use super::connect::{self, Handoff};
use super::{SessionState, boxed, close};
use crate::common::{Refusal, boxed_cold};
use crate::net::http1::{Http1Error, Http1Server, IncomingBody};
use crate::net::stream::BoxedStream;
use crate::proxy::client::ClientConnection;
use crate::proxy::headers;
use crate::proxy::pipeline::{self, InterimResponses, Masked};
use crate::proxy::quota::{MemoryCharge, MemoryKind};
use crate::proxy::refusal_format::{self, RefusalFormat};
use crate::proxy::scope::OriginScope;

/// Unfinished headers under this size are covered by the cap on connections.
const SMALL_HEADERS: usize = 4096;

/// Why a connection has no further request.
enum SessionEnd {
    Handoff(Handoff),
    Http2,
    Refused(Refusal),
    Orderly,
    /// The client disconnected, or a response broke off and must not look complete.
    Abrupt,
}

pub async fn serve(
    client: &ClientConnection,
    stream: BoxedStream,
    scope: Arc<OriginScope>,
) -> Option<SessionState> {
    let mut server = Http1Server::new(stream, headers::MAX_HEAD);
    server.set_controls(client.controls.clone());
    let end = loop {
        let (reading, mut charge) = (&mut server, None);
        let first = match poll_fn(move |cx| poll_next(client, reading, &mut charge, cx)).await {
            Ok(request) => request,
            Err(end) => break end,
        };
        // A request's state takes some kilobytes, which an idle connection should not hold.
        if let Err(end) = Box::pin(serve_until_idle(client, &scope, &mut server, first)).await {
            break end;
        }
    };
    let stream = server.into_stream()?;
    match end {
        SessionEnd::Handoff(handoff) => return Some(SessionState::Handoff(stream, handoff)),
        SessionEnd::Http2 => return Some(SessionState::Http2(stream, scope)),
        SessionEnd::Refused(refusal) => boxed_cold(refuse(client, &scope, stream, refusal)).await,
        SessionEnd::Orderly => boxed_cold(close(stream, b"")).await,
        SessionEnd::Abrupt => {}
    }
    None
}

async fn serve_until_idle(
    client: &ClientConnection,
    scope: &OriginScope,
    server: &mut Http1Server,
    mut request: Request<IncomingBody>,
) -> Result<(), SessionEnd> {
    loop {
        client.begin_request();
        let is_connect = request.method() == Method::CONNECT && matches!(scope, OriginScope::Proxy);
        let (response, handoff) = if is_connect {
            let opening = pin!(boxed_cold(connect::handle(client, request.map(boxed))));
            let opened = server.unless_disconnected(opening).await;
            let (response, handoff) = match opened.ok_or(SessionEnd::Abrupt)? {
                Ok(handoff) => (Response::default(), Some(handoff)),
                Err((refusal, id)) => (RefusalFormat::PLAIN.refuse(&refusal, id), None),
            };
            (response.map(Masked::own), handoff)
        } else {
            if request.version() == Version::HTTP_10 {
                client.controls.reset_on_abort.store(true, Relaxed);
            }
            let interim = InterimResponses::default();
            let mut request = pin!(pipeline::request(
                client,
                scope,
                request.map(boxed),
                &interim
            ));
            let handling = pin!(poll_fn(|cx| {
                let handled = request.as_mut().poll(cx);
                server.send_interim(cx, interim.take());
                handled
            }));
            let handled = server.unless_disconnected(handling).await;
            let mut response = handled.ok_or(SessionEnd::Abrupt)?;
            let upgrade = response.body_mut().take_upgrade();
            (response, upgrade.map(Handoff::Upgrade))
        };
        let written = respond(client, server, response).await;
        let keep_alive = written.ok_or(SessionEnd::Abrupt)?;
        if let Some(handoff) = handoff {
            return Err(SessionEnd::Handoff(handoff));
        }
        if !keep_alive {
            return Err(SessionEnd::Orderly);
        }
        let mut charge = None;
        let next = poll_fn(|cx| match poll_next(client, server, &mut charge, cx) {
            Poll::Pending if client.is_idle() => Poll::Ready(None),
            next => next.map(Some),
        });
        request = match next.await {
            Some(next) => next?,
            None => return Ok(()),
        };
    }
}

/// The only place that writes a response on HTTP/1.1. Returns whether the connection stays open.
#[expect(clippy::disallowed_methods, reason = "the body is masked")]
pub(in crate::proxy) fn respond(
    client: &ClientConnection,
    server: &mut Http1Server,
    response: Response<Masked>,
) -> impl Future<Output = Option<bool>> {
    server.send_response(response, client.gateway.clients.are_draining())
}

/// `charge` covers the memory of the request headers received so far.
fn poll_next(
    client: &ClientConnection,
    server: &mut Http1Server,
    charge: &mut Option<Box<MemoryCharge>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Request<IncomingBody>, SessionEnd>> {
    let end = match server.poll_request(cx) {
        Poll::Ready(Ok(request)) => return Poll::Ready(Ok(request)),
        Poll::Ready(Err(Http1Error::Http2)) => SessionEnd::Http2,
        Poll::Ready(Err(Http1Error::TooLarge)) => SessionEnd::Refused(Refusal::HeadTooLarge),
        Poll::Ready(Err(Http1Error::Malformed(why))) => SessionEnd::Refused(Refusal::BadRequest(
            format!("it is not valid HTTP/1.1 ({why})").into(),
        )),
        Poll::Ready(Err(Http1Error::Io(_))) if !client.controls.reset_on_abort.load(Relaxed) => {
            SessionEnd::Abrupt
        }
        Poll::Ready(Err(_)) => SessionEnd::Orderly,
        Poll::Pending if server.buffered_len() > 0 => {
            if server.buffered_len() >= SMALL_HEADERS {
                let new_charge = || Box::new(client.charge(MemoryKind::UnfinishedHeaders));
                // Charge twice the length, since the buffer grows by doubling.
                let size = 2 * server.buffered_len() + client.controls.batch();
                (charge.get_or_insert_with(new_charge).set(size)).map_err(SessionEnd::Refused)?;
            }
            client.head_pending.store(true, Relaxed);
            ready!(client.poll_timeout(cx));
            SessionEnd::Refused(Refusal::HeadTooSlow)
        }
        Poll::Pending => return client.poll_timeout(cx).map(|()| Err(SessionEnd::Orderly)),
    };
    Poll::Ready(Err(end))
}

async fn refuse(
    client: &ClientConnection,
    scope: &OriginScope,
    stream: BoxedStream,
    refusal: Refusal,
) {
    client.head_pending.store(false, Relaxed);
    let id = client.connection_reporter(scope).refusal(&refusal).await;
    close(stream, &refusal_format::http1_bytes(&refusal, id)).await;
}
