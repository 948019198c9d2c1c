//! Searches a stream that comes in chunks. Positions count bytes from the stream's start.

use std::ops::Range;

use super::Masker;
use super::char_class::{CharClass, MAX_HELD};
use super::patterns::{LetterCase, PatternMatch};

#[derive(Default)]
pub struct SecretScanner {
    masker: Masker,
    /// The stream's last bytes, unmasked, for matches that straddle chunks.
    recent: Vec<u8>,
    seen: u64,
    /// How many of the last bytes could begin a secret.
    run: usize,
}

/// The result of one search.
pub struct ScanResult {
    /// Matches that end at the same position, such as `value` and `user:value`, count once.
    pub count: u64,
    /// The ranges to overwrite, sorted and disjoint.
    pub spans: Vec<Range<u64>>,
}

impl SecretScanner {
    pub fn new(masker: Masker) -> Self {
        Self {
            masker,
            ..Self::default()
        }
    }

    pub fn seen(&self) -> u64 {
        self.seen
    }

    /// No later match can start before this position.
    pub fn clean_until(&self) -> u64 {
        self.seen - self.run as u64
    }

    /// Searches a chunk. If it is the `last` of a message, the next chunk starts afresh.
    pub fn scan(&mut self, chunk: &[u8], last: bool) -> ScanResult {
        let old = self.recent.len();
        let (mut reach, mut class) = (0, CharClass::default());
        let mut matches = Vec::new();
        for live in self.masker.secrets() {
            let patterns = live.load();
            // One byte more than the longest encoding, for a shared base64 digit.
            reach = reach.max(patterns.longest() + 1);
            class = class.max(patterns.class());

            let mut search = |bytes: &[u8], from, base: u64| {
                patterns.find(bytes, from, LetterCase::Exact, |hit| {
                    let (end, span) = (base + hit.end, base + hit.span.start..base + hit.span.end);
                    matches.push(PatternMatch { end, span });
                });
            };
            search(chunk, 0, self.seen);
            if old > 0 {
                self.recent.truncate(old);
                self.recent
                    .extend_from_slice(chunk.get(..reach).unwrap_or(chunk));
                search(&self.recent, old, self.seen - old as u64);
            }
        }
        let found = ScanResult::new(matches, self.seen);

        self.seen += chunk.len() as u64;
        if last {
            self.recent.clear();
            self.run = 0;
        } else {
            self.recent.truncate(old);
            self.remember(chunk, reach);
            let run = class.trailing_run(tail(chunk, MAX_HELD));
            self.run = if run == chunk.len() {
                (self.run + run).min(MAX_HELD)
            } else {
                run
            };
        }
        found
    }

    fn remember(&mut self, chunk: &[u8], reach: usize) {
        if chunk.len() >= reach {
            self.recent.clear();
        } else if self.recent.len() > 2 * reach {
            self.recent.drain(..self.recent.len() - reach);
        }
        self.recent.extend_from_slice(tail(chunk, reach));
    }
}

impl ScanResult {
    /// Matches that end at `counted` were counted before, and recur only to mask their next digit.
    pub fn new(mut matches: Vec<PatternMatch>, counted: u64) -> Self {
        matches.sort_unstable_by_key(|hit| hit.end);
        let echoes = matches.chunk_by(|a, b| a.end == b.end);
        let new_echoes = echoes.filter(|same| same.iter().any(|hit| hit.end > counted));
        let count = new_echoes.count() as u64;
        let mut spans = matches.into_iter().map(|hit| hit.span).collect();
        merge(&mut spans);
        Self { count, spans }
    }

    /// A masked copy of the slice that was searched, if anything was found.
    pub fn overwritten(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        (!self.spans.is_empty()).then(|| {
            let mut copy = bytes.to_vec();
            overwrite(&mut copy, 0, &self.spans);
            copy
        })
    }
}

/// Sorts spans and joins those that touch.
pub fn merge(spans: &mut Vec<Range<u64>>) {
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
}

/// Overwrites the parts of `bytes` that `spans` cover. `bytes` starts at position `base`.
pub fn overwrite(bytes: &mut [u8], base: u64, spans: &[Range<u64>]) {
    let len = bytes.len() as u64;
    let local = |position: u64| position.saturating_sub(base).min(len) as usize;
    for span in spans {
        if let Some(part) = bytes.get_mut(local(span.start)..local(span.end)) {
            part.fill(b'*');
        }
    }
}

fn tail(bytes: &[u8], most: usize) -> &[u8] {
    bytes.split_at(bytes.len().saturating_sub(most)).1
}
