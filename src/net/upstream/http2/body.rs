//! The body of an HTTP/2 response. Its flow-control window opens only as it is read.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::RecvStream;
use http::Response;
use http_body::{Frame, SizeHint};
use tokio::task::AbortHandle;

use super::{Http2Connection, LateUpload};
use crate::common::BoxError;
use crate::common::body::PollFrame;
use crate::common::headers::content_length;

pub struct Http2Body {
    stream: RecvStream,
    /// The remaining Content-Length, which h2 enforces.
    remaining: Option<u64>,
    connection: Arc<Http2Connection>,
    /// Aborted if the response is dropped unfinished.
    upload: Option<AbortHandle>,
}

impl Http2Body {
    pub(super) fn wrap(
        response: Response<RecvStream>,
        answers_head: bool,
        connection: &Arc<Http2Connection>,
        upload: Option<&LateUpload>,
    ) -> Response<Self> {
        let remaining = match response.body().is_end_stream() || answers_head {
            true => Some(0),
            false => content_length(response.headers()),
        };
        response.map(|stream| Self {
            stream,
            remaining,
            connection: connection.clone(),
            upload: upload.map(LateUpload::abort_handle),
        })
    }
}

impl http_body::Body for Http2Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let Self {
            stream, remaining, ..
        } = &mut *self;
        poll_received(cx, stream, remaining)
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining
            .map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

/// Takes the next frame, opens the window by its size, and counts it against `remaining`.
pub fn poll_received(
    cx: &mut Context<'_>,
    stream: &mut RecvStream,
    remaining: &mut Option<u64>,
) -> PollFrame {
    if let Some(data) = ready!(stream.poll_data(cx)).transpose()? {
        let _ = stream.flow_control().release_capacity(data.len());
        *remaining = remaining.map(|it| it.saturating_sub(data.len() as u64));
        return Poll::Ready(Some(Ok(Frame::data(data))));
    }
    let trailers = ready!(stream.poll_trailers(cx))?;
    Poll::Ready(trailers.map(Frame::trailers).map(Ok))
}

impl Drop for Http2Body {
    fn drop(&mut self) {
        if self.remaining != Some(0) && !self.stream.is_end_stream() {
            self.connection.had_reset.store(true, Relaxed);
            self.upload.iter().for_each(AbortHandle::abort);
        }
    }
}
