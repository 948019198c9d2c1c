//! Finds where length-delimited messages end. Their last bytes may look like the start of a secret,
//! but cannot be held back: the sender may wait for an answer before it sends more.

use super::Error;
use crate::common::message::number;

pub struct Framing {
    kind: Kind,
    prefix: Vec<u8>,
    /// The bytes remaining in the current message, after its prefix.
    left: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A flag byte and a 32-bit length.
    Grpc,
    /// Git's pkt-line: four hex digits, which count themselves.
    Git,
    /// Amazon's event stream: a 32-bit length, which counts itself.
    Amazon,
    None,
}

impl Framing {
    /// `media_type` is in lower case, without parameters.
    pub fn of(media_type: &str) -> Self {
        let kind = match media_type.strip_prefix("application/").unwrap_or_default() {
            name if name.starts_with("grpc-web-text") => Kind::None,
            name if name.starts_with("grpc") => Kind::Grpc,
            name if name.starts_with("x-git-") => Kind::Git,
            "vnd.amazon.eventstream" => Kind::Amazon,
            _ => Kind::None,
        };
        Self {
            kind,
            prefix: Vec::new(),
            left: 0,
        }
    }

    /// The offset in `chunk` at which its last finished message ends.
    pub fn last_end(&mut self, chunk: &[u8]) -> Result<Option<usize>, Error> {
        let (mut at, mut end) = (0, None);
        while let Some(&byte) = chunk.get(at) {
            if self.left > 0 {
                let taken = self.left.min(chunk.len() - at);
                self.left -= taken;
                at += taken;
            } else if self.kind == Kind::None
                || (self.kind == Kind::Git && !byte.is_ascii_hexdigit())
            {
                // Git's plain files share this media type prefix, and have no framing.
                self.kind = Kind::None;
                break;
            } else {
                at += 1;
                if let Some(length) = self.read_prefix(byte)? {
                    self.left = length;
                    self.prefix.clear();
                }
            }
            if self.left == 0 && self.prefix.is_empty() {
                end = Some(at);
            }
        }
        Ok(end)
    }

    /// Returns the length of the rest of the message, once `byte` completes its prefix.
    fn read_prefix(&mut self, byte: u8) -> Result<Option<usize>, Error> {
        self.prefix.push(byte);
        let length = match (self.kind, self.prefix.as_slice()) {
            // The top bit marks gRPC-Web's trailers.
            (Kind::Grpc, [flags]) if flags & 0x7f != 0 => {
                let why = "a gRPC message is compressed or malformed";
                return Err(Error::Unreadable(why));
            }
            (Kind::Grpc, &[_, a, b, c, d]) => Some(u32::from_be_bytes([a, b, c, d]).into()),
            (Kind::Amazon, &[a, b, c, d]) => {
                Some(u32::from_be_bytes([a, b, c, d]).saturating_sub(4).into())
            }
            (Kind::Git, digits @ [_, _, _, _]) => number(digits, 16).map(|n| n.saturating_sub(4)),
            _ => None,
        };
        Ok(length.map(|length: u64| length as usize))
    }
}
