//! Finds where length-delimited messages end. Their last bytes may look like the start of a secret,
//! but cannot be held back: the sender may wait for an answer before it sends more.

use super::ScanError;
use crate::common::headers::parse_digits;

pub struct MessageFraming {
    kind: FramingKind,
    prefix: Vec<u8>,
    /// The bytes remaining in the current message, after its prefix.
    remaining: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum FramingKind {
    /// gRPC and Connect: a flag byte and a 32-bit length.
    Grpc,
    /// Git's pkt-line: four hex digits, which count themselves.
    Git,
    /// Amazon's event stream: a 32-bit length, which counts itself.
    Amazon,
    None,
}

impl MessageFraming {
    /// `media_type` is in lower case, without parameters.
    pub fn of(media_type: &str) -> Self {
        let kind = match media_type.strip_prefix("application/").unwrap_or_default() {
            name if name.starts_with("grpc-web-text") => FramingKind::None,
            name if name.starts_with("grpc") || name.starts_with("connect+") => FramingKind::Grpc,
            name if name.starts_with("x-git-") => FramingKind::Git,
            "vnd.amazon.eventstream" => FramingKind::Amazon,
            _ => FramingKind::None,
        };
        Self {
            kind,
            prefix: Vec::new(),
            remaining: 0,
        }
    }

    /// The offset in `chunk` at which its last finished message ends.
    pub fn last_end(&mut self, chunk: &[u8]) -> Result<Option<usize>, ScanError> {
        let (mut at, mut end) = (0, None);
        while let Some(&byte) = chunk.get(at) {
            if self.remaining > 0 {
                let taken = self.remaining.min(chunk.len() - at);
                self.remaining -= taken;
                at += taken;
            } else if self.kind == FramingKind::None
                || (self.kind == FramingKind::Git && !byte.is_ascii_hexdigit())
            {
                // Git's plain files share this media type prefix, and have no framing.
                self.kind = FramingKind::None;
                break;
            } else {
                at += 1;
                if let Some(length) = self.read_prefix(byte)? {
                    self.remaining = length;
                    self.prefix.clear();
                }
            }
            if self.remaining == 0 && self.prefix.is_empty() {
                end = Some(at);
            }
        }
        Ok(end)
    }

    /// Returns the length of the rest of the message, once `byte` completes its prefix.
    fn read_prefix(&mut self, byte: u8) -> Result<Option<usize>, ScanError> {
        self.prefix.push(byte);
        let length = match (self.kind, self.prefix.as_slice()) {
            // The other two bits mark the trailers of gRPC-Web and of Connect.
            (FramingKind::Grpc, [flags]) if flags & 0x7d != 0 => {
                let why = "a gRPC message is malformed, or its `grpc-encoding` is not gzip, \
                           deflate, br or zstd";
                return Err(ScanError::Unreadable(why));
            }
            (FramingKind::Grpc, &[_, a, b, c, d]) => Some(u32::from_be_bytes([a, b, c, d]).into()),
            (FramingKind::Amazon, &[a, b, c, d]) => {
                Some(u32::from_be_bytes([a, b, c, d]).saturating_sub(4).into())
            }
            (FramingKind::Git, digits @ [_, _, _, _]) => {
                parse_digits(digits, 16).map(|n| n.saturating_sub(4))
            }
            _ => None,
        };
        Ok(length.map(|length: u64| length as usize))
    }
}
