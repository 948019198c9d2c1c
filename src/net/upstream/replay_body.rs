//! A request body that can be rewound, to retry a request that the origin did not process.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};

use crate::common::body::PollFrame;
use crate::common::runtime::capacity::FairShareGuard;
use crate::common::{Body, BoxError};
use crate::net::stream::BATCH;

/// An origin accepts at most its initial window of an unprocessed request, which is 1 MiB or less
/// in the common servers.
const MAX_BUFFERED: usize = 4 << 20;
/// The cap on all bytes of request bodies that are buffered for a retry.
const MAX_TOTAL: usize = 128 << 20;
/// A buffer up to this size is neither charged to the budget nor freed early.
const SMALL: usize = 4096;
const FRAME_OVERHEAD: usize = 64;
/// No single read is larger. A larger first frame is a fully buffered body, which stays in memory
/// anyway and is charged by its owner.
const MAX_READ: usize = 2 * BATCH;

#[derive(Default)]
pub struct ReplayBody {
    rest: Body,
    buffer: Option<Box<ReplayBuffer>>,
    /// A frame was yielded without being buffered, so the body cannot be rewound.
    is_spent: bool,
}

struct ReplayBuffer {
    frames: Vec<Frame<Bytes>>,
    /// How many of `frames` the current attempt has consumed.
    consumed: usize,
    size_hint: SizeHint,
    cost: usize,
    budget: FairShareGuard,
}

impl ReplayBody {
    pub fn new(body: Body) -> Self {
        Self {
            rest: body,
            ..Self::default()
        }
    }

    /// Starts to buffer the frames that are yielded, while the budget allows.
    pub fn start_buffering(&mut self, budget: impl FnOnce() -> FairShareGuard) {
        if self.buffer.is_none() && !self.rest.is_end_stream() {
            self.buffer = Some(Box::new(ReplayBuffer {
                frames: Vec::new(),
                consumed: 0,
                size_hint: self.rest.size_hint(),
                cost: 0,
                budget: budget(),
            }));
        }
    }

    pub fn has_large_buffer(&self) -> bool {
        self.buffer.as_ref().is_some_and(|kept| kept.cost > SMALL)
    }

    /// Stops buffering, and frees the buffer if the current attempt has consumed all of it.
    pub fn stop_buffering(&mut self) {
        self.is_spent = true;
        self.buffer
            .take_if(|kept| kept.consumed == kept.frames.len());
    }

    /// Returns `None` if part of the body was not buffered.
    pub fn rewound(mut self) -> Option<Self> {
        if let Some(kept) = &mut self.buffer {
            kept.consumed = 0;
        }
        (!self.is_spent).then_some(self)
    }
}

impl ReplayBuffer {
    fn push(&mut self, frame: &Frame<Bytes>) -> bool {
        let length = frame.data_ref().map_or(SMALL, Bytes::len);
        let is_held = length > MAX_READ && self.frames.is_empty();
        let counted = self.cost.max(SMALL);
        self.cost += FRAME_OVERHEAD + if is_held { 0 } else { length };
        let more = self.cost.saturating_sub(counted);
        if self.cost > MAX_BUFFERED || more > 0 && !self.budget.grow(more, MAX_TOTAL) {
            return false;
        }
        // A copy, so that a few bytes do not pin their reader's whole buffer.
        let own = |data: Bytes| match is_held {
            true => data,
            false => Bytes::copy_from_slice(&data),
        };
        self.frames.push(duplicate(frame).map_data(own));
        self.consumed += 1;
        true
    }
}

fn duplicate(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}

impl http_body::Body for ReplayBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        if let Some(kept) = &mut this.buffer
            && let Some(frame) = kept.frames.get(kept.consumed)
        {
            kept.consumed += 1;
            return Poll::Ready(Some(Ok(duplicate(frame))));
        }
        let polled = ready!(Pin::new(&mut this.rest).poll_frame(cx));
        match (&polled, &mut this.buffer) {
            (None, _) => this.rest = Body::default(),
            (Some(Ok(frame)), Some(kept)) if !this.is_spent => {
                if !kept.push(frame) {
                    this.stop_buffering();
                }
            }
            (Some(_), _) => this.stop_buffering(),
        }
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        let is_consumed = |kept: &ReplayBuffer| kept.consumed == kept.frames.len();
        self.buffer.as_deref().is_none_or(is_consumed) && self.rest.is_end_stream()
    }

    /// Valid only before an attempt's first frame.
    fn size_hint(&self) -> SizeHint {
        (self.buffer.as_ref()).map_or_else(|| self.rest.size_hint(), |kept| kept.size_hint)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http::HeaderMap;
    use http_body_util::{BodyExt, StreamBody};

    use super::*;
    use crate::net::upstream::requester::{PoolTotals, Requester};

    fn kept(frames: Vec<Frame<Bytes>>, totals: &PoolTotals, requester: &Requester) -> ReplayBody {
        let frames = stream::iter(frames.into_iter().map(Ok));
        let mut replay = ReplayBody::new(Body::new(StreamBody::new(frames)));
        replay.start_buffering(|| totals.replay_budget(requester));
        replay
    }

    async fn sent(pieces: usize, totals: &PoolTotals, requester: &Requester) -> Option<ReplayBody> {
        let piece = Bytes::from(vec![0; BATCH]);
        let frames = (0..pieces).map(|_| Frame::data(piece.clone()));
        let mut replay = kept(frames.collect(), totals, requester);
        let whole = (&mut replay).collect().await.unwrap().to_bytes();
        assert_eq!(whole.len(), pieces * BATCH);
        replay.rewound()
    }

    #[tokio::test]
    async fn it_starts_again_from_any_point() {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
        let mut frames = Vec::from(["ab", "cd"].map(|text| Frame::data(text.into())));
        frames.push(Frame::trailers(trailers.clone()));
        let mut replay = kept(frames, &PoolTotals::new(), &Requester::default());
        for read in [0, 2, 1, 4] {
            for _ in 0..read {
                replay.frame().await;
            }
            replay = replay.rewound().unwrap();
        }
        // The response may begin while buffered frames are still being sent.
        replay.stop_buffering();
        let whole = replay.collect().await.unwrap();
        assert_eq!(whole.trailers(), Some(&trailers));
        assert_eq!(whole.to_bytes(), "abcd");
    }

    #[tokio::test]
    async fn past_a_cap_it_is_sent_whole_but_only_once() {
        let (totals, greedy) = (PoolTotals::new(), Requester::default());
        assert!(sent(33, &totals, &greedy).await.is_none());
        let mut held = Vec::new();
        while let Some(replay) = sent(31, &totals, &greedy).await {
            held.push(replay);
        }
        assert_eq!(held.len(), 16);
        assert!(sent(31, &totals, &Requester::default()).await.is_some());
    }
}
