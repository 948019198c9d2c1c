//! HTTP/1.1 with a client: one request after another, all in the connection's own task.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use http::{Method, Request, Version};

use super::{Stage, boxed, close, record};
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::net::http1::{Body, Error, Server};
use crate::net::stream::Stream;
use crate::proxy::client::Client;
use crate::proxy::connect::{self, Handoff};
use crate::proxy::scope::Scope;
use crate::proxy::share::{Charge, Memory};
use crate::proxy::{answer, hop, pipeline};

/// Unfinished headers under this size are covered by the cap on connections.
const SMALL_HEAD: usize = 4096;

/// Why a connection has no further request.
enum End {
    Handed(Handoff),
    Http2,
    Refused(Refusal),
    Orderly,
    /// The client is gone, or a reply broke off and must not look complete.
    Abrupt,
}

pub async fn serve(client: &Client, stream: Stream, scope: Arc<Scope>) -> Option<Stage> {
    let mut server = Server::new(stream, hop::MAX_HEAD);
    server.follow(client.controls.clone());
    let end = loop {
        let (reading, mut charge) = (&mut server, None);
        let first = match poll_fn(move |cx| poll_next(client, reading, &mut charge, cx)).await {
            Ok(request) => request,
            Err(end) => break end,
        };
        // A request's state takes some kilobytes, which an idle connection should not hold.
        if let Err(end) = Box::pin(until_lull(client, &scope, &mut server, first)).await {
            break end;
        }
    };
    let stream = server.into_stream()?;
    match end {
        End::Handed(handoff) => return Some(Stage::Handed(stream, handoff)),
        End::Http2 => return Some(Stage::Http2(stream, scope)),
        End::Refused(refusal) => rare(refuse(client, &scope, stream, refusal)).await,
        End::Orderly => rare(close(stream, b"")).await,
        End::Abrupt => {}
    }
    None
}

async fn until_lull(
    client: &Client,
    scope: &Scope,
    server: &mut Server,
    mut request: Request<Body>,
) -> Result<(), End> {
    loop {
        client.begin_request();
        let reply = if request.method() == Method::CONNECT && matches!(scope, Scope::Proxy) {
            let opening = pin!(rare(connect::handle(client, request.map(boxed))));
            server.unless_gone(opening).await
        } else {
            if request.version() == Version::HTTP_10 {
                client.controls.close_means_end.store(true, Relaxed);
            }
            let handling = pin!(pipeline::handle(client, scope, request.map(boxed)));
            server.unless_gone(handling).await
        };
        let is_last = client.gateway.clients.are_draining();
        let persists = server.reply(reply.ok_or(End::Abrupt)?, is_last).await;
        let persists = persists.ok_or(End::Abrupt)?;
        if let Some(handoff) = client.handoff.lock().take() {
            return Err(End::Handed(handoff));
        }
        if !persists {
            return Err(End::Orderly);
        }
        let mut charge = None;
        let next = poll_fn(|cx| match poll_next(client, server, &mut charge, cx) {
            Poll::Pending if client.is_lulled() => Poll::Ready(None),
            next => next.map(Some),
        });
        request = match next.await {
            Some(next) => next?,
            None => return Ok(()),
        };
    }
}

/// `charge` is for what has come of the request so far.
fn poll_next(
    client: &Client,
    server: &mut Server,
    charge: &mut Option<Box<Charge>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Request<Body>, End>> {
    let end = match server.poll_request(cx) {
        Poll::Ready(Ok(request)) => return Poll::Ready(Ok(request)),
        Poll::Ready(Err(Error::Http2)) => End::Http2,
        Poll::Ready(Err(Error::TooLarge)) => End::Refused(Refusal::HeadTooLarge),
        Poll::Ready(Err(Error::Malformed(why))) => End::Refused(Refusal::BadRequest(
            format!("it is not valid HTTP/1.1 ({why})").into(),
        )),
        Poll::Ready(Err(Error::Io(_))) if !client.controls.close_means_end.load(Relaxed) => {
            End::Abrupt
        }
        Poll::Ready(Err(_)) => End::Orderly,
        Poll::Pending if server.begun() > 0 => {
            if server.begun() >= SMALL_HEAD {
                let nothing = || Box::new(client.charge(Memory::UnfinishedHeads));
                // The buffer grows by doubling.
                let size = 2 * server.begun() + client.controls.batch();
                (charge.get_or_insert_with(nothing).set(size)).map_err(End::Refused)?;
            }
            client.awaited.store(true, Relaxed);
            return client
                .poll_late(cx)
                .map(|()| Err(End::Refused(Refusal::HeadTooSlow)));
        }
        Poll::Pending => return client.poll_late(cx).map(|()| Err(End::Orderly)),
    };
    Poll::Ready(Err(end))
}

async fn refuse(client: &Client, scope: &Scope, stream: Stream, refusal: Refusal) {
    client.awaited.store(false, Relaxed);
    let id = record(client, scope, &refusal).await;
    close(stream, &answer::on_the_wire(&refusal, id)).await;
}
