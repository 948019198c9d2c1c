//! gzip (RFC 1952) and deflate. flate2's own readers buffer, and so cannot report when the input so
//! far is fully inflated.

use flate2::{Decompress, FlushDecompress, Status};

use super::CORRUPT;
use crate::scan::ScanError;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_HEADER: usize = 128 * 1024;
/// The marker that a compressor writes when it flushes an event.
const FLUSH: &[u8] = &[0, 0, 0xff, 0xff];

pub struct DeflateDecoder {
    is_gzip: bool,
    state: InflateState,
    /// Whether a gzip member has been seen.
    begun: bool,
}

enum InflateState {
    /// The part of a gzip header that has arrived.
    Header(Vec<u8>),
    /// Nothing of a deflate body has come yet.
    Start,
    Data(Decompress),
    /// How much of a gzip member's checksum and length is still to come.
    Footer(usize),
    /// Bytes after the end, which clients ignore or refuse.
    Trailing,
}

impl DeflateDecoder {
    pub fn gzip() -> Self {
        Self {
            is_gzip: true,
            state: InflateState::Header(Vec::new()),
            begun: false,
        }
    }

    pub fn deflate() -> Self {
        Self {
            is_gzip: false,
            state: InflateState::Start,
            begun: false,
        }
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), ScanError> {
        let read = match &mut self.state {
            InflateState::Data(data) => {
                let (read, written, ended) = decompress(data, input, output).ok_or(CORRUPT)?;
                if ended {
                    self.state = match self.is_gzip {
                        true => InflateState::Footer(8),
                        false => InflateState::Trailing,
                    };
                } else if read + written == 0 && !input.is_empty() {
                    return Err(CORRUPT);
                }
                return Ok((read, written));
            }
            _ if input.is_empty() => 0,
            InflateState::Start => {
                self.state = InflateState::Data(Decompress::new(is_zlib(input)));
                0
            }
            InflateState::Header(header) => {
                let old = header.len();
                header.extend_from_slice(input);
                if !GZIP_MAGIC.starts_with(header.get(..2).unwrap_or(header)) {
                    if !self.begun {
                        return Err(ScanError::Unreadable("it is labelled gzip, but is not"));
                    }
                    self.state = InflateState::Trailing;
                    input.len()
                } else if let Some(length) = header_length(header) {
                    self.state = InflateState::Data(Decompress::new(false));
                    self.begun = true;
                    length - old
                } else if header.len() > MAX_HEADER {
                    return Err(CORRUPT);
                } else {
                    input.len()
                }
            }
            InflateState::Footer(left) => {
                let read = input.len().min(*left);
                *left -= read;
                if *left == 0 {
                    self.state = InflateState::Header(Vec::new());
                }
                read
            }
            InflateState::Trailing => input.len(),
        };
        Ok((read, 0))
    }

    pub fn is_finished(&self) -> bool {
        match &self.state {
            InflateState::Header(header) => self.begun && header.is_empty(),
            InflateState::Trailing => true,
            InflateState::Start | InflateState::Data(_) | InflateState::Footer(_) => false,
        }
    }

    pub fn in_clear_text(&self) -> bool {
        match &self.state {
            InflateState::Header(header) => !header.is_empty(),
            InflateState::Trailing => true,
            InflateState::Start | InflateState::Data(_) | InflateState::Footer(_) => false,
        }
    }
}

/// Returns how many bytes were read and written and whether the stream ended, or `None` if the
/// data is corrupt.
pub fn decompress(
    zlib: &mut Decompress,
    input: &[u8],
    output: &mut [u8],
) -> Option<(usize, usize, bool)> {
    let (read, written) = (zlib.total_in(), zlib.total_out());
    let status = zlib.decompress(input, output, FlushDecompress::None).ok()?;
    let (read, written) = (zlib.total_in() - read, zlib.total_out() - written);
    Some((read as usize, written as usize, status == Status::StreamEnd))
}

pub fn until_flush(input: &[u8]) -> usize {
    memchr::memmem::find(input, FLUSH).map_or(input.len(), |at| at + FLUSH.len())
}

/// Raw deflate could begin with this byte only in a stored block with nonzero padding.
fn is_zlib(start: &[u8]) -> bool {
    start.first().is_some_and(|byte| byte & 0x0f == 8)
}

/// The length of the gzip header that starts `bytes`, once it is complete.
fn header_length(bytes: &[u8]) -> Option<usize> {
    const CHECKSUM: u8 = 2;
    const EXTRA: u8 = 4;
    const NAME: u8 = 8;
    const COMMENT: u8 = 16;

    let ([_, _, _, flags, ..], mut rest) = bytes.split_first_chunk::<10>()?;
    if flags & EXTRA != 0 {
        let (length, after) = rest.split_first_chunk()?;
        rest = after.get(usize::from(u16::from_le_bytes(*length))..)?;
    }
    for field in [NAME, COMMENT] {
        if flags & field != 0 {
            rest = rest.get(memchr::memchr(0, rest)? + 1..)?;
        }
    }
    if flags & CHECKSUM != 0 {
        rest = rest.get(2..)?;
    }
    Some(bytes.len() - rest.len())
}
