//! Sends a request's body as the origin's window allows.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use h2::{Reason, SendStream};
use http_body::Body as _;
use tokio_util::task::AbortOnDropHandle;

use super::{Http2Connection, LateUpload};
use crate::common::BoxError;
use crate::net::upstream::replay_body::ReplayBody;

pub struct Http2Upload {
    pub body: ReplayBody,
    /// `None` once all is sent, or the origin wants no more.
    stream: Option<OpenSendStream>,
    /// Data that is waiting for flow-control window.
    unsent: Bytes,
}

/// Resets the stream when dropped, so that a partial body never looks complete. The code is
/// INTERNAL_ERROR, since some servers take CANCEL for the end of the body.
struct OpenSendStream {
    stream: SendStream<Bytes>,
    connection: Arc<Http2Connection>,
    is_stalled: bool,
    is_finished: bool,
}

/// The stream has closed. The response future reports why.
struct StreamClosed;

impl Http2Upload {
    pub fn new(
        body: ReplayBody,
        stream: SendStream<Bytes>,
        connection: &Arc<Http2Connection>,
    ) -> Self {
        let open = || OpenSendStream {
            stream,
            connection: connection.clone(),
            is_stalled: false,
            is_finished: false,
        };
        Self {
            stream: (!body.is_end_stream()).then(open),
            body,
            unsent: Bytes::new(),
        }
    }

    /// Fails only if the body does.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        while let Some(open) = &mut self.stream {
            let is_finished = if open.stream.poll_reset(cx).is_ready() {
                true
            } else if !self.unsent.is_empty() {
                let is_last = self.body.is_end_stream();
                let sent = ready!(open.poll_send(cx, &mut self.unsent, is_last));
                sent.is_err() || is_last && self.unsent.is_empty()
            } else {
                let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
                match frame.map(|frame| frame.into_data()) {
                    Some(Ok(data)) => {
                        self.unsent = data;
                        false
                    }
                    end => {
                        let _ = match end.and_then(|frame| frame.err()?.into_trailers().ok()) {
                            Some(trailers) => open.stream.send_trailers(trailers),
                            None => open.stream.send_data(Bytes::new(), true),
                        };
                        true
                    }
                }
            };
            if is_finished {
                open.is_finished = true;
                (self.stream, self.unsent) = (None, Bytes::new());
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Moves the rest of the upload to a task, once the response has begun.
    pub fn spawn_rest(mut self) -> Option<LateUpload> {
        self.stream.as_ref()?;
        self.body.stop_buffering();
        let rest = async move {
            let _ = poll_fn(|cx| self.poll(cx)).await;
        };
        Some(AbortOnDropHandle::new(tokio::spawn(rest)))
    }
}

impl OpenSendStream {
    /// Sends as much of `data` as there is room for.
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut Bytes,
        is_last: bool,
    ) -> Poll<Result<(), StreamClosed>> {
        let batch = self.connection.buffers.batch();
        self.stream.reserve_capacity(data.len().min(batch));
        while self.stream.capacity() == 0 {
            let Poll::Ready(more) = self.stream.poll_capacity(cx) else {
                self.is_stalled = true;
                (self.connection.stalled_since.lock()).get_or_insert_with(Instant::now);
                return Poll::Pending;
            };
            more.and_then(Result::ok).ok_or(StreamClosed)?;
        }
        self.resume();
        let piece = data.split_to(data.len().min(self.stream.capacity()));
        let sent = self.stream.send_data(piece, is_last && data.is_empty());
        Poll::Ready(sent.map_err(|_| StreamClosed))
    }

    fn resume(&mut self) {
        if mem::take(&mut self.is_stalled) {
            *self.connection.stalled_since.lock() = None;
        }
    }
}

impl Drop for OpenSendStream {
    fn drop(&mut self) {
        self.resume();
        if !self.is_finished {
            self.connection.had_reset.store(true, Relaxed);
            self.stream.send_reset(Reason::INTERNAL_ERROR);
        }
    }
}
