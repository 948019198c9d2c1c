//! Decodes HPACK (RFC 7541). h2 does not expose its own decoder.

use std::collections::VecDeque;

use super::huffman;

/// The default SETTINGS_HEADER_TABLE_SIZE, which the gateway never raises.
const MAX_TABLE: usize = 4096;
/// What a field counts beyond its name and value (§4.1).
pub const ENTRY_OVERHEAD: usize = 32;

/// Appendix A.
#[rustfmt::skip]
const STATIC_TABLE: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"),
    (":path", "/index.html"), (":scheme", "http"), (":scheme", "https"), (":status", "200"),
    (":status", "204"), (":status", "206"), (":status", "304"), (":status", "400"),
    (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""),
    ("accept", ""), ("access-control-allow-origin", ""), ("age", ""), ("allow", ""),
    ("authorization", ""), ("cache-control", ""), ("content-disposition", ""),
    ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""),
    ("date", ""), ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""),
    ("if-match", ""), ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""),
    ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""), ("location", ""),
    ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""),
    ("via", ""), ("www-authenticate", ""),
];

pub struct HpackDecoder {
    /// Newest first. Each is a name and value joined, with the length of the name.
    entries: VecDeque<(Box<[u8]>, usize)>,
    size: usize,
    max_size: usize,
}

impl Default for HpackDecoder {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            size: 0,
            max_size: MAX_TABLE,
        }
    }
}

impl HpackDecoder {
    /// Calls `field` with each name and value. After `None`, the decoder is of no further use.
    pub fn decode(&mut self, mut block: &[u8], mut field: impl FnMut(&[u8], &[u8])) -> Option<()> {
        let mut literal = Vec::new();
        while let Some(&first) = block.first() {
            if first & 0x80 != 0 {
                let (name, value) = self.get(integer(&mut block, 7)?)?;
                field(name, value);
            } else if first & 0xe0 == 0x20 {
                self.max_size = integer(&mut block, 5).filter(|&size| size <= MAX_TABLE)?;
                self.evict();
            } else {
                let is_indexed = first & 0x40 != 0;
                literal.clear();
                literal.reserve(256);
                match integer(&mut block, if is_indexed { 6 } else { 4 })? {
                    0 => string(&mut block, &mut literal)?,
                    index => literal.extend_from_slice(self.get(index)?.0),
                }
                let name_length = literal.len();
                string(&mut block, &mut literal)?;
                let (name, value) = literal.split_at(name_length);
                field(name, value);
                if is_indexed {
                    self.size += literal.len() + ENTRY_OVERHEAD;
                    (self.entries).push_front((literal.as_slice().into(), name_length));
                    self.evict();
                }
            }
        }
        Some(())
    }

    fn get(&self, index: usize) -> Option<(&[u8], &[u8])> {
        let index = index.checked_sub(1)?;
        if let Some((name, value)) = STATIC_TABLE.get(index) {
            return Some((name.as_bytes(), value.as_bytes()));
        }
        let (entry, name_length) = self.entries.get(index - STATIC_TABLE.len())?;
        entry.split_at_checked(*name_length)
    }

    fn evict(&mut self) {
        while self.size > self.max_size
            && let Some((entry, _)) = self.entries.pop_back()
        {
            self.size -= entry.len() + ENTRY_OVERHEAD;
        }
    }
}

/// Appends a field that neither uses nor changes the dynamic table (§6.2.2).
pub fn encode_literal(block: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    block.push(0);
    for text in [name, value] {
        block.push(text.len().min(0x7f) as u8);
        if let Some(mut rest) = text.len().checked_sub(0x7f) {
            while rest >= 0x80 {
                block.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            block.push(rest as u8);
        }
        block.extend_from_slice(text);
    }
}

/// §5.1.
fn integer(block: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let mask = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & mask;
    if value < mask {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// §5.2.
fn string(block: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let is_huffman = block.first()? & 0x80 != 0;
    let length = integer(block, 7)?;
    let bytes = block.split_off(..length)?;
    if is_huffman {
        return huffman::decode(bytes, out);
    }
    out.extend_from_slice(bytes);
    Some(())
}
