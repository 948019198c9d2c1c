//! Parses WebSocket frame headers (RFC 6455 §5.2), for masking and for the leak guard.

use super::ScanError;

/// The opcode of a close frame, and the lowest opcode of a control frame.
pub const CLOSE: u8 = 8;

#[derive(Clone, Copy)]
pub enum FrameSender {
    Client,
    Origin,
}

pub struct FrameHeader {
    pub fin: bool,
    pub opcode: u8,
    /// All zero in an origin's frames, which have no masking key.
    pub key: [u8; 4],
    pub header_len: usize,
    pub payload_len: u64,
}

impl FrameHeader {
    /// Returns `None` until `bytes` holds the whole header, and for a control frame its payload
    /// too. A frame that cannot be searched is an error as soon as two bytes have arrived.
    pub fn parse(bytes: &[u8], sender: FrameSender) -> Result<Option<Self>, ScanError> {
        let &[first, second, ref rest @ ..] = bytes else {
            return Ok(None);
        };
        let (fin, has_reserved_bits, opcode) = (first & 0x80 != 0, first & 0x70 != 0, first & 0x0f);
        let (has_key, short_len) = (second & 0x80 != 0, second & 0x7f);
        let (is_control, is_long) = (opcode >= CLOSE, short_len > 125);
        let unreadable = |why| Err(ScanError::Unreadable(why));
        match sender {
            FrameSender::Client if has_reserved_bits || !has_key || (is_control && is_long) => {
                return unreadable("a WebSocket frame is compressed or malformed");
            }
            FrameSender::Origin if has_reserved_bits || has_key => {
                return unreadable("a WebSocket frame is compressed or scrambled");
            }
            FrameSender::Origin if is_control && (is_long || !fin) => {
                return unreadable("a WebSocket control frame is malformed");
            }
            _ => {}
        }

        let complete = || {
            let (payload_len, rest) = match short_len {
                126 => read_length::<2>(rest)?,
                127 => read_length::<8>(rest)?,
                _ => (short_len.into(), rest),
            };
            let (&key, payload) = match has_key {
                true => rest.split_first_chunk()?,
                false => (&[0; 4], rest),
            };
            (!is_control || payload.len() as u64 == payload_len).then_some(Self {
                fin,
                opcode,
                key,
                header_len: bytes.len() - payload.len(),
                payload_len,
            })
        };
        Ok(complete())
    }

    pub fn is_control(&self) -> bool {
        self.opcode >= CLOSE
    }
}

fn read_length<const N: usize>(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = bytes.split_first_chunk::<N>()?;
    Some((digits.iter().fold(0, |n, &b| n << 8 | u64::from(b)), rest))
}
