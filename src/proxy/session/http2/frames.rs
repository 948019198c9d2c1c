//! Tracks the frames that an HTTP/2 client sends (RFC 9113 §4.1), to find memory that h2 holds but
//! does not report: unfinished header blocks and small DATA frames.

use crate::proxy::quota::FRAME_OVERHEAD;

pub const PREFACE: usize = 24;
pub const FRAME_HEADER: usize = 9;
const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
const PUSH_PROMISE: u8 = 5;
pub const CONTINUATION: u8 = 9;
pub const END_HEADERS: u8 = 4;

#[derive(Default)]
pub struct FrameTracker {
    payload_left: usize,
    header: [u8; FRAME_HEADER],
    filled: usize,
    /// The current frame is the last of a header block.
    ends_block: bool,
    blocks: u64,
    pub unfinished: Option<HeaderBlock>,
    /// DATA frames that are smaller than their overhead.
    pub small_frames: usize,
    /// The last write had to wait for the client to read.
    pub is_blocked: bool,
    /// A write has gone through since the last check.
    pub has_written: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeaderBlock {
    pub number: u64,
    /// The block spans several frames, and h2 holds the earlier ones decoded.
    pub is_continued: bool,
}

impl FrameTracker {
    pub fn new() -> Self {
        Self {
            payload_left: PREFACE,
            ..Self::default()
        }
    }

    pub fn read(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            if self.payload_left > 0 {
                return;
            }
            if self.ends_block {
                self.unfinished = None;
            }
            bytes = bytes.split_at(skipped).1;
            let (_, room) = self.header.split_at_mut(self.filled);
            let (taken, rest) = bytes.split_at(room.len().min(bytes.len()));
            room.split_at_mut(taken.len()).0.copy_from_slice(taken);
            self.filled += taken.len();
            if self.filled < FRAME_HEADER {
                return;
            }
            bytes = rest;
            self.begin_frame();
        }
    }

    fn begin_frame(&mut self) {
        let [high, middle, low, kind, flags, ..] = self.header;
        self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
        self.filled = 0;
        let has_headers = matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION);
        self.ends_block = has_headers && flags & END_HEADERS != 0;
        if has_headers && self.unfinished.is_none() {
            self.blocks += 1;
            self.unfinished = Some(HeaderBlock {
                number: self.blocks,
                is_continued: !self.ends_block,
            });
        }
        self.small_frames += usize::from(kind == DATA && self.payload_left < FRAME_OVERHEAD);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, length: u16) -> Vec<u8> {
        let [high, low] = length.to_be_bytes();
        let mut frame = vec![0, high, low, kind, flags, 0, 0, 0, 1];
        frame.resize(FRAME_HEADER + usize::from(length), HEADERS);
        frame
    }

    #[test]
    fn a_block_is_unfinished_until_its_last_byte_however_the_bytes_come() {
        let bytes = [
            vec![HEADERS; PREFACE],
            frame(HEADERS, END_HEADERS, 0),
            frame(DATA, END_HEADERS, 300),
            frame(DATA, 0, 1),
            frame(HEADERS, 0, 20),
            frame(CONTINUATION, 0, 0),
            frame(CONTINUATION, END_HEADERS, 5),
        ]
        .concat();
        let (last, most) = bytes.split_last().unwrap();
        for size in 1..=bytes.len() {
            let mut frames = FrameTracker::new();
            most.chunks(size).for_each(|piece| frames.read(piece));
            let block = HeaderBlock {
                number: 2,
                is_continued: true,
            };
            assert_eq!((frames.unfinished, frames.small_frames), (Some(block), 1));
            frames.read(&[*last]);
            assert_eq!(frames.unfinished, None);
        }
    }
}
