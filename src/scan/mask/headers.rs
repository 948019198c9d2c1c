//! Asks for searchable responses, determines a response's encoding, and masks its headers.

use std::borrow::Cow;

use http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG, RANGE,
    SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING,
};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::ext::ReasonPhrase;

use super::patterns::LetterCase;
use super::{EchoCounter, Masker, SecretPatterns};
use crate::common::headers::list_items;
use crate::scan::inflate::ContentCoding;

const IDENTITY: HeaderValue = HeaderValue::from_static("identity");

impl Masker {
    pub(super) fn mask_head(&self, head: &mut Parts, hits: &EchoCounter) {
        let mask = |text: &[u8]| self.mask_complete(text, LetterCase::Exact, hits);
        let reason = head.extensions.get::<ReasonPhrase>();
        if let Some(masked) = reason.and_then(|reason| mask(reason.as_bytes())) {
            head.extensions.remove::<ReasonPhrase>();
            if let Ok(reason) = ReasonPhrase::try_from(masked) {
                head.extensions.insert(reason);
            }
        }
        self.mask_headers(&mut head.headers, hits);
    }

    /// Masks headers or trailers.
    pub(super) fn mask_headers(&self, fields: &mut HeaderMap, hits: &EchoCounter) {
        let has_any = |patterns: &SecretPatterns| {
            fields.iter().any(|(name, value)| {
                patterns.occur_in(name.as_ref(), LetterCase::Ignore)
                    || patterns.occur_in(value.as_bytes(), LetterCase::Exact)
            })
        };
        if !self.secrets().any(|live| has_any(&live.load())) {
            return;
        }
        for value in fields.values_mut() {
            if let Some(masked) = self.mask_complete(value.as_bytes(), LetterCase::Exact, hits) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
            }
        }
        // Names are in lower case here, but are sent on as the origin spelt them.
        let mut renamed = Vec::new();
        for name in fields.keys() {
            if let Some(masked) = self.mask_complete(name.as_ref(), LetterCase::Ignore, hits) {
                renamed.push((name.clone(), HeaderName::from_bytes(&masked)));
            }
        }
        for (old, new) in renamed {
            let values: Vec<_> = fields.get_all(&old).iter().cloned().collect();
            fields.remove(old);
            if let Ok(new) = new {
                fields.extend(values.into_iter().map(|value| (new.clone(), value)));
            }
        }
    }
}

/// Narrows the encodings that a request accepts to those that can be decoded here.
pub fn accept_searchable_encodings(request: &mut HeaderMap) {
    request.remove(SEC_WEBSOCKET_EXTENSIONS);
    if request.contains_key("grpc-accept-encoding") {
        request.insert("grpc-accept-encoding", IDENTITY);
    }
    if !request.contains_key(ACCEPT_ENCODING) {
        return;
    }
    // A range from the middle of compressed data cannot be inflated.
    if request.contains_key(RANGE) {
        request.insert(ACCEPT_ENCODING, IDENTITY);
    } else if !list(request, ACCEPT_ENCODING).all(is_readable) {
        let kept = Vec::from_iter(list(request, ACCEPT_ENCODING).filter(|item| is_readable(item)));
        let value = HeaderValue::from_bytes(&kept.join(b", ".as_slice())).ok();
        let value = value.filter(|value| !value.is_empty());
        request.insert(ACCEPT_ENCODING, value.unwrap_or(IDENTITY));
    }
}

/// How a response's body is compressed, or why it cannot be read.
pub fn coding(head: &Parts) -> Result<Option<ContentCoding>, &'static str> {
    let mut transfer = list(&head.headers, TRANSFER_ENCODING);
    let is_other = |item: &[u8]| !item.eq_ignore_ascii_case(b"chunked");
    if transfer.next().is_some_and(is_other) || transfer.next().is_some() {
        return Err("it has a Transfer-Encoding other than chunked");
    }
    let mut codings = list(&head.headers, CONTENT_ENCODING)
        .filter(|item| !item.eq_ignore_ascii_case(b"identity"));
    let Some(name) = codings.next() else {
        return Ok(None);
    };
    if codings.next().is_some() {
        return Err("it has more than one Content-Encoding");
    }
    let coding = coding_named(name).ok_or("its Content-Encoding is neither gzip nor deflate")?;
    let range = head.headers.get(http::header::CONTENT_RANGE);
    let from_start = range.is_some_and(|range| range.as_bytes().starts_with(b"bytes 0-"));
    if head.status == StatusCode::PARTIAL_CONTENT && !from_start {
        return Err("it is a range from the middle of compressed data");
    }
    Ok(Some(coding))
}

/// The Content-Type in lower case, without parameters.
pub fn media_type(headers: &HeaderMap) -> Cow<'_, str> {
    let value = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    let name = str::from_utf8(without_parameters(value.unwrap_or_default())).unwrap_or_default();
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        name.to_ascii_lowercase().into()
    } else {
        name.into()
    }
}

/// Drops the fields that describe a body as it was before it was decoded and masked.
pub fn remove_encoding_headers(fields: &mut HeaderMap) {
    let framing = [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING];
    for name in framing.into_iter().chain([ACCEPT_RANGES, ETAG]) {
        fields.remove(name);
    }
    remove_checksums(fields);
}

pub fn remove_checksums(fields: &mut HeaderMap) {
    const STALE: [&str; 6] = [
        "content-md5",
        "digest",
        "content-digest",
        "repr-digest",
        "x-amz-crc32",
        "x-goog-hash",
    ];
    const STALE_PREFIXES: [&str; 2] = ["x-amz-checksum-", "x-checksum-"];

    let is_stale = |name: &&HeaderName| {
        let name = name.as_str();
        STALE.contains(&name) || STALE_PREFIXES.iter().any(|start| name.starts_with(start))
    };
    let stale: Vec<_> = fields.keys().filter(is_stale).cloned().collect();
    for name in stale {
        fields.remove(name);
    }
}

fn is_readable(item: &[u8]) -> bool {
    let name = without_parameters(item);
    name.eq_ignore_ascii_case(b"identity") || coding_named(name).is_some()
}

fn coding_named(name: &[u8]) -> Option<ContentCoding> {
    let is = |known: &[u8]| name.eq_ignore_ascii_case(known);
    let gzip = (is(b"gzip") || is(b"x-gzip")).then_some(ContentCoding::Gzip);
    gzip.or(is(b"deflate").then_some(ContentCoding::Deflate))
}

fn without_parameters(item: &[u8]) -> &[u8] {
    let name = item.split(|&byte| byte == b';').next();
    name.unwrap_or(item).trim_ascii()
}

fn list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    list_items(headers, &name).filter(|item| !item.is_empty())
}
