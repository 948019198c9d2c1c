//! A request body that can be rewound, to retry a request that the origin did not process.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};

use super::requester::KeptBytes;
use crate::common::body::{Body, BoxError, Polled};
use crate::net::stream::BATCH;

/// An origin accepts at most its initial window of an unprocessed request, which is 1 MiB or less
/// in the common servers.
const MAX_KEPT: usize = 4 << 20;
/// A buffer up to this size is neither charged to the budget nor freed early.
const SMALL: usize = 4096;
const FRAME_OVERHEAD: usize = 64;
/// No single read is larger. A larger first frame is a fully buffered body, which stays in memory
/// anyway and is charged by its owner.
const MAX_READ: usize = 2 * BATCH;

#[derive(Default)]
pub struct Replay {
    rest: Body,
    kept: Option<Box<Kept>>,
    /// A frame was yielded without being buffered, so the body cannot be rewound.
    is_spent: bool,
}

struct Kept {
    frames: Vec<Frame<Bytes>>,
    /// How many of `frames` the current attempt has consumed.
    given: usize,
    size_hint: SizeHint,
    cost: usize,
    place: KeptBytes,
}

impl Replay {
    pub fn new(body: Body) -> Self {
        Self {
            rest: body,
            ..Self::default()
        }
    }

    /// Starts to buffer the frames that are yielded, while the budget allows.
    pub fn keep(&mut self, place: impl FnOnce() -> KeptBytes) {
        if self.kept.is_none() && !self.rest.is_end_stream() {
            self.kept = Some(Box::new(Kept {
                frames: Vec::new(),
                given: 0,
                size_hint: self.rest.size_hint(),
                cost: 0,
                place: place(),
            }));
        }
    }

    pub fn keeps_much(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.cost > SMALL)
    }

    /// Stops buffering, and frees the buffer if the current attempt has consumed all of it.
    pub fn forget(&mut self) {
        self.is_spent = true;
        self.kept.take_if(|kept| kept.given == kept.frames.len());
    }

    /// Returns `None` if part of the body was not buffered.
    pub fn rewound(mut self) -> Option<Self> {
        if let Some(kept) = &mut self.kept {
            kept.given = 0;
        }
        (!self.is_spent).then_some(self)
    }
}

impl Kept {
    fn push(&mut self, frame: &Frame<Bytes>) -> bool {
        let length = frame.data_ref().map_or(SMALL, Bytes::len);
        let is_held = length > MAX_READ && self.frames.is_empty();
        let counted = self.cost.max(SMALL);
        self.cost += FRAME_OVERHEAD + if is_held { 0 } else { length };
        if self.cost > MAX_KEPT || self.cost > counted && !self.place.grow(self.cost - counted) {
            return false;
        }
        // A copy, so that a few bytes do not pin their reader's whole buffer.
        let own = |data: Bytes| match is_held {
            true => data,
            false => Bytes::copy_from_slice(&data),
        };
        self.frames.push(duplicate(frame).map_data(own));
        self.given += 1;
        true
    }
}

fn duplicate(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        if let Some(kept) = &mut this.kept
            && let Some(frame) = kept.frames.get(kept.given)
        {
            kept.given += 1;
            return Poll::Ready(Some(Ok(duplicate(frame))));
        }
        let polled = ready!(Pin::new(&mut this.rest).poll_frame(cx));
        match (&polled, &mut this.kept) {
            (None, _) => this.rest = Body::default(),
            (Some(Ok(frame)), Some(kept)) if !this.is_spent => {
                if !kept.push(frame) {
                    this.forget();
                }
            }
            (Some(_), _) => this.forget(),
        }
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        let is_given = |kept: &Kept| kept.given == kept.frames.len();
        self.kept.as_deref().is_none_or(is_given) && self.rest.is_end_stream()
    }

    /// Valid only before an attempt's first frame.
    fn size_hint(&self) -> SizeHint {
        (self.kept.as_ref()).map_or_else(|| self.rest.size_hint(), |kept| kept.size_hint)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http::HeaderMap;
    use http_body_util::{BodyExt, StreamBody};

    use super::*;
    use crate::net::upstream::requester::{Tenant, Totals};

    fn kept(frames: Vec<Frame<Bytes>>, totals: &Totals, tenant: &Tenant) -> Replay {
        let frames = stream::iter(frames.into_iter().map(Ok));
        let mut replay = Replay::new(Body::new(StreamBody::new(frames)));
        replay.keep(|| totals.kept_bytes(tenant));
        replay
    }

    async fn sent(pieces: usize, totals: &Totals, tenant: &Tenant) -> Option<Replay> {
        let piece = Bytes::from(vec![0; BATCH]);
        let frames = (0..pieces).map(|_| Frame::data(piece.clone()));
        let mut replay = kept(frames.collect(), totals, tenant);
        let whole = (&mut replay).collect().await.unwrap().to_bytes();
        assert_eq!(whole.len(), pieces * BATCH);
        replay.rewound()
    }

    #[tokio::test]
    async fn it_starts_again_from_any_point() {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
        let mut frames = Vec::from(["ab", "cd"].map(|text| Frame::data(text.into())));
        frames.push(Frame::trailers(trailers.clone()));
        let mut replay = kept(frames, &Totals::new(), &Tenant::default());
        for read in [0, 2, 1, 4] {
            for _ in 0..read {
                replay.frame().await;
            }
            replay = replay.rewound().unwrap();
        }
        // The response may begin while buffered frames are still being sent.
        replay.forget();
        let whole = replay.collect().await.unwrap();
        assert_eq!(whole.trailers(), Some(&trailers));
        assert_eq!(whole.to_bytes(), "abcd");
    }

    #[tokio::test]
    async fn past_a_cap_it_is_sent_whole_but_only_once() {
        let (totals, greedy) = (Totals::new(), Tenant::default());
        assert!(sent(33, &totals, &greedy).await.is_none());
        let mut held = Vec::new();
        while let Some(replay) = sent(31, &totals, &greedy).await {
            held.push(replay);
        }
        assert_eq!(held.len(), 16);
        assert!(sent(31, &totals, &Tenant::default()).await.is_some());
    }
}
