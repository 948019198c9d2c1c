//! Checks the fields of an HTTP/2 request (RFC 9113 §8.2, §8.3), and rewrites those that h2 would
//! answer with a bare reset.

use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, Method};

use super::hpack::{ENTRY_OVERHEAD, encode_literal};
use crate::common::Refusal;
use crate::common::headers::parse_digits;
use crate::common::target::escape_target;
use crate::proxy::headers::MAX_HEAD;

/// SETTINGS_MAX_HEADER_LIST_SIZE. It counts 32 bytes more for each field than `MAX_HEAD` does.
pub const MAX_HEADER_LIST: usize = 2 * MAX_HEAD;
/// Leaves room for the fields that a rewrite adds.
const MAX_KEPT: usize = MAX_HEADER_LIST - 512;

/// Carries a fault through h2. A client that sends it only has its own request refused.
const FAULT: HeaderName = HeaderName::from_static("keystile-malformed");
const TOO_LARGE: &str = "too large";
const BAD_NAME: &str = "a header's name is malformed or not in lower case";
const BAD_VALUE: &str = "a header's value holds a control character";
const HOP_BY_HOP: &str = "it has a header that only HTTP/1.1 allows, such as Connection";
const BAD_LENGTH: &str = "Content-Length is not one whole number, or the body is missing";
const BAD_PSEUDO: &str = "a pseudo-header is missing, malformed, repeated, unknown or out of order";
const BAD_TARGET: &str = "its target must start with `/` and hold no space or control character";
const CONNECT: &str = "CONNECT is only for opening a tunnel at the proxy port, over HTTP/1.1";
const FAULTS: [&str; 7] = [
    BAD_NAME, BAD_VALUE, HOP_BY_HOP, BAD_LENGTH, BAD_PSEUDO, BAD_TARGET, CONNECT,
];

const PSEUDO: [&[u8]; 4] = [b":method", b":scheme", b":authority", b":path"];

/// The refusal for a request that `RequestFields` has marked as malformed.
pub fn refusal(headers: &HeaderMap) -> Option<Refusal> {
    let fault = headers.get(FAULT)?;
    if fault == TOO_LARGE {
        return Some(Refusal::HeadTooLarge);
    }
    let why = FAULTS.into_iter().find(|&why| fault == why);
    let why = format!("it is not valid HTTP/2 ({})", why.unwrap_or(BAD_NAME));
    Some(Refusal::BadRequest(why.into()))
}

/// Collects one header block.
#[derive(Default)]
pub struct RequestFields {
    /// The valid fields, encoded as literals.
    block: Vec<u8>,
    size: usize,
    /// Which of `PSEUDO` are in `block`.
    has_pseudo: [bool; 4],
    has_regular: bool,
    length: Option<u64>,
    is_escaped: bool,
    fault: Option<&'static str>,
}

impl RequestFields {
    pub fn new() -> Self {
        Self {
            block: Vec::with_capacity(1024),
            ..Self::default()
        }
    }

    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        self.size += name.len() + value.len() + ENTRY_OVERHEAD;
        let added = match name.starts_with(b":") {
            _ if self.size > MAX_KEPT => Err(TOO_LARGE),
            true => self.add_pseudo(name, value),
            false => self.add_regular(name, value),
        };
        self.fault = self.fault.or(added.err());
    }

    /// Trailers are left for h2 to check, but are cut off once they pass its limit.
    pub fn add_trailer(&mut self, name: &[u8], value: &[u8]) {
        if self.size <= MAX_HEADER_LIST {
            self.size += name.len() + value.len() + ENTRY_OVERHEAD;
            encode_literal(&mut self.block, name, value);
        }
    }

    pub fn into_trailers(self) -> Vec<u8> {
        self.block
    }

    /// Returns a block that h2 accepts, and whether its fields differ from the client's.
    pub fn finish(mut self, ends_stream: bool) -> (Vec<u8>, bool) {
        let [has_method, has_scheme, _, has_path] = self.has_pseudo;
        if !(has_method && has_scheme && has_path) {
            self.fault.get_or_insert(BAD_PSEUDO);
        }
        if ends_stream && self.length.is_some_and(|length| length > 0) {
            self.fault.get_or_insert(BAD_LENGTH);
        }
        let Some(fault) = self.fault else {
            if let Some(length) = self.length {
                let mut digits = itoa::Buffer::new();
                let digits = digits.format(length).as_bytes();
                encode_literal(&mut self.block, b"content-length", digits);
            }
            return (self.block, self.is_escaped);
        };
        let mut block = Vec::new();
        for (is_present, name, value) in [
            (has_method, ":method", "GET"),
            (has_scheme, ":scheme", "https"),
            (has_path, ":path", "/"),
        ] {
            if !is_present {
                encode_literal(&mut block, name.as_bytes(), value.as_bytes());
            }
        }
        block.append(&mut self.block);
        encode_literal(&mut block, FAULT.as_str().as_bytes(), fault.as_bytes());
        (block, true)
    }

    fn add_pseudo(&mut self, name: &[u8], value: &[u8]) -> Result<(), &'static str> {
        let mut slots = PSEUDO.into_iter().zip(&mut self.has_pseudo);
        let slot = slots.find(|(known, is_present)| *known == name && !**is_present);
        let (_, is_present) = slot.filter(|_| !self.has_regular).ok_or(BAD_PSEUDO)?;
        let mut escaped = None;
        match name {
            b":method" if value == b"CONNECT" => return Err(CONNECT),
            b":method" if Method::from_bytes(value).is_ok() => {}
            b":scheme" if http::uri::Scheme::try_from(value).is_ok() => {}
            b":authority" if Authority::try_from(value).is_ok() => {}
            b":path" if is_target(value) => {}
            b":path" => {
                let text = escape_target(value);
                self.size += text.len().saturating_sub(value.len());
                if text.len() >= MAX_HEAD || self.size > MAX_KEPT {
                    return Err(TOO_LARGE);
                }
                if !is_target(text.as_bytes()) {
                    return Err(BAD_TARGET);
                }
                (escaped, self.is_escaped) = (Some(text), true);
            }
            _ => return Err(BAD_PSEUDO),
        }
        *is_present = true;
        let value = escaped.as_ref().map_or(value, String::as_bytes);
        encode_literal(&mut self.block, name, value);
        Ok(())
    }

    fn add_regular(&mut self, name: &[u8], value: &[u8]) -> Result<(), &'static str> {
        self.has_regular = true;
        let is_token = |byte: &u8| {
            matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-') || b"!#$%&'*+.^_`|~".contains(byte)
        };
        if name.is_empty() || !name.iter().all(is_token) {
            return Err(BAD_NAME);
        }
        if (value.iter()).any(|&byte| byte.is_ascii_control() && byte != b'\t') {
            return Err(BAD_VALUE);
        }
        match name {
            b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding"
            | b"upgrade" => return Err(HOP_BY_HOP),
            b"te" if value != b"trailers" => return Err(HOP_BY_HOP),
            // Held back, since h2 enforces it even on a request that is to be refused.
            b"content-length" => {
                let agrees = |&next: &u64| self.length.is_none_or(|first| first == next);
                self.length = Some(parse_digits(value, 10).filter(agrees).ok_or(BAD_LENGTH)?);
            }
            _ => encode_literal(&mut self.block, name, value),
        }
        Ok(())
    }
}

fn is_target(value: &[u8]) -> bool {
    str::from_utf8(value).is_ok() && PathAndQuery::try_from(value).is_ok()
}
