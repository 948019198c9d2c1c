//! Serialises headers and trailers.

use http::header::{self, CONTENT_LENGTH, HOST, TRAILER, TRANSFER_ENCODING};
use http::{Extensions, HeaderMap, HeaderName};

use super::framing::BodyFraming;
use super::header_case::HeaderCase;
use crate::common::headers::list_items;

pub struct HeaderWriter<'a> {
    out: &'a mut Vec<u8>,
    case: &'a HeaderCase,
}

impl<'a> HeaderWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>, extensions: &'a Extensions) -> Self {
        let case = extensions.get().unwrap_or(HeaderCase::TITLE_CASE);
        Self { out, case }
    }

    /// Writes all headers except Host and the framing headers, which the caller sets itself.
    pub fn copy(&mut self, headers: &HeaderMap) {
        for (name, value) in headers {
            if !matches!(*name, HOST | CONTENT_LENGTH | TRANSFER_ENCODING) {
                self.add(name, value.as_bytes());
            }
        }
    }

    pub fn add_framing(&mut self, framing: BodyFraming) {
        match framing {
            BodyFraming::Length(length) => {
                let mut digits = itoa::Buffer::new();
                self.add(&CONTENT_LENGTH, digits.format(length).as_bytes());
            }
            BodyFraming::Chunked => self.add(&TRANSFER_ENCODING, b"chunked"),
            BodyFraming::UntilClose => {}
        }
    }

    /// `value` must have no line break; a `HeaderValue` never has one.
    pub fn add(&mut self, name: &HeaderName, value: &[u8]) {
        self.case.write(self.out, name.as_str().as_bytes());
        self.out.extend_from_slice(b": ");
        self.out.extend_from_slice(value);
        self.out.extend_from_slice(b"\r\n");
    }

    pub fn end(self) {
        self.out.extend_from_slice(b"\r\n");
    }
}

/// The names in the Trailer header, except those that are not allowed as trailers (RFC 9110
/// §6.5.1). No other trailers are sent.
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
    list_items(headers, &TRAILER)
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .filter(|name| !HEAD_ONLY.contains(name))
        .take(super::parse::USUAL_FIELDS)
        .collect()
}
