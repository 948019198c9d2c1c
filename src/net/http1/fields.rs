//! Writes header fields, in the letter case that they came in: some peers mind it.

use http::header::{self, CONTENT_LENGTH, HOST, TRAILER, TRANSFER_ENCODING};
use http::{Extensions, HeaderMap, HeaderName};

use super::parse::Framing;
use crate::common::message::items;

/// An extension of a request or reply: those of its header names that are not in Title-Case.
#[derive(Clone, Default)]
pub struct Spelling {
    /// Each is its length in one byte, then its text.
    names: Vec<u8>,
}

/// Appends to a head.
pub struct Fields<'a> {
    out: &'a mut Vec<u8>,
    spelling: &'a [u8],
}

impl Spelling {
    /// Has `name` written just so, however the sender spelt it.
    pub fn insist(extensions: &mut Extensions, name: &str) {
        let spelling = extensions.get_or_insert_default::<Self>();
        let others = std::mem::take(&mut spelling.names);
        spelling.push(name);
        spelling.names.extend(others);
    }

    pub(super) fn note(&mut self, name: &str) {
        let mut before = b'-';
        for byte in name.bytes() {
            if (before == b'-' && byte.is_ascii_lowercase())
                || (before != b'-' && byte.is_ascii_uppercase())
            {
                return self.push(name);
            }
            before = byte;
        }
    }

    pub(super) fn attach(self, extensions: &mut Extensions) {
        if !self.names.is_empty() {
            extensions.insert(self);
        }
    }

    fn push(&mut self, name: &str) {
        if let Ok(length) = u8::try_from(name.len()) {
            self.names
                .reserve(if self.names.is_empty() { 128 } else { 0 });
            self.names.push(length);
            self.names.extend_from_slice(name.as_bytes());
        }
    }
}

impl<'a> Fields<'a> {
    pub fn new(out: &'a mut Vec<u8>, extensions: &'a Extensions) -> Self {
        let spelling = extensions.get::<Spelling>();
        let spelling = spelling.map_or(&[][..], |spelling| &spelling.names);
        Self { out, spelling }
    }

    /// All but those that route or frame a message, which are the writer's to say.
    pub fn copy(&mut self, headers: &HeaderMap) {
        for (name, value) in headers {
            if !matches!(*name, HOST | CONTENT_LENGTH | TRANSFER_ENCODING) {
                self.add(name, value.as_bytes());
            }
        }
    }

    pub fn frame(&mut self, framing: Framing) {
        match framing {
            Framing::Length(length) => {
                self.add(
                    &CONTENT_LENGTH,
                    itoa::Buffer::new().format(length).as_bytes(),
                );
            }
            Framing::Chunked => self.add(&TRANSFER_ENCODING, b"chunked"),
            Framing::UntilClose => {}
        }
    }

    /// `value` has no line break, as no `HeaderValue` has.
    pub fn add(&mut self, name: &HeaderName, value: &[u8]) {
        let name = name.as_str().as_bytes();
        match self.spelt(name) {
            Some(spelt) => self.out.extend_from_slice(spelt),
            None => put_in_title_case(self.out, name),
        }
        self.out.extend_from_slice(b": ");
        self.out.extend_from_slice(value);
        self.out.extend_from_slice(b"\r\n");
    }

    pub fn end(self) {
        self.out.extend_from_slice(b"\r\n");
    }

    fn spelt(&self, name: &[u8]) -> Option<&'a [u8]> {
        let mut rest = self.spelling;
        loop {
            let length = *rest.split_off_first()?;
            let spelt = rest.split_off(..usize::from(length))?;
            if spelt == name || spelt.eq_ignore_ascii_case(name) {
                return Some(spelt);
            }
        }
    }
}

/// The trailers that a head announces, less those that a peer could take for late instructions
/// (RFC 9110 §6.5.1). No others are sent.
pub fn announced_trailers(headers: &HeaderMap) -> Vec<HeaderName> {
    const HEAD_ONLY: [HeaderName; 12] = [
        header::AUTHORIZATION,
        header::CACHE_CONTROL,
        header::CONTENT_ENCODING,
        header::CONTENT_RANGE,
        header::CONTENT_TYPE,
        header::MAX_FORWARDS,
        header::SET_COOKIE,
        header::TE,
        CONTENT_LENGTH,
        HOST,
        TRAILER,
        TRANSFER_ENCODING,
    ];
    items(headers, &TRAILER)
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .filter(|name| !HEAD_ONLY.contains(name))
        .take(super::parse::MAX_FIELDS)
        .collect()
}

/// `name` is in lower case.
fn put_in_title_case(out: &mut Vec<u8>, name: &[u8]) {
    let mut starts_word = true;
    out.extend(name.iter().map(
        |&byte| match std::mem::replace(&mut starts_word, byte == b'-') {
            true => byte.to_ascii_uppercase(),
            false => byte,
        },
    ));
}
