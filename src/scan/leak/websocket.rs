//! Unscrambles the frames that a client sends on a WebSocket (RFC 6455, section 5).

use super::Finding;
use super::search::Search;

const CLOSE: u8 = 8;

#[derive(Default)]
pub struct WebSocket {
    /// An unfinished frame header, or an unfinished control frame.
    header: Vec<u8>,
    /// What is still to come of a data frame's payload.
    left: u64,
    /// Turned so that it starts at the next byte.
    key: [u8; 4],
    fin: bool,
}

impl WebSocket {
    /// Reads no further than a frame's end, and says how far.
    pub fn feed(&mut self, input: &[u8], search: &mut Search) -> Result<usize, Finding> {
        if self.left > 0 {
            let (payload, _) = input.split_at(self.left.min(input.len() as u64) as usize);
            self.left -= payload.len() as u64;
            search.push(&unscramble(payload, self.key), self.fin && self.left == 0);
            self.key.rotate_left(payload.len() % 4);
            return Ok(payload.len());
        }
        for (at, &byte) in input.iter().enumerate() {
            self.header.push(byte);
            if self.read_header(search)?.is_some() {
                self.header.clear();
                return Ok(at + 1);
            }
        }
        Ok(input.len())
    }

    /// Whether bytes have been read that are not yet searched.
    pub fn is_midway(&self) -> bool {
        !self.header.is_empty()
    }

    /// `None` until the header is complete.
    fn read_header(&mut self, search: &mut Search) -> Result<Option<()>, Finding> {
        let &[first, second, ref rest @ ..] = self.header.as_slice() else {
            return Ok(None);
        };
        let (fin, opcode, short) = (first & 0x80 != 0, first & 0x0f, second & 0x7f);
        if first & 0x70 != 0 || second & 0x80 == 0 || (opcode >= CLOSE && short > 125) {
            return Err(Finding::Unreadable(
                "a WebSocket frame is compressed or malformed",
            ));
        }
        let extended = match short {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let parts = rest.split_at_checked(extended);
        let parts = parts.and_then(|(length, rest)| Some((length, rest.split_first_chunk()?)));
        let Some((length, (&key, payload))) = parts else {
            return Ok(None);
        };
        if opcode >= CLOSE {
            let complete = payload.len() == usize::from(short);
            return Ok(complete.then(|| search.aside(&unscramble(payload, key))));
        }
        self.left = match length {
            [] => short.into(),
            _ => length
                .iter()
                .fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
        };
        (self.key, self.fin) = (key, fin);
        search.push(&[], fin && self.left == 0);
        Ok(Some(()))
    }
}

fn unscramble(payload: &[u8], key: [u8; 4]) -> Vec<u8> {
    let mut plain = payload.to_vec();
    let (words, rest) = plain.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(key)).to_ne_bytes();
    }
    rest.iter_mut()
        .zip(key)
        .for_each(|(byte, key)| *byte ^= key);
    plain
}
