//! Reads a client's header blocks before h2 does.
//!
//! h2 resets a stream whose headers it cannot represent, such as a query with a bare `"`, and tells
//! nobody. Such a block is rewritten here, so that the request is either served or refused with a
//! reason and a record. Until a connection has sent one, no byte is changed. The gateway judges
//! only what h2 then parses, so a mistake here cannot get a request past the policy.

use std::borrow::Cow;
use std::io;
use std::mem;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::ReadBuf;

use super::frames::{CONTINUATION, END_HEADERS, FRAME_HEADER, HEADERS, PREFACE};
use super::hpack::HpackDecoder;
use super::request_fields::RequestFields;

const END_STREAM: u8 = 1;
const PADDED: u8 = 8;
const PRIORITY: u8 = 0x20;
/// The default SETTINGS_MAX_FRAME_SIZE.
const MAX_FRAME: usize = 16 * 1024;
/// The most frames that h2 accepts for one block of `MAX_HEADER_LIST`.
const MAX_FRAMES: usize = 12;

#[derive(Default)]
pub struct HeaderFilter {
    decoder: HpackDecoder,
    /// How many more bytes pass unread.
    skip: u64,
    last_stream: u32,
    /// h2 has missed a block, so its dynamic table is stale and every later block is rewritten.
    is_rewriting: bool,
    /// A rewritten block may be far larger than the original. The session gets a turn after each,
    /// so that its request is charged to the sandbox before the next is expanded.
    must_yield: bool,
    unscanned: BytesMut,
    scanned: Bytes,
}

struct FrameHeader {
    length: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

enum BlockError {
    Incomplete,
    /// The connection has broken the protocol, and h2 will end it.
    Invalid,
}

/// How many bytes pass unchanged, how many after those are replaced, and by what.
type Scan = (usize, usize, Vec<u8>);

impl HeaderFilter {
    pub fn new() -> Self {
        Self {
            skip: PREFACE as u64,
            ..Self::default()
        }
    }

    /// Fills `buf` with what h2 is to read. `read` reads from the client.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
        mut read: impl FnMut(&mut Context<'_>, &mut ReadBuf<'_>) -> Poll<io::Result<()>>,
    ) -> Poll<io::Result<()>> {
        loop {
            if !self.scanned.is_empty() {
                let piece = self
                    .scanned
                    .split_to(self.scanned.len().min(buf.remaining()));
                buf.put_slice(&piece);
                if self.scanned.is_empty() {
                    self.scanned = Bytes::new();
                }
                return Poll::Ready(Ok(()));
            }
            if mem::take(&mut self.must_yield) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if self.scan_held() {
                continue;
            }
            let before = buf.filled().len();
            ready!(read(cx, buf))?;
            let (_, new) = buf.filled().split_at(before);
            if new.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let (passed, replaced, replacement) = match self.unscanned.is_empty() {
                true => self.scan(new),
                false => Scan::default(),
            };
            (self.unscanned).extend_from_slice(new.split_at(passed + replaced).1);
            self.scanned = replacement.into();
            buf.set_filled(before + passed);
            if passed > 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Returns whether any bytes have become ready for h2.
    fn scan_held(&mut self) -> bool {
        if self.unscanned.is_empty() {
            return false;
        }
        let mut held = mem::take(&mut self.unscanned);
        let (passed, replaced, replacement) = self.scan(&held);
        self.scanned = [held.split_at(passed).0, &replacement].concat().into();
        held.advance(passed + replaced);
        if !held.is_empty() {
            self.unscanned = held;
        }
        !self.scanned.is_empty()
    }

    /// Stops at an incomplete frame header or block, or after a rewritten block.
    fn scan(&mut self, bytes: &[u8]) -> Scan {
        let mut passed = 0;
        loop {
            let skipped = self.skip.min((bytes.len() - passed) as u64);
            self.skip -= skipped;
            passed += skipped as usize;
            let (_, rest) = bytes.split_at(passed);
            let Some(frame) = FrameHeader::parse(rest) else {
                return (passed, 0, Vec::new());
            };
            if frame.kind != HEADERS {
                self.skip = (FRAME_HEADER + frame.length) as u64;
                continue;
            }
            self.skip = match self.filter_block(&frame, rest) {
                Ok((length, None)) => length as u64,
                Ok((length, Some(frames))) => return (passed, length, frames),
                Err(BlockError::Incomplete) => return (passed, 0, Vec::new()),
                Err(BlockError::Invalid) => u64::MAX,
            };
        }
    }

    /// Returns the length of the block's frames, and the frames that replace them, if any do.
    fn filter_block(
        &mut self,
        first: &FrameHeader,
        bytes: &[u8],
    ) -> Result<(usize, Option<Vec<u8>>), BlockError> {
        let (length, block) = read_block(first, bytes)?;
        let is_request = first.stream > self.last_stream;
        self.last_stream = self.last_stream.max(first.stream);
        let mut fields = RequestFields::new();
        let decoded = self.decoder.decode(&block, |name, value| match is_request {
            true => fields.add(name, value),
            false => fields.add_trailer(name, value),
        });
        decoded.ok_or(BlockError::Invalid)?;
        let (block, is_changed) = match is_request {
            true => fields.finish(first.flags & END_STREAM != 0),
            false => (fields.into_trailers(), false),
        };
        self.is_rewriting |= is_changed;
        self.must_yield = self.is_rewriting;
        Ok((length, self.is_rewriting.then(|| frames(first, &block))))
    }
}

impl FrameHeader {
    /// RFC 9113 §4.1.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let [high, middle, low, kind, flags, stream @ ..] = *bytes.first_chunk::<FRAME_HEADER>()?;
        Some(Self {
            length: u32::from_be_bytes([0, high, middle, low]) as usize,
            kind,
            flags,
            stream: u32::from_be_bytes(stream) & (u32::MAX >> 1),
        })
    }
}

/// The length of the frames that make up the block at the start of `bytes`, and their content.
fn read_block<'a>(
    first: &FrameHeader,
    bytes: &'a [u8],
) -> Result<(usize, Cow<'a, [u8]>), BlockError> {
    let (mut fragments, mut rest) = ([&[][..]; MAX_FRAMES], bytes);
    for (index, fragment) in fragments.iter_mut().enumerate() {
        let frame = FrameHeader::parse(rest).ok_or(BlockError::Incomplete)?;
        let belongs = index == 0 || (frame.kind == CONTINUATION && frame.stream == first.stream);
        if !belongs || frame.length > MAX_FRAME {
            return Err(BlockError::Invalid);
        }
        let whole = rest.split_off(..FRAME_HEADER + frame.length);
        *fragment = whole
            .ok_or(BlockError::Incomplete)?
            .split_at(FRAME_HEADER)
            .1;
        if index == 0 {
            *fragment = header_fragment(first.flags, fragment).ok_or(BlockError::Invalid)?;
        }
        if frame.flags & END_HEADERS != 0 {
            let block = match index {
                0 => Cow::Borrowed(*fragment),
                _ => Cow::Owned(fragments.concat()),
            };
            return Ok((bytes.len() - rest.len(), block));
        }
    }
    Err(BlockError::Invalid)
}

/// The payload of a HEADERS frame without its padding and priority (RFC 9113 §6.2).
fn header_fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    let mut padding = 0;
    if flags & PADDED != 0 {
        padding = usize::from(*payload.split_off_first()?);
    }
    let start = if flags & PRIORITY != 0 { 5 } else { 0 };
    payload.get(start..payload.len().checked_sub(padding)?)
}

fn frames(first: &FrameHeader, mut block: &[u8]) -> Vec<u8> {
    let (mut out, mut kind, mut flags) = (Vec::new(), HEADERS, first.flags & END_STREAM);
    loop {
        let fragment;
        (fragment, block) = block.split_at(block.len().min(MAX_FRAME));
        let [_, high, middle, low] = (fragment.len() as u32).to_be_bytes();
        let end = if block.is_empty() { END_HEADERS } else { 0 };
        out.extend([high, middle, low, kind, flags | end]);
        out.extend(first.stream.to_be_bytes());
        out.extend_from_slice(fragment);
        if block.is_empty() {
            return out;
        }
        (kind, flags) = (CONTINUATION, 0);
    }
}
