//! Serves HTTP to a client, and follows the connection through CONNECT, TLS and upgrades.

pub mod connect;
mod git;
pub(super) mod http1;
mod http2;
pub mod postgres;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::client::ClientConnection;
use super::scope::OriginScope;
use crate::common::{Body, BoxError, boxed_cold};
use crate::net::stream::BoxedStream;
use connect::Handoff;

const LINGER_IDLE: Duration = Duration::from_millis(500);
const LINGER: Duration = Duration::from_secs(10);

pub enum SessionState {
    Http1(BoxedStream, Arc<OriginScope>),
    Http2(BoxedStream, Arc<OriginScope>),
    Postgres(BoxedStream, postgres::DialledServer),
    Handoff(BoxedStream, Handoff),
}

/// Each state's future is boxed, so that an idle connection holds only the current one.
pub async fn serve(client: &Arc<ClientConnection>, first: SessionState) {
    let mut next = Some(first);
    while let Some(state) = next {
        next = match state {
            SessionState::Http1(stream, scope) => {
                boxed_cold(http1::serve(client, stream, scope)).await
            }
            SessionState::Http2(stream, scope) => {
                boxed_cold(http2::serve(client, stream, scope)).await
            }
            SessionState::Postgres(stream, server) => {
                boxed_cold(serve_postgres(client, stream, server)).await;
                None
            }
            SessionState::Handoff(stream, handoff) => boxed_cold(handoff.run(client, stream)).await,
        };
    }
}

async fn serve_postgres(
    client: &ClientConnection,
    stream: BoxedStream,
    server: postgres::DialledServer,
) {
    let (stream, last) = postgres::serve(client, stream, server).await;
    close(stream, &last).await;
}

/// An empty body needs no allocation.
fn boxed<B>(body: B) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    if body.is_end_stream() {
        Body::default()
    } else {
        Body::new(body.map_err(Into::into))
    }
}

/// Writes `last` and closes, but keeps reading for a while. Closing with unread data would reset
/// the connection, and a client in the middle of an upload would never see its refusal.
pub async fn close(stream: BoxedStream, last: &[u8]) {
    linger(stream, last, LINGER_IDLE).await;
}

/// Reads until the client closes too, or has sent nothing for `idle`.
async fn linger(mut stream: BoxedStream, last: &[u8], idle: Duration) {
    let linger = async {
        stream.write_all(last).await?;
        stream.shutdown().await?;
        let mut ignored = Vec::with_capacity(1024);
        while timeout(idle, stream.read_buf(&mut ignored)).await?? > 0 {
            ignored.clear();
        }
        std::io::Result::Ok(())
    };
    let _ = timeout(LINGER, linger).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::pipeline;

    fn future_size<A, B, C, F: Future>(_: impl FnOnce(A, B, C) -> F) -> usize {
        size_of::<F>()
    }

    /// Every open connection holds one of these futures, and every request the last.
    #[test]
    fn per_connection_futures_stay_small() {
        let request =
            |client, scope, (request, interim)| pipeline::request(client, scope, request, interim);
        let sizes = [
            (future_size(|client, state, ()| serve(client, state)), 256),
            (future_size(http1::serve), 192),
            (future_size(http2::serve), 2048),
            (future_size(Handoff::run), 6144),
            (future_size(request), 2816),
        ];
        assert!(sizes.iter().all(|(size, most)| size <= most), "{sizes:?}");
    }
}
