//! Masks a stream that is not compressed. Only pieces with a match are copied.

use std::ops::Range;

use bytes::Bytes;

use super::scanner::{Scanner, merge, overwrite};
use super::{Error, Hits, Masker, count};
use crate::scan::framing::Framing;
use crate::scan::queue::Queue;

pub struct Plain {
    scanner: Scanner,
    framing: Framing,
    queue: Queue,
    /// Matches in bytes that are still queued.
    spans: Vec<Range<u64>>,
}

impl Plain {
    pub fn new(masker: Masker, framing: Framing) -> Self {
        Self {
            scanner: Scanner::new(masker),
            framing,
            queue: Queue::default(),
            spans: Vec::new(),
        }
    }

    pub fn push(&mut self, chunk: Bytes, last: bool, hits: &Hits) -> Result<(), Error> {
        let start = self.scanner.seen();
        let message_end = self.framing.last_end(&chunk)?;
        let found = self.scanner.scan(&chunk, last);
        count(hits, found.count);
        if !found.spans.is_empty() {
            self.spans.extend(found.spans);
            merge(&mut self.spans);
        }
        self.queue.push(chunk);
        self.queue.release(self.scanner.settled());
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
