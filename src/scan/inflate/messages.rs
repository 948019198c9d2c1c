//! Inflates the messages of a gRPC or Connect stream. Each has a flag byte and a 32-bit length, and
//! is compressed on its own, or not at all.

use super::{ContentCoding, DecoderMemory, Inflater, TRUNCATED};
use crate::scan::ScanError;

/// The flag of a compressed message.
pub const COMPRESSED: u8 = 1;
const PREFIX: usize = 5;

pub struct MessageInflater {
    inflater: Inflater,
    prefix: Vec<u8>,
    /// The bytes remaining in the current message, after its prefix.
    remaining: usize,
}

#[derive(Default)]
pub struct MessageStep {
    pub read: usize,
    pub written: usize,
    /// The flags of the message, if this step ended it.
    pub ended: Option<u8>,
}

impl MessageInflater {
    pub fn new(coding: ContentCoding, memory: DecoderMemory) -> Self {
        Self {
            inflater: Inflater::new(coding, memory),
            prefix: Vec::new(),
            remaining: 0,
        }
    }

    /// As [`Inflater::step`]. The output is the messages' content, without their prefixes.
    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<MessageStep, ScanError> {
        let missing = PREFIX - self.prefix.len();
        let (prefix, input) = input.split_at(input.len().min(missing));
        self.prefix.extend_from_slice(prefix);
        let &[flags, a, b, c, d] = self.prefix.as_slice() else {
            return Ok(MessageStep {
                read: prefix.len(),
                ..MessageStep::default()
            });
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if missing > 0 {
            self.remaining = length;
        }

        let (input, _) = input.split_at(input.len().min(self.remaining));
        let is_compressed = flags & COMPRESSED != 0 && length > 0;
        let (read, written) = if is_compressed {
            self.inflater.step(input, output)?
        } else {
            let copied = input.len().min(output.len());
            (output.split_at_mut(copied).0).copy_from_slice(input.split_at(copied).0);
            (copied, copied)
        };
        self.remaining -= read;

        let ended = self.remaining == 0 && written == 0;
        if ended {
            self.prefix.clear();
        }
        if ended && is_compressed {
            self.inflater.is_finished().then_some(()).ok_or(TRUNCATED)?;
            self.inflater.restart();
        }
        Ok(MessageStep {
            read: prefix.len() + read,
            written,
            ended: ended.then_some(flags),
        })
    }

    pub fn undecoded(&self) -> u64 {
        self.inflater.undecoded()
    }

    pub fn in_clear_text(&self) -> bool {
        self.inflater.in_clear_text()
    }

    pub fn is_between_messages(&self) -> bool {
        self.prefix.is_empty()
    }
}
