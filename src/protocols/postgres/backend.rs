//! Masks secrets in what a server sends, in place. It follows the message headers, and looks into a
//! row only where a secret was found.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::message::{self, HEADER, take_u32};
use crate::scan::ScanError;
use crate::scan::mask::{EchoCounter, Masker, SecretScanner};

/// A message up to this size is held until it is whole. A longer one streams.
const MAX_HELD: usize = 16 * 1024;
const DATA_ROW: u8 = b'D';

pub struct BackendMasker {
    scanner: SecretScanner,
    hits: EchoCounter,
    /// The bytes still to come of a message that streams.
    remaining: usize,
    /// How many of its bytes are searched and held back, since a secret may begin in them.
    held: usize,
    last_tag: u8,
}

impl BackendMasker {
    pub fn new(masker: Masker, hits: EchoCounter) -> Self {
        Self {
            scanner: SecretScanner::new(masker),
            hits,
            remaining: 0,
            held: 0,
            last_tag: 0,
        }
    }

    /// Returns how many bytes may go to the client now. The next call gets those that follow them.
    pub fn mask(&mut self, bytes: &mut [u8]) -> Result<usize, ScanError> {
        let mut at = 0;
        loop {
            if self.remaining > 0 {
                at += self.mask_streamed(bytes.split_at_mut(at).1);
                if self.remaining > 0 {
                    return Ok(at);
                }
            }
            let rest = bytes.split_at_mut(at).1;
            let (whole, unfinished) = self.frame(rest)?;
            self.mask_whole(rest.split_at_mut(whole).0);
            at += whole;
            match unfinished {
                Some(length) if length > MAX_HELD => (self.remaining, at) = (length, at + HEADER),
                _ => return Ok(at),
            }
        }
    }

    /// Whether the bytes that were let go end with a whole message.
    pub fn is_between_messages(&self) -> bool {
        self.remaining == 0
    }

    pub fn ended_with_error(&self) -> bool {
        self.last_tag == b'E'
    }

    /// The length of the whole messages, and the body length of the one that has only begun.
    fn frame(&mut self, bytes: &[u8]) -> Result<(usize, Option<usize>), ScanError> {
        let mut at = 0;
        while let Some((tag, length)) = bytes.get(at..).and_then(message::header) {
            let length = length.ok_or(ScanError::Unreadable("a message has no valid length"))?;
            self.last_tag = tag;
            if HEADER + length > bytes.len() - at {
                return Ok((at, Some(length)));
            }
            at += HEADER + length;
        }
        Ok((at, None))
    }

    fn mask_whole(&mut self, mut bytes: &mut [u8]) {
        let mut position = self.scanner.seen();
        let spans = self.search(bytes, true);
        if spans.is_empty() {
            return;
        }
        while let Some((tag, Some(length))) = message::header(bytes)
            && let Some(message) = bytes.split_off_mut(..HEADER + length)
        {
            let mut next = HEADER + if tag == DATA_ROW { 2 } else { 0 };
            while let Some(value) = next_value(tag, message, next) {
                next = value.end;
                let start = position + value.start as u64;
                overwrite(message.get_mut(value).unwrap_or_default(), start, &spans);
            }
            position += message.len() as u64;
        }
    }

    /// `bytes` begins with those that were held back.
    fn mask_streamed(&mut self, bytes: &mut [u8]) -> usize {
        let new = (bytes.len() - self.held).min(self.remaining);
        let body = bytes.split_at_mut(self.held + new).0;
        let position = self.scanner.seen() - self.held as u64;
        self.remaining -= new;
        let spans = self.search(body.split_at(self.held).1, self.remaining == 0);
        overwrite(body, position, &spans);
        let unsettled = (self.scanner.seen() - self.scanner.clean_until()) as usize;
        self.held = unsettled.min(body.len());
        body.len() - self.held
    }

    fn search(&mut self, bytes: &[u8], last: bool) -> Vec<Range<u64>> {
        let found = self.scanner.scan(bytes, last);
        if found.count > 0 {
            self.hits.fetch_add(found.count, Relaxed);
        }
        found.spans
    }
}

/// The next column of a row, without its length. Any other message is one value.
fn next_value(tag: u8, message: &[u8], at: usize) -> Option<Range<usize>> {
    let mut rest = message.get(at..).filter(|rest| !rest.is_empty())?;
    let length = take_u32(&mut rest).filter(|_| tag == DATA_ROW);
    // NULL has a length of -1.
    match length.map(|length| length.cast_signed().max(0) as usize) {
        Some(length) if length <= rest.len() => Some(at + 4..at + 4 + length),
        _ => Some(at..message.len()),
    }
}

/// `bytes` starts at `position`, and `spans` are sorted.
fn overwrite(bytes: &mut [u8], position: u64, spans: &[Range<u64>]) {
    let end = position + bytes.len() as u64;
    let (_, spans) = spans.split_at(spans.partition_point(|span| span.end <= position));
    for span in spans.iter().take_while(|span| span.start < end) {
        let local = |at: u64| (at.clamp(position, end) - position) as usize;
        let part = bytes.get_mut(local(span.start)..local(span.end));
        part.unwrap_or_default().fill(b'*');
    }
}
