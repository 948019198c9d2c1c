//! The masked response body that the client receives.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::compressed::Compressed;
use super::plain::Plain;
use super::{Error, Hits, Masker, count};
use crate::common::body::BoxError;

pub struct Masked<B> {
    inner: B,
    /// Absent if the host has no secrets.
    guard: Option<Box<Guard>>,
}

pub(super) struct Guard {
    masker: Masker,
    hits: Hits,
    filter: Filter,
    /// The bytes remaining in a body of known length.
    expected: Option<u64>,
    /// Bytes read from the origin and not yet yielded.
    owed: u64,
    trailers: Option<HeaderMap>,
    origin: Origin,
}

pub(super) enum Filter {
    Plain(Plain),
    Compressed(Box<Compressed>),
    /// A whole body that has been searched already.
    Searched(Bytes),
}

#[derive(PartialEq)]
enum Origin {
    Open,
    Ended,
    Failed,
}

impl<B> Masked<B> {
    pub(super) fn new(inner: B, guard: Option<Guard>) -> Self {
        Self {
            inner,
            guard: guard.map(Box::new),
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { inner, guard } = self.get_mut();
        let Some(guard) = guard else {
            return Pin::new(inner).poll_frame(cx).map_err(Error::body);
        };
        let next = ready!(guard.poll_next(inner, cx));
        if let Err(error) = &next {
            count(&guard.hits, matches!(error, Error::Echo).into());
            guard.origin = Origin::Failed;
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        let Some(guard) = &self.guard else {
            return self.inner.is_end_stream();
        };
        let ended = match guard.origin {
            Origin::Open => self.inner.is_end_stream(),
            Origin::Ended => true,
            Origin::Failed => false,
        };
        ended && guard.owed == 0 && guard.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(guard) = &self.guard else {
            return self.inner.size_hint();
        };
        let to_come = match guard.origin {
            Origin::Open => self.inner.size_hint(),
            // Given an exact size, HTTP/1 would use no chunks and so lose the trailers.
            Origin::Ended if guard.trailers.is_none() => SizeHint::with_exact(0),
            Origin::Ended | Origin::Failed => SizeHint::new(),
        };
        let mut hint = SizeHint::new();
        hint.set_lower(to_come.lower().saturating_add(guard.owed));
        if let Some(upper) = to_come.upper() {
            hint.set_upper(upper.saturating_add(guard.owed));
        }
        hint
    }
}

impl Guard {
    pub fn new(masker: Masker, hits: Hits, filter: Filter, expected: Option<u64>) -> Self {
        let owed = match &filter {
            Filter::Searched(body) => body.len() as u64,
            Filter::Plain(_) | Filter::Compressed(_) => 0,
        };
        Self {
            masker,
            hits,
            filter,
            expected,
            owed,
            trailers: None,
            origin: Origin::Open,
        }
    }

    fn poll_next<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
        &mut self,
        inner: &mut B,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        if self.origin == Origin::Failed {
            return Poll::Ready(Err(Error::Unreadable("it has already failed")));
        }
        loop {
            let piece = match &mut self.filter {
                Filter::Plain(plain) => plain.pop(),
                Filter::Searched(body) => {
                    Some(std::mem::take(body)).filter(|body| !body.is_empty())
                }
                Filter::Compressed(compressed) => match compressed.pop() {
                    Some(piece) => Some(piece),
                    None if compressed.work()? => compressed.pop(),
                    None => {
                        cx.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                },
            };
            if let Some(piece) = piece {
                self.owed -= piece.len() as u64;
                return Poll::Ready(Ok(Some(Frame::data(piece))));
            }
            if self.origin == Origin::Ended {
                return Poll::Ready(Ok(self.trailers.take().map(Frame::trailers)));
            }
            let frame = ready!(Pin::new(&mut *inner).poll_frame(cx)).transpose();
            match frame.map_err(Error::body)?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.push(chunk, inner.is_end_stream())?,
                end => {
                    self.push(Bytes::new(), true)?;
                    self.end(end.and_then(|frame| frame.err()?.into_trailers().ok()));
                }
            }
        }
    }

    pub fn push(&mut self, chunk: Bytes, last: bool) -> Result<(), Error> {
        let length = chunk.len() as u64;
        self.owed += length;
        self.expected = self
            .expected
            .and_then(|expected| expected.checked_sub(length));
        let last = last || self.expected == Some(0);
        match &mut self.filter {
            Filter::Plain(plain) => plain.push(chunk, last, &self.hits)?,
            Filter::Compressed(compressed) => compressed.push(chunk, last),
            Filter::Searched(_) => return Err(Error::Unreadable("it goes on after its end")),
        }
        Ok(())
    }

    pub fn end(&mut self, mut trailers: Option<HeaderMap>) {
        if let Some(trailers) = &mut trailers {
            self.masker.fields(trailers, &self.hits);
        }
        self.trailers = trailers;
        self.origin = Origin::Ended;
    }
}
