//! Searches a chunked stream of plain bytes for secrets, canaries and key formats at once.

use std::sync::Arc;

use super::LeakGuard;
use super::key_formats::{self, MAX_MATCH, START_PADDING};
use crate::scan::mask::SecretScanner;

pub struct LeakScanner {
    guard: Arc<LeakGuard>,
    secrets: SecretScanner,
    canaries: SecretScanner,
    /// The last bytes seen, for keys that straddle chunks.
    recent: Vec<u8>,
    /// The kinds found since this was last emptied.
    pub found: Vec<&'static str>,
}

impl LeakScanner {
    pub fn new(guard: &Arc<LeakGuard>) -> Self {
        Self {
            guard: guard.clone(),
            secrets: SecretScanner::new(guard.secrets.clone()),
            canaries: SecretScanner::new(guard.canaries.clone()),
            recent: START_PADDING.into(),
            found: Vec::new(),
        }
    }

    pub fn seen(&self) -> u64 {
        self.secrets.seen()
    }

    /// No later match can start before this position, except for a PEM header.
    pub fn clean_until(&self) -> u64 {
        self.secrets.clean_until().min(self.canaries.clean_until())
    }

    /// If `chunk` is the `last` of a message, the next starts afresh.
    pub fn push(&mut self, chunk: &[u8], last: bool) {
        if chunk.is_empty() && !last {
            return;
        }
        for (scanner, kind) in [
            (&mut self.secrets, "secret"),
            (&mut self.canaries, "canary"),
        ] {
            if scanner.scan(chunk, last).count > 0 && !self.found.contains(&kind) {
                self.found.push(kind);
            }
        }
        let (placeholders, recent) = (&self.guard.placeholders, &mut self.recent);
        recent.extend_from_slice(chunk.get(..MAX_MATCH).unwrap_or(chunk));
        key_formats::find(recent, placeholders, &mut self.found);
        if chunk.len() > MAX_MATCH {
            key_formats::find(chunk, placeholders, &mut self.found);
            recent.clear();
            recent.extend_from_slice(chunk.split_at(chunk.len() - MAX_MATCH).1);
        }
        if last {
            recent.clear();
            recent.extend(START_PADDING);
        }
        recent.drain(..recent.len().saturating_sub(MAX_MATCH));
    }

    /// Searches a message that is not part of the stream, such as a WebSocket control frame.
    pub fn search_standalone(&mut self, message: &[u8]) {
        self.guard.search_complete(message, &mut self.found);
    }
}
