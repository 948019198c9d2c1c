//! Buffers request bodies in memory, under one cap for the whole gateway. Memory is charged as it
//! is allocated, not as a client announces it, and is released when the last of the bytes has been
//! sent or dropped.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;

use super::budget::{BodyBudget, MEMORY, Reservation};
use super::{BODY_LIMIT, Body, BoxError, PollFrame, too_large};
use crate::common::Refusal;

/// For bodies above the default limit, which only a raised `max_body` admits. Its cap grows to
/// twice the largest limit, so that one such body fits in a sandbox's quota.
static OVERSIZED: BodyBudget = BodyBudget::new(256 << 20);
/// No connection yields a frame this large, so such a frame is a body that is already buffered.
const ALREADY_BUFFERED: usize = 4 << 20;

/// Reads all of a body, which may be `limit` bytes long. `owner` is the sandbox's id.
pub async fn read(body: Body, limit: usize, owner: &str) -> Result<Buffered, Refusal> {
    read_again(body, &[], limit, owner).await
}

/// The same. A body that only replays `earlier`, the bytes of an earlier read, is not copied.
pub async fn read_again(
    body: Body,
    earlier: &[u8],
    limit: usize,
    owner: &str,
) -> Result<Buffered, Refusal> {
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(limit));
    }
    OVERSIZED.raise_cap(limit.saturating_mul(2));
    fill(
        ChargedBuffer::new(&MEMORY, owner),
        body,
        earlier,
        limit,
        |_| false,
    )
    .await
}

/// Reads until `enough` accepts the bytes so far. The rest of the body streams, with no limit.
pub async fn read_until(
    body: Body,
    limit: usize,
    owner: &str,
    enough: impl FnMut(&[u8]) -> bool,
) -> Result<Buffered, Refusal> {
    OVERSIZED.raise_cap(limit.saturating_mul(2));
    fill(ChargedBuffer::new(&MEMORY, owner), body, &[], limit, enough).await
}

async fn fill(
    mut buffer: ChargedBuffer,
    mut body: Body,
    earlier: &[u8],
    limit: usize,
    mut enough: impl FnMut(&[u8]) -> bool,
) -> Result<Buffered, Refusal> {
    let announced = body.size_hint().upper().unwrap_or(u64::MAX);
    let max_capacity = announced.min(limit as u64) as usize;
    let (mut next, mut rest) = (None, None);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(read_error)?;
        let mut data = match frame.into_data() {
            Ok(data) => data,
            Err(trailers) => {
                next = Some(trailers);
                break;
            }
        };
        let is_charged = data.len() >= ALREADY_BUFFERED || std::ptr::eq(&*data, earlier);
        if buffer.bytes.is_empty() && is_charged && data.len() <= limit && body.is_end_stream() {
            return Ok(Buffered {
                budget: buffer.charged.budget,
                owner: buffer.charged.owner.clone(),
                bytes: data,
                next: None,
                rest: None,
            });
        }
        let fitting = data.split_to(data.len().min(limit - buffer.bytes.len()));
        buffer.extend(&fitting, max_capacity)?;
        if enough(&buffer.bytes) {
            next = (!data.is_empty()).then(|| Frame::data(data));
            rest = (!body.is_end_stream()).then_some(body);
            break;
        }
        if !data.is_empty() {
            return Err(too_large(limit));
        }
    }
    Ok(Buffered {
        budget: buffer.charged.budget,
        owner: buffer.charged.owner.clone(),
        bytes: Bytes::from_owner(buffer),
        next,
        rest,
    })
}

pub fn read_error(error: BoxError) -> Refusal {
    match error.downcast::<Refusal>() {
        Ok(refusal) => *refusal,
        Err(_) => Refusal::UnreadableBody("its body broke off".into()),
    }
}

/// The buffered bytes. As a body it replays them, then streams whatever was left unread.
pub struct Buffered {
    budget: &'static BodyBudget,
    owner: Box<str>,
    bytes: Bytes,
    next: Option<Frame<Bytes>>,
    rest: Option<Body>,
}

impl Buffered {
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Replaces a fully read body with uncompressed `bytes`, and updates `headers` to match.
    pub fn replace(&mut self, bytes: Vec<u8>, headers: &mut HeaderMap) -> Result<(), Refusal> {
        let mut buffer = ChargedBuffer::new(self.budget, &self.owner);
        // A sandbox's quota fits only one oversized body, so its replacement is not charged.
        if self.bytes.len() <= BODY_LIMIT {
            buffer.charged.grow(bytes.capacity())?;
        }
        buffer.bytes = bytes;
        self.bytes = Bytes::from_owner(buffer);
        headers.remove(CONTENT_ENCODING);
        for checksum in ["content-md5", "digest", "content-digest", "repr-digest"] {
            headers.remove(checksum);
        }
        if headers.contains_key(CONTENT_LENGTH) {
            headers.insert(CONTENT_LENGTH, self.bytes.len().into());
        }
        Ok(())
    }

    pub fn into_body(self) -> Body {
        Body::new(self)
    }
}

impl http_body::Body for Buffered {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        if !self.bytes.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.bytes)))));
        }
        match (self.next.take(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (next, _) => Poll::Ready(next.map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.bytes.is_empty()
            && self.next.is_none()
            && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let next = self.next.as_ref().map(|frame| frame.data_ref());
        let rest = (self.rest.as_ref()).map_or(Some(0), |rest| rest.size_hint().exact());
        match (next, rest) {
            // HTTP/1.1 cannot send trailers with a body of known length.
            (Some(None), _) | (_, None) => SizeHint::new(),
            (next, Some(rest)) => {
                let here = self.bytes.len() + next.flatten().map_or(0, Bytes::len);
                SizeHint::with_exact(rest.saturating_add(here as u64))
            }
        }
    }
}

/// Bytes that are charged to a budget until they are dropped.
struct ChargedBuffer {
    bytes: Vec<u8>,
    charged: Reservation,
}

impl ChargedBuffer {
    fn new(budget: &'static BodyBudget, owner: &str) -> Self {
        Self {
            bytes: Vec::new(),
            charged: budget.reserve(owner),
        }
    }

    /// Grows by doubling, but not past `max_capacity`.
    fn extend(&mut self, more: &[u8], max_capacity: usize) -> Result<(), Refusal> {
        let needed = self.bytes.len() + more.len();
        if needed > self.charged.size() {
            let capacity = (self.charged.size() * 2).min(max_capacity).max(needed);
            if capacity > BODY_LIMIT && !std::ptr::eq(self.charged.budget, &OVERSIZED) {
                let mut moved = Self::new(&OVERSIZED, &self.charged.owner);
                moved.bytes = std::mem::take(&mut self.bytes);
                *self = moved;
            }
            self.charged.grow(capacity - self.charged.size())?;
            (self.bytes.try_reserve_exact(capacity - self.bytes.len()))
                .map_err(|_| Refusal::Overloaded("it has no memory for so large a body".into()))?;
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for ChargedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::{Full, StreamBody};

    use super::*;

    fn chunked(pieces: &[&'static str], trailers: Option<HeaderMap>) -> Body {
        let data = pieces.iter().map(|piece| Frame::data(Bytes::from(*piece)));
        let frames: Vec<_> = data.chain(trailers.map(Frame::trailers)).map(Ok).collect();
        Body::new(StreamBody::new(stream::iter(frames)))
    }

    fn sized(bytes: &'static str) -> Body {
        Body::new(Full::from(bytes).map_err(Into::into))
    }

    #[tokio::test]
    async fn the_bytes_and_trailers_are_replayed() {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
        let body = chunked(&["ab", "", "cd"], Some(trailers.clone()));
        let buffered = read(body, 4, "a").await.unwrap();
        assert_eq!(buffered.bytes(), "abcd");
        assert_eq!(buffered.size_hint().exact(), None);
        let sent = buffered.into_body().collect().await.unwrap();
        assert_eq!(sent.trailers(), Some(&trailers));
        assert_eq!(sent.to_bytes(), "abcd");
    }

    #[tokio::test]
    async fn a_byte_past_the_limit_is_refused() {
        for body in [sized("abcde"), chunked(&["abcd", "e"], None)] {
            assert_eq!(read(body, 4, "a").await.err(), Some(too_large(4)));
        }
    }

    #[tokio::test]
    async fn what_follows_enough_streams_past_the_limit() {
        for body in [sized("abcdefg"), chunked(&["a", "bcde", "fg"], None)] {
            let length = body.size_hint().exact();
            let buffered = read_until(body, 3, "a", |bytes| bytes.len() > 1).await;
            let buffered = buffered.unwrap();
            assert_eq!(buffered.bytes(), "abc");
            assert_eq!(buffered.size_hint().exact(), length);
            assert_eq!(buffered.collect().await.unwrap().to_bytes(), "abcdefg");
        }
    }

    #[tokio::test]
    async fn an_owner_gets_half_of_what_is_left_until_its_bytes_are_gone() {
        static BUDGET: BodyBudget = BodyBudget::new(8);
        let read = |owner, body| {
            fill(
                ChargedBuffer::new(&BUDGET, owner),
                sized(body),
                &[],
                9,
                |_| false,
            )
        };
        let sent = read("a", "abcd").await.unwrap().frame().await;
        assert_eq!(read("a", "a").await.err().unwrap().code(), "overloaded");
        assert_eq!(read("b", "abc").await.err().unwrap().code(), "overloaded");
        let second = read("b", "ab").await.unwrap();
        let third = read("c", "a").await.unwrap();
        drop((sent, second, third));
        assert!(read("a", "abcd").await.is_ok());
        assert_eq!(["a", "b", "c"].map(|it| BUDGET.held_by(it)), [None; 3]);
    }

    #[tokio::test]
    async fn an_oversized_body_leaves_the_usual_quota_free_and_is_not_buffered_twice() {
        let large = Bytes::from(vec![0; BODY_LIMIT + 1]);
        let pieces = [Bytes::from("a"), large].map(|piece| Ok(Frame::data(piece)));
        let body = Body::new(StreamBody::new(stream::iter(pieces)));
        let first = read(body, 1 << 30, "large").await.unwrap();
        let bytes = first.bytes().clone();
        let again = read(first.into_body(), 1 << 30, "large").await.unwrap();
        assert_eq!(again.bytes().as_ptr(), bytes.as_ptr());
        assert_eq!(MEMORY.held_by("large"), None);
        assert_eq!(OVERSIZED.held_by("large"), Some(BODY_LIMIT + 2));
    }

    #[tokio::test]
    async fn only_the_very_bytes_of_an_earlier_read_are_not_copied() {
        let first = read(sized("abc"), 9, "again").await.unwrap();
        let earlier = first.bytes().clone();
        let again = read_again(first.into_body(), &earlier, 9, "again").await;
        let again = again.unwrap();
        assert_eq!(again.bytes().as_ptr(), earlier.as_ptr());
        assert_eq!(MEMORY.held_by("again"), Some(3));
        let _other = read_again(sized("abc"), &earlier, 9, "again").await;
        assert_eq!(MEMORY.held_by("again"), Some(6));
        let tighter = read_again(again.into_body(), &earlier, 2, "again").await;
        assert_eq!(tighter.err(), Some(too_large(2)));
    }

    #[tokio::test]
    async fn a_replacement_corrects_the_headers() {
        let mut headers =
            HeaderMap::from_iter([(CONTENT_LENGTH, 2.into()), (CONTENT_ENCODING, 0.into())]);
        let mut buffered = read(sized("ab"), 4, "a").await.unwrap();
        buffered.replace("abc".into(), &mut headers).unwrap();
        assert_eq!(headers, HeaderMap::from_iter([(CONTENT_LENGTH, 3.into())]));
        assert_eq!(buffered.collect().await.unwrap().to_bytes(), "abc");
    }
}
