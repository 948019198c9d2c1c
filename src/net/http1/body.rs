//! Decodes an incoming body. It reads from the connection only when it is polled.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::buffered_stream::{BufferedStream, InboundBodyState, SharedStream};
use super::framing::BodyFraming;
use super::{Http1Error, lenient, parse};
use crate::common::BoxError;
use crate::common::body::PollFrame;

const MAX_CHUNK_LINE: usize = 4 * 1024;
const MAX_TRAILERS: usize = 16 * 1024;

pub struct IncomingBody(BodySource);

enum BodySource {
    /// The rest of the body. It no longer holds the connection, so it cannot read the next message.
    Buffered(Bytes),
    Streaming(SharedStream, DecodeState),
    Failed,
}

/// What the decoder expects next.
#[derive(Clone, Copy, PartialEq)]
enum DecodeState {
    Length(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Done,
}

impl IncomingBody {
    /// `io` is the locked content of `shared`, positioned just after the headers.
    pub(super) fn new(
        shared: &SharedStream,
        io: &mut BufferedStream,
        framing: BodyFraming,
    ) -> Self {
        let next = match framing {
            BodyFraming::Length(length) if length <= io.unread.len() as u64 => {
                return Self(BodySource::Buffered(io.take(length)));
            }
            BodyFraming::Length(length) => DecodeState::Length(length),
            BodyFraming::Chunked => DecodeState::ChunkSize,
            BodyFraming::UntilClose => DecodeState::UntilClose,
        };
        io.inbound = InboundBodyState::Reading;
        Self(BodySource::Streaming(shared.clone(), next))
    }
}

impl http_body::Body for IncomingBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let (mut io, next) = match &mut self.0 {
            BodySource::Buffered(bytes) if bytes.is_empty() => return Poll::Ready(None),
            BodySource::Buffered(bytes) => {
                return Poll::Ready(Some(Ok(Frame::data(mem::take(bytes)))));
            }
            BodySource::Failed => return Poll::Ready(Some(Err(Http1Error::Closed.into()))),
            BodySource::Streaming(shared, next) => (shared.lock(), next),
        };
        let Poll::Ready(frame) = next.poll(&mut io, cx) else {
            io.body_waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let (inbound, source) = match (&frame, *next) {
            (Err(_), _) => (InboundBodyState::Abandoned(None), BodySource::Failed),
            (Ok(_), DecodeState::Done) => (
                InboundBodyState::Complete,
                BodySource::Buffered(Bytes::new()),
            ),
            (Ok(_), _) => return Poll::Ready(frame.map_err(Into::into).transpose()),
        };
        finish_reading(&mut io, inbound);
        drop(io);
        self.0 = source;
        Poll::Ready(frame.map_err(Into::into).transpose())
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.0, BodySource::Buffered(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            BodySource::Buffered(bytes) => SizeHint::with_exact(bytes.len() as u64),
            BodySource::Streaming(_, DecodeState::Length(remaining)) => {
                SizeHint::with_exact(*remaining)
            }
            BodySource::Streaming(..) | BodySource::Failed => SizeHint::new(),
        }
    }
}

impl Drop for IncomingBody {
    fn drop(&mut self) {
        if let BodySource::Streaming(shared, _) = &self.0 {
            let remaining = http_body::Body::size_hint(self).exact();
            finish_reading(&mut shared.lock(), InboundBodyState::Abandoned(remaining));
        }
    }
}

fn finish_reading(io: &mut BufferedStream, inbound: InboundBodyState) {
    (io.inbound, io.body_waker) = (inbound, None);
    if let Some(owner) = io.connection_waker.take() {
        owner.wake();
    }
}

impl DecodeState {
    fn poll(
        &mut self,
        io: &mut BufferedStream,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Http1Error>> {
        if io.pending_100_continue.is_some() {
            ready!(io.poll_write_100_continue(cx))?;
        }
        loop {
            *self = match *self {
                Self::Done => return Poll::Ready(Ok(None)),
                Self::Length(_) | Self::Chunk(_) if io.unread.is_empty() => {
                    ready!(io.poll_fill_or_fail(cx))?;
                    continue;
                }
                Self::UntilClose if io.unread.is_empty() => match ready!(io.poll_fill(cx))? {
                    true => continue,
                    false => Self::Done,
                },
                Self::Length(_) | Self::Chunk(_) | Self::UntilClose => {
                    return Poll::Ready(Ok(Some(Frame::data(self.take(io)))));
                }
                Self::ChunkSize => {
                    let (strict, lenient) = (parse::chunk_size, lenient::chunk_size);
                    match ready!(io.poll_parse_or(cx, MAX_CHUNK_LINE, strict, lenient))? {
                        0 => Self::Trailers,
                        size => Self::Chunk(size),
                    }
                }
                Self::ChunkEnd => {
                    ready!(io.poll_parse_or(cx, 2, parse::chunk_end, lenient::chunk_end))?;
                    Self::ChunkSize
                }
                Self::Trailers => {
                    let (strict, lenient) = (parse::trailers, lenient::trailers);
                    let trailers = ready!(io.poll_parse_or(cx, MAX_TRAILERS, strict, lenient))?;
                    *self = Self::Done;
                    let frame = (!trailers.is_empty()).then(|| Frame::trailers(trailers));
                    return Poll::Ready(Ok(frame));
                }
            }
        }
    }

    fn take(&mut self, io: &mut BufferedStream) -> Bytes {
        let (remaining, then) = match self {
            Self::Length(remaining) => (remaining, Self::Done),
            Self::Chunk(remaining) => (remaining, Self::ChunkEnd),
            _ => return io.take(u64::MAX),
        };
        let data = io.take(*remaining);
        *remaining -= data.len() as u64;
        if *remaining == 0 {
            *self = then;
        }
        data
    }
}
