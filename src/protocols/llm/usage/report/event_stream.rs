//! Unwraps the messages of `application/vnd.amazon.eventstream`, in which Bedrock streams.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

/// The message's length, that of its headers, and a checksum.
const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// A longer message holds content, and is skipped.
const MAX_MESSAGE: usize = 256 * 1024;

#[derive(Default)]
pub struct EventStream {
    message: Vec<u8>,
    /// The bytes left in the current message, once its prelude has been read.
    left: usize,
}

/// How `invoke-with-response-stream` wraps the model's own events.
#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    bytes: Cow<'a, str>,
}

impl EventStream {
    pub fn push(&mut self, mut bytes: &[u8], found: &mut impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            let in_prelude = self.message.len() < PRELUDE;
            let wanted = if in_prelude {
                PRELUDE - self.message.len()
            } else {
                self.left
            };
            let taken;
            (taken, bytes) = bytes.split_at(wanted.min(bytes.len()));
            if in_prelude || self.number(0) <= MAX_MESSAGE {
                self.message.extend_from_slice(taken);
            }
            self.left = match in_prelude {
                true => self.number(0).saturating_sub(PRELUDE),
                false => self.left - taken.len(),
            };
            if self.left == 0 && self.message.len() >= PRELUDE {
                self.end_message(found);
            }
        }
    }

    fn end_message(&mut self, found: &mut impl FnMut(&[u8])) {
        let payload =
            PRELUDE.saturating_add(self.number(4))..self.number(0).saturating_sub(CHECKSUM);
        if let Some(payload) = self.message.get(payload) {
            let chunk = serde_json::from_slice::<Chunk>(payload).ok();
            let inner = chunk.and_then(|chunk| STANDARD.decode(&*chunk.bytes).ok());
            found(inner.as_deref().unwrap_or(payload));
        }
        self.message.clear();
    }

    fn number(&self, at: usize) -> usize {
        let bytes = self.message.get(at..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |&bytes| u32::from_be_bytes(bytes) as usize)
    }
}
