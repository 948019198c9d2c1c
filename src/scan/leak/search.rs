//! Searches a chunked stream of plain bytes for secrets, canaries and key formats at once.

use std::sync::Arc;

use super::Guard;
use super::key_formats::{self, NOTHING_BEFORE, REACH};
use crate::scan::mask::Scanner;

pub struct Search {
    guard: Arc<Guard>,
    secrets: Scanner,
    canaries: Scanner,
    /// The last bytes seen, for keys that straddle chunks.
    recent: Vec<u8>,
    /// The kinds found since this was last emptied.
    pub found: Vec<&'static str>,
}

impl Search {
    pub fn new(guard: &Arc<Guard>) -> Self {
        Self {
            guard: guard.clone(),
            secrets: Scanner::new(guard.secrets.clone()),
            canaries: Scanner::new(guard.canaries.clone()),
            recent: NOTHING_BEFORE.into(),
            found: Vec::new(),
        }
    }

    pub fn seen(&self) -> u64 {
        self.secrets.seen()
    }

    /// No later match can start before this position, except for a PEM header.
    pub fn settled(&self) -> u64 {
        self.secrets.settled().min(self.canaries.settled())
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
        let placeholders = &self.guard.placeholders;
        self.recent
            .extend_from_slice(chunk.get(..REACH).unwrap_or(chunk));
        key_formats::find(&self.recent, placeholders, &mut self.found);
        if chunk.len() > REACH {
            key_formats::find(chunk, placeholders, &mut self.found);
            self.recent.clear();
            self.recent
                .extend_from_slice(chunk.split_at(chunk.len() - REACH).1);
        }
        if last {
            self.recent.clear();
            self.recent.extend(NOTHING_BEFORE);
        }
        self.recent.drain(..self.recent.len().saturating_sub(REACH));
    }

    /// Searches a message that is not part of the stream, such as a WebSocket control frame.
    pub fn aside(&mut self, message: &[u8]) {
        self.guard.whole(message, &mut self.found);
    }
}
