//! The masked response body that the client receives.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::compressed_scanner::CompressedScanner;
use super::scanner::{SecretScanner, merge, overwrite};
use super::{EchoCounter, Masker, ScanError, count_echoes};
use crate::common::BoxError;
use crate::scan::framing::MessageFraming;
use crate::scan::queue::HoldbackQueue;

pub struct MaskedBody<B> {
    inner: B,
    /// Absent if the host has no secrets.
    masking: Option<Box<BodyMasker>>,
}

pub(super) struct BodyMasker {
    masker: Masker,
    hits: EchoCounter,
    filter: BodyFilter,
    /// The bytes remaining in a body of known length.
    remaining: Option<u64>,
    /// Bytes read from the origin and not yet yielded.
    buffered: u64,
    trailers: Option<HeaderMap>,
    origin: OriginState,
}

pub(super) enum BodyFilter {
    Plain(PlainMasker),
    Compressed(Box<CompressedScanner>),
    /// A whole body that has been searched already.
    Searched(Bytes),
}

#[derive(PartialEq)]
enum OriginState {
    Open,
    Ended,
    Failed,
}

impl<B> MaskedBody<B> {
    pub(super) fn new(inner: B, masking: Option<BodyMasker>) -> Self {
        let masking = masking.map(Box::new);
        Self { inner, masking }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for MaskedBody<B> {
    type Data = Bytes;
    type Error = ScanError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ScanError>>> {
        let Self { inner, masking } = self.get_mut();
        let Some(masking) = masking else {
            return Pin::new(inner).poll_frame(cx).map_err(ScanError::body);
        };
        let next = ready!(masking.poll_next(inner, cx));
        if let Err(error) = &next {
            count_echoes(&masking.hits, matches!(error, ScanError::Echo).into());
            masking.origin = OriginState::Failed;
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        let Some(masking) = &self.masking else {
            return self.inner.is_end_stream();
        };
        let ended = match masking.origin {
            OriginState::Open => self.inner.is_end_stream(),
            OriginState::Ended => true,
            OriginState::Failed => false,
        };
        ended && masking.buffered == 0 && masking.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(masking) = &self.masking else {
            return self.inner.size_hint();
        };
        let to_come = match masking.origin {
            OriginState::Open => self.inner.size_hint(),
            // Given an exact size, HTTP/1 would use no chunks and so lose the trailers.
            OriginState::Ended if masking.trailers.is_none() => SizeHint::with_exact(0),
            OriginState::Ended | OriginState::Failed => SizeHint::new(),
        };
        let mut hint = SizeHint::new();
        hint.set_lower(to_come.lower().saturating_add(masking.buffered));
        if let Some(upper) = to_come.upper() {
            hint.set_upper(upper.saturating_add(masking.buffered));
        }
        hint
    }
}

impl BodyMasker {
    pub fn new(masker: Masker, hits: EchoCounter, filter: BodyFilter, length: Option<u64>) -> Self {
        let buffered = match &filter {
            BodyFilter::Searched(body) => body.len() as u64,
            BodyFilter::Plain(_) | BodyFilter::Compressed(_) => 0,
        };
        Self {
            masker,
            hits,
            filter,
            remaining: length,
            buffered,
            trailers: None,
            origin: OriginState::Open,
        }
    }

    fn poll_next<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
        &mut self,
        inner: &mut B,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, ScanError>> {
        if self.origin == OriginState::Failed {
            return Poll::Ready(Err(ScanError::Unreadable("it has already failed")));
        }
        loop {
            let piece = match &mut self.filter {
                BodyFilter::Plain(plain) => plain.pop(),
                BodyFilter::Searched(body) => (!body.is_empty()).then(|| std::mem::take(body)),
                BodyFilter::Compressed(compressed) => match compressed.pop() {
                    Some(piece) => Some(piece),
                    None if compressed.work()? => compressed.pop(),
                    None => {
                        cx.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                },
            };
            if let Some(piece) = piece {
                self.buffered -= piece.len() as u64;
                return Poll::Ready(Ok(Some(Frame::data(piece))));
            }
            if self.origin == OriginState::Ended {
                return Poll::Ready(Ok(self.trailers.take().map(Frame::trailers)));
            }
            let frame = ready!(Pin::new(&mut *inner).poll_frame(cx)).transpose();
            match frame.map_err(ScanError::body)?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.push(chunk, inner.is_end_stream())?,
                end => {
                    self.push(Bytes::new(), true)?;
                    self.end(end.and_then(|frame| frame.err()?.into_trailers().ok()));
                }
            }
        }
    }

    pub fn push(&mut self, chunk: Bytes, last: bool) -> Result<(), ScanError> {
        let length = chunk.len() as u64;
        self.buffered += length;
        self.remaining = self.remaining.and_then(|bytes| bytes.checked_sub(length));
        let last = last || self.remaining == Some(0);
        match &mut self.filter {
            BodyFilter::Plain(plain) => plain.push(chunk, last, &self.hits)?,
            BodyFilter::Compressed(compressed) => compressed.push(chunk, last),
            BodyFilter::Searched(_) => {
                return Err(ScanError::Unreadable("it goes on after its end"));
            }
        }
        Ok(())
    }

    pub fn end(&mut self, mut trailers: Option<HeaderMap>) {
        if let Some(trailers) = &mut trailers {
            self.masker.mask_headers(trailers, &self.hits);
        }
        self.trailers = trailers;
        self.origin = OriginState::Ended;
    }
}

/// Masks a stream that is not compressed. Only pieces with a match are copied.
pub struct PlainMasker {
    scanner: SecretScanner,
    framing: MessageFraming,
    queue: HoldbackQueue,
    /// Matches in bytes that are still queued.
    spans: Vec<Range<u64>>,
}

impl PlainMasker {
    pub fn new(masker: Masker, framing: MessageFraming) -> Self {
        Self {
            scanner: SecretScanner::new(masker),
            framing,
            queue: HoldbackQueue::default(),
            spans: Vec::new(),
        }
    }

    pub fn push(&mut self, chunk: Bytes, last: bool, hits: &EchoCounter) -> Result<(), ScanError> {
        let start = self.scanner.seen();
        let message_end = self.framing.last_end(&chunk)?;
        let found = self.scanner.scan(&chunk, last);
        count_echoes(hits, found.count);
        if !found.spans.is_empty() {
            self.spans.extend(found.spans);
            merge(&mut self.spans);
        }
        self.queue.push(chunk);
        self.queue.release(self.scanner.clean_until());
        if let Some(end) = message_end {
            self.queue.release(start + end as u64);
        }
        Ok(())
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        let (start, piece) = self.queue.pop()?;
        let end = start + piece.len() as u64;
        if self.spans.first().is_none_or(|span| span.start >= end) {
            return Some(piece);
        }
        let mut copy = piece.to_vec();
        overwrite(&mut copy, start, &self.spans);
        self.spans.retain(|span| span.end > end);
        Some(copy.into())
    }
}
