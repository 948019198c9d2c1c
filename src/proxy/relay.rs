//! Copies bytes both ways for an opaque tunnel or a WebSocket.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use futures_util::future::{Either, select};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf, split};

use super::exchange::{Cut, Exchange};
use crate::mask::{self, Frames};
use crate::stream::Stream;

const MIN_BUFFER: usize = 2 * 1024;
const MAX_BUFFER: usize = 128 * 1024;

pub struct Relay {
    origin: Stream,
    exchange: Arc<Exchange>,
    /// Masks what the origin sends, if that is WebSocket frames.
    frames: Option<Frames>,
}

enum Broken {
    Reading(std::io::Error),
    Writing(std::io::Error),
    Masking(mask::Error),
}

impl Relay {
    pub fn new(origin: Stream, exchange: Arc<Exchange>, frames: Option<Frames>) -> Self {
        Self {
            origin,
            exchange,
            frames,
        }
    }

    pub async fn run(self, client: Stream) {
        let Self {
            origin,
            exchange,
            frames,
        } = self;
        let half_closes = frames.is_none();
        let (from_client, to_client) = split(client);
        let (from_origin, to_origin) = split(origin);
        let origin_failed = |error| Cut::Refused(exchange.unmasked(&error));
        let up = async {
            copy(from_client, to_origin, &exchange.bytes_up, None)
                .await
                .map_err(|broken| match broken {
                    Broken::Writing(error) => origin_failed(mask::Error::Body(error.into())),
                    _ => Cut::ClientClosed,
                })
        };
        let down = async {
            copy(from_origin, to_client, &exchange.bytes_down, frames)
                .await
                .map_err(|broken| match broken {
                    Broken::Reading(error) => origin_failed(mask::Error::Body(error.into())),
                    Broken::Masking(error) => origin_failed(error),
                    Broken::Writing(_) => Cut::ClientClosed,
                })
        };
        tokio::select! {
            biased;
            _ = poll_fn(|cx| exchange.poll_cut(cx)) => {}
            ended = both(up, down, half_closes) => match ended {
                Ok(()) => exchange.complete(),
                Err(cause) => exchange.cut(cause),
            },
        }
    }
}

/// A tunnel lasts until both directions have ended; a WebSocket ends with its origin.
async fn both(
    up: impl Future<Output = Result<(), Cut>>,
    down: impl Future<Output = Result<(), Cut>>,
    half_closes: bool,
) -> Result<(), Cut> {
    match select(pin!(up), pin!(down)).await {
        Either::Left((Ok(()), down)) => down.await,
        Either::Right((Ok(()), up)) if half_closes => up.await,
        Either::Left((ended, _)) | Either::Right((ended, _)) => ended,
    }
}

/// Passes on the end of the stream too, so that the other direction can go on.
async fn copy(
    mut from: ReadHalf<Stream>,
    mut to: WriteHalf<Stream>,
    count: &AtomicU64,
    mut frames: Option<Frames>,
) -> Result<(), Broken> {
    let mut size = MIN_BUFFER;
    loop {
        let mut buffer = BytesMut::with_capacity(size);
        let read = match from.read_buf(&mut buffer).await {
            // Many peers close without telling TLS. WebSocket has its own closing frame.
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => 0,
            read => read.map_err(Broken::Reading)?,
        };
        if read == 0 {
            let _ = to.shutdown().await;
            return Ok(());
        }
        // Busy streams get large buffers, and quiet ones go back to small.
        size = (read * 2).clamp(MIN_BUFFER, MAX_BUFFER);
        let bytes = match &mut frames {
            Some(frames) => frames.push(buffer.freeze()).map_err(Broken::Masking)?,
            None => buffer.freeze(),
        };
        count.fetch_add(read as u64, Relaxed);
        to.write_all(&bytes).await.map_err(Broken::Writing)?;
        to.flush().await.map_err(Broken::Writing)?;
    }
}
