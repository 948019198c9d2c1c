//! Decodes an incoming body. It reads from the connection only when it is polled.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::Error;
use super::buffered_stream::{Inbound, Shared, Wire};
use super::framing::Framing;
use super::parse;
use crate::common::body::{BoxError, Polled};

const MAX_CHUNK_LINE: usize = 4 * 1024;
const MAX_TRAILERS: usize = 16 * 1024;

pub struct Body(Source);

enum Source {
    /// The rest of the body. It no longer holds the connection, so it cannot read the next message.
    Here(Bytes),
    Wire(Shared, Next),
    Failed,
}

/// What the decoder expects next.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Bytes(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Nothing,
}

impl Body {
    /// `io` is the locked content of `shared`, positioned just after the headers.
    pub(super) fn new(shared: &Shared, wire: &mut Wire, framing: Framing) -> Self {
        let next = match framing {
            Framing::Length(length) if length <= wire.unread.len() as u64 => {
                return Self(Source::Here(wire.take(length)));
            }
            Framing::Length(length) => Next::Bytes(length),
            Framing::Chunked => Next::ChunkSize,
            Framing::UntilClose => Next::UntilClose,
        };
        wire.inbound = Inbound::Reading;
        Self(Source::Wire(shared.clone(), next))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let (mut wire, next) = match &mut self.0 {
            Source::Here(bytes) if bytes.is_empty() => return Poll::Ready(None),
            Source::Here(bytes) => return Poll::Ready(Some(Ok(Frame::data(mem::take(bytes))))),
            Source::Failed => return Poll::Ready(Some(Err(Error::Closed.into()))),
            Source::Wire(shared, next) => (shared.lock(), next),
        };
        let Poll::Ready(frame) = next.poll(&mut wire, cx) else {
            wire.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let (inbound, source) = match (&frame, *next) {
            (Err(_), _) => (Inbound::Abandoned(None), Source::Failed),
            (Ok(_), Next::Nothing) => (Inbound::Read, Source::Here(Bytes::new())),
            (Ok(_), _) => return Poll::Ready(frame.map_err(Into::into).transpose()),
        };
        settle(&mut wire, inbound);
        drop(wire);
        self.0 = source;
        Poll::Ready(frame.map_err(Into::into).transpose())
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.0, Source::Here(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Here(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Wire(_, Next::Bytes(left)) => SizeHint::with_exact(*left),
            Source::Wire(..) | Source::Failed => SizeHint::new(),
        }
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        if let Source::Wire(shared, _) = &self.0 {
            let left = http_body::Body::size_hint(self).exact();
            settle(&mut shared.lock(), Inbound::Abandoned(left));
        }
    }
}

fn settle(wire: &mut Wire, inbound: Inbound) {
    (wire.inbound, wire.reader) = (inbound, None);
    if let Some(owner) = wire.owner.take() {
        owner.wake();
    }
}

impl Next {
    fn poll(
        &mut self,
        wire: &mut Wire,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        if wire.invitation.is_some() {
            ready!(wire.poll_invite(cx))?;
        }
        loop {
            *self = match *self {
                Self::Nothing => return Poll::Ready(Ok(None)),
                Self::Bytes(_) | Self::Chunk(_) if wire.unread.is_empty() => {
                    ready!(wire.poll_more(cx))?;
                    continue;
                }
                Self::UntilClose if wire.unread.is_empty() => match ready!(wire.poll_fill(cx))? {
                    true => continue,
                    false => Self::Nothing,
                },
                Self::Bytes(_) | Self::Chunk(_) | Self::UntilClose => {
                    return Poll::Ready(Ok(Some(Frame::data(self.take(wire)))));
                }
                Self::ChunkSize => {
                    match ready!(wire.poll_parse(cx, MAX_CHUNK_LINE, parse::chunk_size))? {
                        0 => Self::Trailers,
                        size => Self::Chunk(size),
                    }
                }
                Self::ChunkEnd => {
                    ready!(wire.poll_parse(cx, 2, parse::chunk_end))?;
                    Self::ChunkSize
                }
                Self::Trailers => {
                    let trailers = ready!(wire.poll_parse(cx, MAX_TRAILERS, parse::trailers))?;
                    *self = Self::Nothing;
                    let frame = (!trailers.is_empty()).then(|| Frame::trailers(trailers));
                    return Poll::Ready(Ok(frame));
                }
            }
        }
    }

    fn take(&mut self, wire: &mut Wire) -> Bytes {
        let (left, then) = match self {
            Self::Bytes(left) => (left, Self::Nothing),
            Self::Chunk(left) => (left, Self::ChunkEnd),
            _ => return wire.take(u64::MAX),
        };
        let data = wire.take(*left);
        *left -= data.len() as u64;
        if *left == 0 {
            *self = then;
        }
        data
    }
}
