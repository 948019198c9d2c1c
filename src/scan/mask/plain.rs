//! Masks a stream that is not compressed. Only pieces with a match are copied.

use std::ops::Range;

use bytes::Bytes;

use super::scanner::{SecretScanner, merge, overwrite};
use super::{EchoCounter, Error, Masker, count_echoes};
use crate::scan::framing::MessageFraming;
use crate::scan::queue::HoldbackQueue;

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

    pub fn push(&mut self, chunk: Bytes, last: bool, hits: &EchoCounter) -> Result<(), Error> {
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
