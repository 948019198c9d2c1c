//! Copies bytes both ways for an opaque tunnel or a WebSocket.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, select};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf, split};

use super::http::WebSocketGuard;
use crate::common::BoxError;
use crate::net::stream::BoxedStream;
use crate::proxy::exchange::{AbortReason, Exchange};
use crate::scan::mask::WebSocketMasker;

const MIN_BUFFER: usize = 2 * 1024;

pub struct Relay {
    origin: BoxedStream,
    exchange: Arc<Exchange>,
    /// Masks the origin's WebSocket frames. `None` for an opaque tunnel.
    frames: Option<WebSocketMasker>,
    guard: Option<Box<WebSocketGuard>>,
}

impl Relay {
    pub(super) fn opaque(origin: BoxedStream, exchange: Arc<Exchange>) -> Self {
        Self {
            origin,
            exchange,
            frames: None,
            guard: None,
        }
    }

    pub(super) fn websocket(
        origin: BoxedStream,
        exchange: Arc<Exchange>,
        frames: WebSocketMasker,
        guard: Option<Box<WebSocketGuard>>,
    ) -> Self {
        Self {
            origin,
            exchange,
            frames: Some(frames),
            guard,
        }
    }

    pub async fn run(mut self, client: BoxedStream) {
        let exchange = self.exchange;
        let batch = exchange.buffers().batch();
        let half_closes = self.frames.is_none();
        let (mut from_client, mut to_client) = split_stream(client, batch);
        let (mut from_origin, mut to_origin) = split_stream(self.origin, batch);
        let origin_failed =
            |error: BoxError| AbortReason::Refused(exchange.response_refusal(error));
        let origin_broke = |error: io::Error| origin_failed(error.into());
        let client_closed = |_: io::Error| AbortReason::ClientClosed;
        let up = async {
            while let Some(mut bytes) = from_client.next().await.map_err(client_closed)? {
                if let Some(guard) = &mut self.guard {
                    bytes = guard.push(bytes).await.map_err(AbortReason::Refused)?;
                }
                let charged = poll_fn(|cx| exchange.poll_send(cx, bytes.len()));
                charged.await.map_err(AbortReason::Refused)?;
                send(&mut to_origin, &bytes).await.map_err(origin_broke)?;
            }
            let _ = to_origin.shutdown().await;
            Ok(())
        };
        let down = async {
            while let Some(mut bytes) = from_origin.next().await.map_err(origin_broke)? {
                if let Some(frames) = &mut self.frames {
                    bytes = match frames.push(bytes) {
                        Ok(bytes) => bytes,
                        Err(error) => {
                            let last = frames.close();
                            exchange.count_received(&last);
                            let _ = send(&mut to_client, &last).await;
                            let _ = to_client.shutdown().await;
                            return Err(origin_failed(error.into()));
                        }
                    };
                }
                exchange.count_received(&bytes);
                send(&mut to_client, &bytes).await.map_err(client_closed)?;
            }
            let _ = to_client.shutdown().await;
            Ok(())
        };
        // A tunnel lasts until both directions have ended; a WebSocket ends with its origin.
        let both = async {
            match select(pin!(up), pin!(down)).await {
                Either::Left((Ok(()), down)) => down.await,
                Either::Right((Ok(()), up)) if half_closes => up.await,
                Either::Left((ended, _)) | Either::Right((ended, _)) => ended,
            }
        };
        tokio::select! {
            biased;
            _ = poll_fn(|cx| exchange.poll_aborted(cx)) => {}
            ended = both => match ended {
                Ok(()) => exchange.complete(),
                Err(cause) => exchange.abort(cause),
            },
        }
    }
}

struct AdaptiveReader {
    half: ReadHalf<BoxedStream>,
    size: usize,
    batch: usize,
}

fn split_stream(stream: BoxedStream, batch: usize) -> (AdaptiveReader, WriteHalf<BoxedStream>) {
    let ((half, writer), size) = (split(stream), MIN_BUFFER);
    (AdaptiveReader { half, size, batch }, writer)
}

impl AdaptiveReader {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let mut buffer = BytesMut::with_capacity(self.size);
        let read = match self.half.read_buf(&mut buffer).await {
            // Many peers close without a TLS close_notify. WebSocket has its own close frame.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            read => read?,
        };
        // Busy streams get large buffers, and quiet ones go back to small.
        self.size = (read * 2).clamp(MIN_BUFFER, self.batch);
        Ok((read > 0).then(|| buffer.freeze()))
    }
}

async fn send(to: &mut WriteHalf<BoxedStream>, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
