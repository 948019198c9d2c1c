//! Forwards a compressed stream unchanged, releasing each byte only once its inflated output is
//! known to be clean. A match cannot be overwritten in place, so it is an error.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::headers::ObjectPart;
use super::scanner::SecretScanner;
use super::{Masker, ScanError};
use crate::scan::inflate::{Inflater, MAX_UNRELEASED, OUTPUT, TRUNCATED};
use crate::scan::queue::HoldbackQueue;

/// The most input between two checkpoints.
const SLICE: usize = 8 * 1024;
/// How many bytes are inflated before yielding to other tasks, and the least that a step counts as.
const BYTES_PER_POLL: usize = 512 * 1024;
const STEP_COST: usize = 512;

pub struct CompressedScanner {
    inflater: Box<Inflater>,
    part: ObjectPart,
    output: Vec<u8>,
    inflated: SecretScanner,
    /// Searches the compressed bytes, for header fields, metadata and trailing bytes.
    raw: SecretScanner,
    queue: HoldbackQueue,
    unread: Bytes,
    /// The rest of the slice that is being inflated.
    slice: Option<Bytes>,
    checkpoints: VecDeque<InflateCheckpoint>,
    last: bool,
}

/// The input up to `raw` inflates to exactly the output up to `inflated`.
struct InflateCheckpoint {
    raw: u64,
    inflated: u64,
}

impl CompressedScanner {
    pub fn new(masker: Masker, inflater: Box<Inflater>, part: ObjectPart) -> Self {
        Self {
            inflater,
            part,
            output: vec![0; OUTPUT],
            inflated: SecretScanner::new(masker.clone()),
            raw: SecretScanner::new(masker),
            queue: HoldbackQueue::default(),
            unread: Bytes::new(),
            slice: None,
            checkpoints: VecDeque::new(),
            last: false,
        }
    }

    /// Takes the next chunk, once `work` has finished with the one before.
    pub fn push(&mut self, chunk: Bytes, last: bool) {
        self.queue.push(chunk.clone());
        self.unread = chunk;
        self.last = last;
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        self.queue.pop().map(|(_, piece)| piece)
    }

    /// Does a bounded amount of work, and returns whether all input has been processed.
    pub fn work(&mut self) -> Result<bool, ScanError> {
        let mut work = 0;
        while work < BYTES_PER_POLL {
            let mut slice = match self.slice.take() {
                Some(slice) => slice,
                None if self.unread.is_empty() => {
                    if self.last {
                        self.end()?;
                    }
                    return Ok(true);
                }
                None => self.next_slice()?,
            };
            let (read, written) = self.inflater.step(&slice, &mut self.output)?;
            slice.advance(read);
            work += STEP_COST + read + written;
            let output = self.output.get(..written).unwrap_or_default();
            ensure_clean(&mut self.inflated, output)?;
            if slice.is_empty() && written == 0 {
                self.checkpoint()?;
            } else {
                self.slice = Some(slice);
            }
        }
        Ok(false)
    }

    fn end(&mut self) -> Result<(), ScanError> {
        // A client could recover text from a part of a block, which we cannot search.
        if self.inflater.undecoded() > 0 && self.part == ObjectPart::Whole {
            return Err(TRUNCATED);
        }
        self.queue.release(self.raw.seen());
        Ok(())
    }

    /// Splits at flush points, so that a finished event does not wait for an unfinished one.
    fn next_slice(&mut self) -> Result<Bytes, ScanError> {
        let length = match self.last {
            true => self.unread.len(),
            false => self.inflater.until_flush(&self.unread, SLICE),
        };
        let slice = self.unread.split_to(length.min(SLICE));
        ensure_clean(&mut self.raw, &slice)?;
        Ok(slice)
    }

    fn checkpoint(&mut self) -> Result<(), ScanError> {
        let inflated = self.inflated.seen();
        let raw = if self.inflater.in_clear_text() {
            self.raw.clean_until()
        } else {
            self.raw.seen() - self.inflater.undecoded()
        };
        let (checkpoints, clean) = (&mut self.checkpoints, self.inflated.clean_until());
        if (checkpoints.back()).is_some_and(|point| point.inflated == inflated) {
            checkpoints.pop_back();
        }
        checkpoints.push_back(InflateCheckpoint { raw, inflated });
        while let Some(point) = checkpoints.front().filter(|point| point.inflated <= clean) {
            self.queue.release(point.raw);
            checkpoints.pop_front();
        }
        if self.raw.seen() - self.queue.released() > MAX_UNRELEASED {
            let why = "too much compressed data inflates to nothing";
            return Err(ScanError::Unreadable(why));
        }
        Ok(())
    }
}

fn ensure_clean(scanner: &mut SecretScanner, bytes: &[u8]) -> Result<(), ScanError> {
    let is_clean = bytes.is_empty() || scanner.scan(bytes, false).count == 0;
    is_clean.then_some(()).ok_or(ScanError::Echo)
}
