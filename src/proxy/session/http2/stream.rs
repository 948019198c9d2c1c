//! One request on a client's HTTP/2 connection, from its headers to the end of its response.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::header::{CONTENT_LENGTH, DATE, EXPECT};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tokio::time::timeout;

use super::memory::{STREAM_OVERHEAD, response_size};
use super::{Session, request_fields};
use crate::common::BoxError;
use crate::common::body::PollFrame;
use crate::common::headers::{content_length, has_token};
use crate::net::upstream::poll_received;
use crate::proxy::headers::MalformedRequest;
use crate::proxy::pipeline::{self, InterimResponses, Masked};
use crate::proxy::quota::MemoryKind;
use crate::proxy::session::{LINGER_IDLE, boxed, git};

pub async fn serve(
    session: Arc<Session>,
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) {
    if git::can_retry_over_http1(&request) {
        return respond.send_reset(Reason::HTTP_1_1_REQUIRED);
    }
    if let Some(refusal) = request_fields::refusal(request.headers()) {
        request.extensions_mut().insert(MalformedRequest(refusal));
    } else if has_token(request.headers(), &EXPECT, "100-continue") {
        let mut response = Response::new(());
        *response.status_mut() = StatusCode::CONTINUE;
        let _ = respond.send_informational(response);
    }
    let Session { client, scope, .. } = &*session;
    let is_head = request.method() == Method::HEAD;
    let mut response = {
        let remaining = content_length(request.headers());
        let request = request.map(|stream| {
            boxed(RequestBody {
                stream: Some(stream),
                remaining,
            })
        });
        let interim = InterimResponses::default();
        let mut handling = pin!(pipeline::request(client, scope, request, &interim));
        let handled = poll_fn(|cx| {
            let handled = handling.as_mut().poll(cx);
            for response in interim.take() {
                (session.queued).fetch_add(response_size(response.headers()), Relaxed);
                let _ = respond.send_informational(response);
            }
            match handled {
                Poll::Ready(response) => Poll::Ready(Some(response)),
                Poll::Pending => respond.poll_reset(cx).map(|_| None),
            }
        });
        let Some(response) = handled.await else {
            return;
        };
        response
    };
    (session.queued).fetch_add(response_size(response.headers()), Relaxed);
    let prepared = response.body_mut().prepare_for_http2(is_head, |length| {
        let mut charge = client.charge(MemoryKind::UnreadResponses);
        charge.set(length + STREAM_OVERHEAD).map(|()| charge)
    });
    if prepared.is_err() {
        return client.abort();
    }
    if send_response(&mut respond, response).await.is_err() {
        respond.send_reset(Reason::INTERNAL_ERROR);
    }
}

/// The only place that writes a response on HTTP/2.
async fn send_response(
    respond: &mut SendResponse<Bytes>,
    response: Response<Masked>,
) -> Result<(), BoxError> {
    let (mut head, mut body) = response.into_parts();
    if !head.headers.contains_key(DATE) {
        let now = httpdate::fmt_http_date(SystemTime::now());
        head.headers.insert(DATE, HeaderValue::try_from(now)?);
    }
    let is_empty = body.is_end_stream();
    if let Some(length) = body.size_hint().exact().filter(|_| !is_empty) {
        (head.headers.entry(CONTENT_LENGTH)).or_insert_with(|| length.into());
    }
    let mut stream = respond.send_response(Response::from_parts(head, ()), is_empty)?;
    if !is_empty {
        let mut unsent = None;
        poll_fn(|cx| poll_send_body(cx, &mut stream, &mut body, &mut unsent)).await?;
    }
    Ok(())
}

/// Asks for window only with data in hand, so that a quiet stream takes none from the others.
fn poll_send_body(
    cx: &mut Context<'_>,
    stream: &mut SendStream<Bytes>,
    body: &mut Masked,
    unsent: &mut Option<Bytes>,
) -> Poll<Result<(), BoxError>> {
    loop {
        if stream.poll_reset(cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        while unsent.is_some() && stream.capacity() == 0 {
            ready!(stream.poll_capacity(cx)).ok_or("the stream has closed")??;
        }
        if let Some(data) = unsent.take() {
            let is_last = body.is_end_stream();
            stream.send_data(data, is_last)?;
            if is_last {
                return Poll::Ready(Ok(()));
            }
        }
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
        match frame.map(Frame::into_data) {
            Some(Ok(data)) if data.is_empty() => {}
            Some(Ok(data)) => {
                stream.reserve_capacity(1);
                *unsent = Some(data);
            }
            end => {
                stream.reserve_capacity(0);
                match end.and_then(|frame| frame.err()?.into_trailers().ok()) {
                    Some(trailers) => stream.send_trailers(trailers)?,
                    None => stream.send_data(Bytes::new(), true)?,
                }
                return Poll::Ready(Ok(()));
            }
        }
    }
}

/// Its flow-control window opens only as it is read.
struct RequestBody {
    /// Present until it is dropped.
    stream: Option<RecvStream>,
    /// The remaining Content-Length, which h2 enforces.
    remaining: Option<u64>,
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let Self { stream, remaining } = &mut *self;
        (stream.as_mut()).map_or(Poll::Ready(None), |stream| {
            poll_received(cx, stream, remaining)
        })
    }

    fn is_end_stream(&self) -> bool {
        self.stream.as_ref().is_none_or(RecvStream::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        (self.remaining).map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

/// h2 resets a stream whose body is still coming when its response ends. curl then reports the reset
/// and not the response, so a body that is on its way gets a moment to arrive.
impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut stream) = self.stream.take().filter(|it| !it.is_end_stream()) {
            tokio::spawn(timeout(LINGER_IDLE, async move {
                while let Some(Ok(data)) = stream.data().await {
                    let _ = stream.flow_control().release_capacity(data.len());
                }
            }));
        }
    }
}
