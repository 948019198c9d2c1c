//! Speaks HTTP with a client, and follows the connection through CONNECT, TLS and upgrades.

mod caps;
mod frames;
mod one;
mod two;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

pub use frames::FRAME_OVERHEAD;

use super::client::Client;
use super::connect::Handoff;
use super::report::{self, Asked, Who};
use super::scope::Scope;
use crate::common::body::BoxError;
use crate::common::refusal::Refusal;
use crate::common::runtime::cold::rare;
use crate::net::stream::Stream;
use crate::telemetry::audit::Id;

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
            Stage::Http1(stream, scope) => rare(one::serve(client, stream, scope)).await,
            Stage::Http2(stream, scope) => rare(two::serve(client, stream, scope)).await,
            Stage::Handed(stream, handoff) => rare(handoff.run(client, stream)).await,
        };
    }
}

/// Records a refusal that ends the connection, where there is no request to refuse.
async fn record(client: &Client, scope: &Scope, refusal: &Refusal) -> Id {
    let (who, asked) = (Who::of(client, None), Asked::within(scope));
    report::refusal(&client.gateway, who, asked, refusal).await
}

/// No body costs no allocation.
fn boxed<B>(body: B) -> crate::common::body::Body
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    if body.is_end_stream() {
        crate::common::body::Body::default()
    } else {
        crate::common::body::Body::new(body.map_err(Into::into))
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
