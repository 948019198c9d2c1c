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

use super::{Connection, LateUpload};
use crate::common::body::{BoxError, Polled};
use crate::common::message::stated_length;

pub struct Reply {
    stream: RecvStream,
    /// The remaining Content-Length, which h2 enforces.
    left: Option<u64>,
    connection: Arc<Connection>,
    /// Aborted if the response is dropped unfinished.
    upload: Option<AbortHandle>,
}

impl Reply {
    pub(super) fn of(
        reply: Response<RecvStream>,
        answers_head: bool,
        connection: &Arc<Connection>,
        upload: Option<&LateUpload>,
    ) -> Response<Self> {
        let left = match reply.body().is_end_stream() || answers_head {
            true => Some(0),
            false => stated_length(reply.headers()),
        };
        reply.map(|stream| Self {
            stream,
            left,
            connection: connection.clone(),
            upload: upload.map(LateUpload::abort_handle),
        })
    }
}

impl http_body::Body for Reply {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if let Some(data) = ready!(self.stream.poll_data(cx)).transpose()? {
            let _ = self.stream.flow_control().release_capacity(data.len());
            self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let trailers = ready!(self.stream.poll_trailers(cx))?;
        Poll::Ready(trailers.map(Frame::trailers).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if self.left != Some(0) && !self.stream.is_end_stream() {
            self.connection.had_reset.store(true, Relaxed);
            self.upload.iter().for_each(AbortHandle::abort);
        }
    }
}
