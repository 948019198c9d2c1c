//! A masked response body on its way to the client. It is counted, never buffered, and stops when
//! its exchange is aborted.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame};

use crate::common::body::PollFrame;
use crate::common::{Body, Refusal};
use crate::net::upstream::PooledConnection;
use crate::proxy::exchange::{AbortReason, Exchange};
use crate::proxy::quota::FRAME_OVERHEAD;

pub struct Download {
    pub body: Body,
    exchange: Arc<Exchange>,
    /// On HTTP/2, frames wait in a queue for the client, and may outlive this body.
    pub is_queued: bool,
    _connection: PooledConnection,
}

impl Download {
    pub fn new(body: Body, exchange: Arc<Exchange>, connection: PooledConnection) -> Self {
        let download = Self {
            body,
            exchange,
            is_queued: false,
            _connection: connection,
        };
        download.complete_if_ended();
        download
    }

    /// A body that reports its end may not be polled again, so the exchange completes here.
    fn complete_if_ended(&self) {
        if self.body.is_end_stream() || self.body.size_hint().exact() == Some(0) {
            self.exchange.complete();
        }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> PollFrame {
        self.poll_next(cx).map_err(|refusal| {
            self.exchange.abort(AbortReason::Refused(refusal.clone()));
            refusal.into()
        })
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { body, exchange, .. } = self;
        if let Poll::Ready(refusal) = exchange.poll_aborted(cx) {
            return Poll::Ready(Some(Err(refusal)));
        }
        if exchange.is_queue_full() {
            return Poll::Pending;
        }
        let Some(frame) = ready!(Pin::new(body).poll_frame(cx)) else {
            exchange.complete();
            return Poll::Ready(None);
        };
        // A new error, since hyper would forward the origin's reset code, even NO_ERROR.
        let mut frame = frame.map_err(|error| exchange.response_refusal(error))?;
        if let Some(trailers) = frame.trailers_mut() {
            exchange.strip_response(trailers);
            exchange.complete();
        } else if let Some(data) = frame.data_mut() {
            if self.is_queued {
                let size = data.len() + FRAME_OVERHEAD;
                exchange.enqueue(size);
                hold_until_written(data, QueuedFrame(exchange.clone(), size));
            }
            exchange.count_received(data);
            self.complete_if_ended();
        }
        Poll::Ready(Some(Ok(frame)))
    }
}

/// Keeps its request counted against the sandbox's quota until the frame is written.
struct QueuedFrame(Arc<Exchange>, usize);

impl Drop for QueuedFrame {
    fn drop(&mut self) {
        self.0.dequeue(self.1);
    }
}

/// Ties `guard` to `bytes`, so that it is dropped with the last of them.
pub fn hold_until_written(bytes: &mut Bytes, guard: impl Send + 'static) {
    *bytes = Bytes::from_owner(GuardedBytes(mem::take(bytes), guard));
}

struct GuardedBytes<G>(Bytes, G);

impl<G> AsRef<[u8]> for GuardedBytes<G> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
