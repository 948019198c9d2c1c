//! Keeps secrets that an origin echoes from reaching the client. `docs/masking.md` has the rules.
//!
//! `encodings`, `patterns`, `char_class` and `scanner` find secrets in any byte stream, for the
//! leak guard too. The other files apply them to HTTP responses and WebSockets.

mod body;
mod char_class;
mod compressed_scanner;
mod encodings;
mod headers;
mod json_fields;
mod messages;
mod patterns;
mod response;
mod rewrite;
mod scanner;
#[cfg(test)]
mod tests;
mod websocket;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::ArcSwap;

use super::ScanError;
pub use body::MaskedBody;
pub(super) use encodings::base64_digits;
pub use encodings::why_unmaskable;
pub use headers::{ResponseDecoding, media_type};
pub use json_fields::{JsonFieldMasker, MaskedFieldNames};
pub use messages::DecodedMessages;
pub use patterns::SecretPatterns;
pub use response::UnsearchedRange;
pub use rewrite::{Rewrite, RewrittenBody, decode};
pub use scanner::SecretScanner;
pub use websocket::WebSocketMasker;

use patterns::LetterCase;
use scanner::ScanResult;

/// The search patterns of some secrets. They are swapped on rotation, so each search reloads them.
pub type LivePatterns = Arc<ArcSwap<SecretPatterns>>;

/// Counts the echoed secrets in one response.
pub type EchoCounter = Arc<AtomicU64>;

/// The most bytes of WebSocket frames that may queue behind a possible match.
const MAX_HELD_BACK: usize = 256 * 1024;

/// Masks every secret that can be sent to one host. With no secrets, everything passes unchanged.
#[derive(Clone, Default)]
pub struct Masker {
    // Separate from `rest`, so that the usual host, with one set of secrets, needs no allocation.
    first: Option<LivePatterns>,
    rest: Vec<LivePatterns>,
}

impl FromIterator<LivePatterns> for Masker {
    fn from_iter<I: IntoIterator<Item = LivePatterns>>(secrets: I) -> Self {
        let mut secrets = secrets.into_iter();
        let Some(first) = secrets.next() else {
            return Self::default();
        };
        let mut rest: Vec<_> = secrets.filter(|live| !Arc::ptr_eq(live, &first)).collect();
        rest.sort_unstable_by_key(Arc::as_ptr);
        rest.dedup_by(|a, b| Arc::ptr_eq(a, b));
        Self {
            first: Some(first),
            rest,
        }
    }
}

impl Masker {
    pub fn with(self, more: Option<LivePatterns>) -> Self {
        match more {
            Some(_) => self
                .first
                .into_iter()
                .chain(self.rest)
                .chain(more)
                .collect(),
            None => self,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Masks text for a log. Case is ignored, since host names arrive here in lower case.
    pub fn mask_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.finds_secret(text.as_bytes()) {
            return Cow::Borrowed(text);
        }
        let found = self.search(text.as_bytes(), LetterCase::Ignore);
        match found.overwritten(text.as_bytes()) {
            Some(masked) => Cow::Owned(String::from_utf8_lossy(&masked).into_owned()),
            None => Cow::Borrowed(text),
        }
    }

    /// Whether a complete text holds a secret, in any letter case.
    pub fn finds_secret(&self, bytes: &[u8]) -> bool {
        self.secrets()
            .any(|live| live.load().occur_in(bytes, LetterCase::Ignore))
    }

    /// Returns a masked copy of a complete text, if it holds a secret.
    fn mask_complete(&self, bytes: &[u8], case: LetterCase, hits: &EchoCounter) -> Option<Vec<u8>> {
        let found = self.search(bytes, case);
        count_echoes(hits, found.count);
        found.overwritten(bytes)
    }

    fn search(&self, bytes: &[u8], case: LetterCase) -> ScanResult {
        let mut matches = Vec::new();
        for live in self.secrets() {
            live.load().find(bytes, 0, case, |hit| matches.push(hit));
        }
        ScanResult::new(matches, 0)
    }

    fn secrets(&self) -> impl Iterator<Item = &LivePatterns> {
        self.first.iter().chain(&self.rest)
    }
}

fn count_echoes(hits: &EchoCounter, more: u64) {
    if more > 0 {
        hits.fetch_add(more, Ordering::Relaxed);
    }
}
