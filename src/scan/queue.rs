//! A queue of bytes that are held back, kept in the buffers that they arrived in.

use std::collections::VecDeque;

use bytes::Bytes;

/// Smaller pieces are joined, so that a trickle neither fills the queue nor pins many buffers.
const SMALL: usize = 1024;

#[derive(Default)]
pub struct HoldbackQueue {
    pieces: VecDeque<Bytes>,
    /// The stream position of the first byte here.
    start: u64,
    /// Bytes before this position may go out.
    released: u64,
    end: u64,
}

impl HoldbackQueue {
    pub fn push(&mut self, piece: Bytes) {
        self.end += piece.len() as u64;
        match self.pieces.back_mut() {
            _ if piece.is_empty() => {}
            Some(last) if last.len() + piece.len() < SMALL => {
                *last = [last.as_ref(), piece.as_ref()].concat().into();
            }
            _ => self.pieces.push_back(piece),
        }
    }

    pub fn release(&mut self, position: u64) {
        self.released = self.released.max(position.min(self.end));
    }

    /// The next released piece, and its position.
    pub fn pop(&mut self) -> Option<(u64, Bytes)> {
        let free = self.released - self.start;
        let first = self.pieces.front_mut().filter(|_| free > 0)?;
        let piece = if free < first.len() as u64 {
            first.split_to(free as usize)
        } else {
            self.pieces.pop_front()?
        };
        let position = self.start;
        self.start += piece.len() as u64;
        Some((position, piece))
    }

    pub fn released(&self) -> u64 {
        self.released
    }
}
