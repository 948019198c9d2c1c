//! Unmasks and searches the frames that a client sends on a WebSocket (RFC 6455 §5.3).

use super::LeakFinding;
use super::search::LeakScanner;
use crate::scan::websocket::{FrameHeader, FrameSender};

#[derive(Default)]
pub struct ClientFrameDecoder {
    /// An unfinished frame header, or an unfinished control frame.
    header: Vec<u8>,
    /// The bytes remaining in a data frame's payload.
    remaining: u64,
    /// The masking key, rotated so that it starts at the next byte.
    key: [u8; 4],
    fin: bool,
}

impl ClientFrameDecoder {
    /// Reads at most to the end of a frame, and returns how many bytes it read.
    pub fn feed(&mut self, input: &[u8], search: &mut LeakScanner) -> Result<usize, LeakFinding> {
        if self.remaining > 0 {
            let (payload, _) = input.split_at(self.remaining.min(input.len() as u64) as usize);
            self.remaining -= payload.len() as u64;
            search.push(&unmask(payload, self.key), self.fin && self.remaining == 0);
            self.key.rotate_left(payload.len() % 4);
            return Ok(payload.len());
        }
        for (at, &byte) in input.iter().enumerate() {
            self.header.push(byte);
            let Some(frame) = FrameHeader::parse(&self.header, FrameSender::Client)? else {
                continue;
            };
            if frame.is_control() {
                let (_, payload) = self.header.split_at(frame.header_len);
                search.search_standalone(&unmask(payload, frame.key));
            } else {
                (self.remaining, self.key, self.fin) = (frame.payload_len, frame.key, frame.fin);
                search.push(&[], self.fin && self.remaining == 0);
            }
            self.header.clear();
            return Ok(at + 1);
        }
        Ok(input.len())
    }

    /// Whether bytes have been read that are not yet searched.
    pub fn has_partial_frame(&self) -> bool {
        !self.header.is_empty()
    }
}

fn unmask(payload: &[u8], key: [u8; 4]) -> Vec<u8> {
    let mut plain = payload.to_vec();
    let (words, rest) = plain.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(key)).to_ne_bytes();
    }
    std::iter::zip(rest, key).for_each(|(byte, key)| *byte ^= key);
    plain
}
