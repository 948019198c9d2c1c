//! Copies bytes both ways for an opaque tunnel or a WebSocket.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, select};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf, split};

use super::exchange::{Cut, Exchange};
use super::leaks::WebSocketGuard;
use crate::common::body::BoxError;
use crate::net::stream::Stream;
use crate::scan::mask::Frames;

const MIN_BUFFER: usize = 2 * 1024;

pub struct Relay {
    origin: Stream,
    exchange: Arc<Exchange>,
    /// Masks what the origin sends, if that is WebSocket frames.
    frames: Option<Frames>,
    guard: Option<Box<WebSocketGuard>>,
}

impl Relay {
    pub fn opaque(origin: Stream, exchange: Arc<Exchange>) -> Self {
        Self {
            origin,
            exchange,
            frames: None,
            guard: None,
        }
    }

    pub fn websocket(
        origin: Stream,
        exchange: Arc<Exchange>,
        frames: Frames,
        guard: Option<Box<WebSocketGuard>>,
    ) -> Self {
        Self {
            origin,
            exchange,
            frames: Some(frames),
            guard,
        }
    }

    pub async fn run(self, client: Stream) {
        let Self {
            origin,
            exchange,
            mut frames,
            mut guard,
        } = self;
        let batch = exchange.buffers().batch();
        let half_closes = frames.is_none();
        let (mut from_client, mut to_client) = halves(client, batch);
        let (mut from_origin, mut to_origin) = halves(origin, batch);
        let origin_failed = |error: BoxError| Cut::Refused(exchange.broken(error));
        let up = async {
            while let Some(mut bytes) = from_client.next().await.map_err(|_| Cut::ClientClosed)? {
                if let Some(guard) = &mut guard {
                    bytes = guard.push(bytes).await.map_err(Cut::Refused)?;
                }
                poll_fn(|cx| exchange.poll_send(cx, bytes.len()))
                    .await
                    .map_err(Cut::Refused)?;
                send(&mut to_origin, &bytes)
                    .await
                    .map_err(|error| origin_failed(error.into()))?;
            }
            let _ = to_origin.shutdown().await;
            Ok(())
        };
        let down = async {
            while let Some(mut bytes) = from_origin
                .next()
                .await
                .map_err(|error| origin_failed(error.into()))?
            {
                if let Some(frames) = &mut frames {
                    bytes = frames
                        .push(bytes)
                        .map_err(|error| origin_failed(error.into()))?;
                }
                exchange.received(&bytes);
                send(&mut to_client, &bytes)
                    .await
                    .map_err(|_| Cut::ClientClosed)?;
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
            _ = poll_fn(|cx| exchange.poll_cut(cx)) => {}
            ended = both => match ended {
                Ok(()) => exchange.complete(),
                Err(cause) => exchange.cut(cause),
            },
        }
    }
}

struct Reader {
    half: ReadHalf<Stream>,
    size: usize,
    batch: usize,
}

fn halves(stream: Stream, batch: usize) -> (Reader, WriteHalf<Stream>) {
    let (half, writer) = split(stream);
    (
        Reader {
            half,
            size: MIN_BUFFER,
            batch,
        },
        writer,
    )
}

impl Reader {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let mut buffer = BytesMut::with_capacity(self.size);
        let read = match self.half.read_buf(&mut buffer).await {
            // Many peers close without telling TLS. WebSocket has its own closing frame.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            read => read?,
        };
        // Busy streams get large buffers, and quiet ones go back to small.
        self.size = (read * 2).clamp(MIN_BUFFER, self.batch);
        Ok((read > 0).then(|| buffer.freeze()))
    }
}

async fn send(to: &mut WriteHalf<Stream>, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
