//! Decompresses a body as it streams, in bounded steps and bounded memory.
//!
//! `coding` reads the headers, `memory` charges the decoders' windows, and `messages` applies the
//! decoders to each message of a gRPC stream. The other files each drive one library.

mod brotli;
mod coding;
mod deflate;
#[cfg(any(test, fuzzing))]
pub mod encoders;
mod memory;
mod messages;
#[cfg(test)]
mod tests;
mod zstd;

pub use coding::{ContentCoding, UnreadableCoding};
pub use deflate::decompress;
pub use memory::DecoderMemory;
pub use messages::{COMPRESSED, MessageInflater};

use super::ScanError;
use brotli::BrotliDecoder;
use deflate::DeflateDecoder;
use zstd::ZstdDecoder;

/// The size of a buffer for one step's output.
pub const OUTPUT: usize = 16 * 1024;

/// The most compressed input that may wait for its content to be known as clean. That takes up to
/// two zstd blocks: one whose last bytes may begin a secret, and the next.
pub const MAX_UNRELEASED: u64 = 320 * 1024;

const CORRUPT: ScanError = ScanError::Unreadable("its compressed data is corrupt");
pub const TRUNCATED: ScanError = ScanError::Unreadable("its compressed data breaks off");

pub struct Inflater {
    coding: ContentCoding,
    decoder: Decoder,
    memory: DecoderMemory,
}

enum Decoder {
    Deflate(DeflateDecoder),
    Brotli(Box<BrotliDecoder>),
    Zstd(ZstdDecoder),
}

impl Inflater {
    pub fn new(coding: ContentCoding, memory: DecoderMemory) -> Self {
        Self {
            coding,
            decoder: Decoder::new(coding),
            memory,
        }
    }

    pub fn coding(&self) -> ContentCoding {
        self.coding
    }

    /// Prepares for another stream in the same coding.
    pub fn restart(&mut self) {
        self.decoder = Decoder::new(self.coding);
    }

    /// Returns how many bytes were read and written. Once `input` is empty and nothing is written,
    /// all that the input so far stands for has been written, except for [`Self::undecoded`].
    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), ScanError> {
        // A decoder allocates within a step, so each thread may exceed the cap by one window.
        let (progress, allocated) = match &mut self.decoder {
            Decoder::Deflate(decoder) => return decoder.step(input, output),
            Decoder::Brotli(decoder) => (decoder.step(input, output)?, decoder.allocated()),
            Decoder::Zstd(decoder) => (decoder.step(input, output)?, decoder.allocated()),
        };
        self.memory.cover(allocated)?;
        Ok(progress)
    }

    /// Inflates all of `input`, and passes the output to `take` a piece at a time.
    pub fn inflate_all<E: From<ScanError>>(
        &mut self,
        mut input: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut output = [0; OUTPUT];
        loop {
            let (read, written) = self.step(input, &mut output)?;
            input = input.get(read..).unwrap_or_default();
            if input.is_empty() && written == 0 {
                return Ok(());
            }
            take(output.get(..written).unwrap_or_default())?;
        }
    }

    /// How much of `input`, up to `most`, comes before a point at which its sender may have flushed.
    pub fn until_flush(&self, input: &[u8], most: usize) -> usize {
        let start = input.get(..most).unwrap_or(input);
        match &self.decoder {
            Decoder::Deflate(_) => deflate::until_flush(start),
            Decoder::Brotli(_) => brotli::until_flush(input).min(most),
            Decoder::Zstd(decoder) => decoder.until_block_end(start),
        }
    }

    /// How many of the last bytes read hold content that has not been written yet.
    pub fn undecoded(&self) -> u64 {
        match &self.decoder {
            Decoder::Deflate(_) | Decoder::Brotli(_) => 0,
            Decoder::Zstd(decoder) => decoder.undecoded(),
        }
    }

    /// Whether the input so far is a whole stream.
    pub fn is_finished(&self) -> bool {
        match &self.decoder {
            Decoder::Deflate(decoder) => decoder.is_finished(),
            Decoder::Brotli(decoder) => decoder.is_finished(),
            Decoder::Zstd(decoder) => decoder.is_finished(),
        }
    }

    /// Whether the input ends in a header, in metadata or in trailing bytes: text that a client
    /// can read, but that is not part of the output.
    pub fn in_clear_text(&self) -> bool {
        match &self.decoder {
            Decoder::Deflate(decoder) => decoder.in_clear_text(),
            Decoder::Brotli(decoder) => decoder.in_clear_text(),
            // A skippable frame counts as undecoded until it ends.
            Decoder::Zstd(_) => false,
        }
    }
}

impl Decoder {
    fn new(coding: ContentCoding) -> Self {
        match coding {
            ContentCoding::Gzip => Self::Deflate(DeflateDecoder::gzip()),
            ContentCoding::Deflate => Self::Deflate(DeflateDecoder::deflate()),
            ContentCoding::Brotli => Self::Brotli(Box::new(BrotliDecoder::new())),
            ContentCoding::Zstd => Self::Zstd(ZstdDecoder::new()),
        }
    }
}

/// Inflates a whole body, if it is valid and inflates to at most `limit` bytes.
pub fn inflate_whole(coding: ContentCoding, body: &[u8], limit: usize) -> Option<Vec<u8>> {
    let (mut inflater, mut decoded) = (Inflater::new(coding, DecoderMemory::default()), Vec::new());
    let mut take = |piece: &[u8]| {
        decoded.extend_from_slice(piece);
        (decoded.len() <= limit).then_some(()).ok_or(TRUNCATED)
    };
    let inflated =
        (body.chunks(OUTPUT)).try_for_each(|chunk| inflater.inflate_all(chunk, &mut take));
    (inflated.is_ok() && inflater.is_finished()).then_some(decoded)
}
