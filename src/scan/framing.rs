//! Finds where length-delimited messages end. Their last bytes may look like the start of a
//! secret, but the origin may send no more until the client has had them.

use super::Error;

pub struct Framing {
    kind: Kind,
    prefix: Vec<u8>,
    /// What is still to come of the current message, after its prefix.
    left: usize,
}

#[derive(Clone, Copy)]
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
            } else {
                at += 1;
                match self.kind {
                    Kind::Grpc => self.grpc_prefix(byte)?,
                    Kind::Amazon => self.amazon_prefix(byte),
                    Kind::Git if byte.is_ascii_hexdigit() => self.git_prefix(byte),
                    // Git's plain files share the media type's start, and have no framing.
                    Kind::Git | Kind::None => {
                        self.kind = Kind::None;
                        break;
                    }
                }
            }
            if self.left == 0 && self.prefix.is_empty() {
                end = Some(at);
            }
        }
        Ok(end)
    }

    fn grpc_prefix(&mut self, byte: u8) -> Result<(), Error> {
        self.prefix.push(byte);
        match *self.prefix.as_slice() {
            // The top bit marks gRPC-Web's trailers.
            [flags] if flags & 0x7f != 0 => {
                return Err(Error::Unreadable(
                    "a gRPC message is compressed or malformed",
                ));
            }
            [_, a, b, c, d] => {
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.prefix.clear();
            }
            _ => {}
        }
        Ok(())
    }

    fn amazon_prefix(&mut self, byte: u8) {
        self.prefix.push(byte);
        if let &[a, b, c, d] = self.prefix.as_slice() {
            self.left = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
            self.prefix.clear();
        }
    }

    fn git_prefix(&mut self, byte: u8) {
        self.prefix.push(byte);
        let mut length = [0; 2];
        // This succeeds once there are four digits.
        if hex::decode_to_slice(&self.prefix, &mut length).is_ok() {
            self.left = usize::from(u16::from_be_bytes(length)).saturating_sub(4);
            self.prefix.clear();
        }
    }
}
