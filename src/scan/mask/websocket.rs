//! Masks the frames that an origin sends on a WebSocket (RFC 6455, section 5), keeping their
//! lengths and their order.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use super::patterns::LetterCase;
use super::scanner::{SecretScanner, overwrite};
use super::{EchoCounter, JsonFieldMasker, MAX_HELD_BACK, Masker, ScanError, count_echoes};
use crate::scan::websocket::{CLOSE, FrameHeader, FrameSender};

/// RFC 6455 §7.4.1. Older clients do not accept 1014, the status for a bad gateway.
const PROTOCOL_ERROR: u16 = 1002;
const CLOSE_REASON: &[u8] = b"The Keystile egress gateway cannot read the origin's next frame";

#[derive(Default)]
pub struct WebSocketMasker {
    masker: Masker,
    hits: EchoCounter,
    /// Sees the payloads of data frames, joined.
    scanner: SecretScanner,
    fields: Option<JsonFieldMasker>,
    /// An unfinished frame header, or an unfinished control frame.
    header: Vec<u8>,
    /// The bytes remaining in a data frame's payload.
    remaining: u64,
    /// Whether that frame ends its message.
    fin: bool,
    /// The stream's bytes from position `sent` on.
    held_back: BytesMut,
    sent: u64,
    /// The stream positions of the payload bytes that may still be masked.
    pieces: VecDeque<PayloadSpan>,
}

struct PayloadSpan {
    in_payload: u64,
    in_stream: u64,
    len: usize,
}

impl Masker {
    pub fn websocket(&self, hits: EchoCounter) -> WebSocketMasker {
        WebSocketMasker {
            scanner: SecretScanner::new(self.clone()),
            masker: self.clone(),
            hits,
            ..WebSocketMasker::default()
        }
    }
}

impl WebSocketMasker {
    pub fn with_fields(self, fields: Option<JsonFieldMasker>) -> Self {
        Self { fields, ..self }
    }

    /// Takes the origin's next bytes, and returns what may be sent to the client now.
    pub fn push(&mut self, bytes: Bytes) -> Result<Bytes, ScanError> {
        if self.masker.is_empty() && self.fields.is_none() {
            return Ok(bytes);
        }
        self.held_back.reserve(bytes.len());
        let mut rest = bytes.as_ref();
        while let Some((&byte, after)) = rest.split_first() {
            if self.remaining == 0 {
                self.header_byte(byte)?;
                rest = after;
            } else {
                let length = self.remaining.min(rest.len() as u64);
                let (payload, after) = rest.split_at(length as usize);
                self.payload(payload);
                rest = after;
            }
        }

        let free = self.pieces.front().map_or(self.held_back.len(), |piece| {
            (piece.in_stream - self.sent) as usize
        });
        if self.held_back.len() - free > MAX_HELD_BACK {
            let why = "too many frames interrupt a WebSocket message";
            return Err(ScanError::Unreadable(why));
        }
        self.sent += free as u64;
        if free == self.held_back.len() {
            // An idle socket keeps no buffer.
            return Ok(std::mem::take(&mut self.held_back).freeze());
        }
        Ok(self.held_back.split_to(free).freeze())
    }

    /// After an error, the last bytes for the client: the frames before the error, and a Close
    /// frame unless one of them is unfinished. What may begin a secret is overwritten.
    pub fn close(&mut self) -> Bytes {
        for piece in self.pieces.drain(..) {
            let at = (piece.in_stream - self.sent) as usize;
            if let Some(bytes) = self.held_back.get_mut(at..at + piece.len) {
                bytes.fill(b'*');
            }
        }
        if self.remaining == 0 {
            let header = [0x80 | CLOSE, 2 + CLOSE_REASON.len() as u8];
            let frame = [&header, &PROTOCOL_ERROR.to_be_bytes(), CLOSE_REASON].concat();
            self.held_back.extend_from_slice(&frame);
        }
        std::mem::take(&mut self.held_back).freeze()
    }

    fn header_byte(&mut self, byte: u8) -> Result<(), ScanError> {
        self.header.push(byte);
        let Some(frame) = FrameHeader::parse(&self.header, FrameSender::Origin)? else {
            return Ok(());
        };
        let (header, payload) = self.header.split_at(frame.header_len);
        self.held_back.extend_from_slice(header);
        let ends_message = if frame.is_control() {
            let masked = (self.masker).mask_complete(payload, LetterCase::Exact, &self.hits);
            (self.held_back).extend_from_slice(masked.as_deref().unwrap_or(payload));
            frame.opcode == CLOSE
        } else {
            (self.remaining, self.fin) = (frame.payload_len, frame.fin);
            self.remaining == 0 && self.fin
        };
        self.header.clear();
        if ends_message {
            self.search(&[], true);
        }
        Ok(())
    }

    fn payload(&mut self, payload: &[u8]) {
        self.pieces.push_back(PayloadSpan {
            in_payload: self.scanner.seen(),
            in_stream: self.sent + self.held_back.len() as u64,
            len: payload.len(),
        });
        let masked = self.fields.as_mut().and_then(|fields| fields.mask(payload));
        (self.held_back).extend_from_slice(masked.as_deref().unwrap_or(payload));
        self.remaining -= payload.len() as u64;
        self.search(payload, self.fin && self.remaining == 0);
    }

    fn search(&mut self, payload: &[u8], last: bool) {
        let found = self.scanner.scan(payload, last);
        count_echoes(&self.hits, found.count);
        if let Some(fields) = self.fields.as_mut().filter(|_| last) {
            fields.restart();
        }
        if let Some(first) = found.spans.first() {
            let touched = |piece: &&PayloadSpan| piece.in_payload + piece.len as u64 > first.start;
            for piece in self.pieces.iter().rev().take_while(touched) {
                let at = (piece.in_stream - self.sent) as usize;
                if let Some(bytes) = self.held_back.get_mut(at..at + piece.len) {
                    overwrite(bytes, piece.in_payload, &found.spans);
                }
            }
        }

        while let Some(piece) = self.pieces.front_mut() {
            let settled = self.scanner.clean_until().saturating_sub(piece.in_payload);
            if settled < piece.len as u64 {
                piece.in_payload += settled;
                piece.in_stream += settled;
                piece.len -= settled as usize;
                break;
            }
            self.pieces.pop_front();
        }
    }
}
