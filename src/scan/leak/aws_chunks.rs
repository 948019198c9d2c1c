//! Finds the payload of an `aws-chunked` upload: each chunk follows a line with its length in hex.

use crate::common::headers::parse_digits;

/// Longer than any length, and far shorter than a line with a signature.
const MAX_DIGITS: usize = 17;

#[derive(Default)]
pub struct AwsChunks {
    /// The start of the current line.
    line: Vec<u8>,
    /// The bytes remaining in the current chunk.
    remaining: u64,
}

pub enum ChunkPart {
    /// A line, or a part of one: a length, the end of a chunk, or a trailer.
    Framing(usize),
    /// At most so many bytes of payload come next. Report those that are taken to `advance`.
    Payload(usize),
    /// Framing is text, so this is content that would go unsearched.
    Malformed,
}

impl AwsChunks {
    pub fn next_part(&mut self, input: &[u8]) -> ChunkPart {
        if self.remaining > 0 {
            return ChunkPart::Payload(self.remaining.min(input.len() as u64) as usize);
        }
        let end = memchr::memchr(b'\n', input);
        let length = end.map_or(input.len(), |at| at + 1);
        if (input.iter().take(length)).any(|it| !it.is_ascii_graphic() && !it.is_ascii_whitespace())
        {
            return ChunkPart::Malformed;
        }
        let room = MAX_DIGITS - self.line.len();
        self.line.extend(input.iter().take(length.min(room)));
        if end.is_some() {
            let digits = self.line.split(|byte| b";\r\n".contains(byte)).next();
            self.remaining = digits.and_then(|it| parse_digits(it, 16)).unwrap_or(0);
            self.line.clear();
        }
        ChunkPart::Framing(length)
    }

    pub fn advance(&mut self, payload: usize) {
        self.remaining -= payload as u64;
    }

    pub fn is_in_line(&self) -> bool {
        !self.line.is_empty()
    }
}
