//! Asks for searchable responses, determines a response's encoding, and masks its headers.

use std::borrow::Cow;

use http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE,
    ETAG, RANGE, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING,
};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::ext::ReasonPhrase;

use super::patterns::LetterCase;
use super::{EchoCounter, Masker, ScanError, SecretPatterns};
use crate::common::headers::{list_items, parse_digits};
use crate::scan::inflate::{ContentCoding, DecoderMemory, UnreadableCoding};

const IDENTITY: HeaderValue = HeaderValue::from_static("identity");

impl Masker {
    pub fn mask_head(&self, head: &mut Parts, hits: &EchoCounter) {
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

/// What is needed to decode the response to one request.
#[derive(Default)]
pub struct ResponseDecoding {
    pub memory: DecoderMemory,
    /// The request asked for a range with `identity`, so a compressed range is of a stored object.
    pub asked_for_range: bool,
}

/// Which part of a compressed object a response holds.
#[derive(Clone, Copy, PartialEq)]
pub enum ObjectPart {
    Whole,
    Start,
    /// A later range or several ranges, which cannot be inflated.
    Other,
}

impl ResponseDecoding {
    pub fn new(memory: DecoderMemory) -> Self {
        Self {
            memory,
            asked_for_range: false,
        }
    }

    /// Narrows the encodings that a request accepts to those that can be decoded here.
    pub fn accept_searchable_encodings(&mut self, request: &mut HeaderMap) {
        request.remove(SEC_WEBSOCKET_EXTENSIONS);
        // Such messages would be forwarded uncompressed anyway.
        for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
            if request.contains_key(name) {
                request.insert(name, IDENTITY);
            }
        }
        if request.contains_key(RANGE) {
            request.insert(ACCEPT_ENCODING, IDENTITY);
            self.asked_for_range = true;
            return;
        }
        let coding = |item: &[u8]| ContentCoding::named(without_parameters(item));
        let offers = |is_large: bool| {
            let mut codings = list(request, ACCEPT_ENCODING).filter_map(coding);
            codings.any(|coding| coding.has_large_window() == is_large)
        };
        // Under load, a client that also takes gzip gets that, and not a refusal for lack of memory.
        let keeps_large = offers(true) && (self.memory.try_reserve() || !offers(false));
        let is_kept = |item: &[u8]| match coding(item) {
            Some(coding) => keeps_large || !coding.has_large_window(),
            None => without_parameters(item).eq_ignore_ascii_case(b"identity"),
        };
        if !list(request, ACCEPT_ENCODING).all(is_kept) {
            let kept = Vec::from_iter(list(request, ACCEPT_ENCODING).filter(|item| is_kept(item)));
            let value = HeaderValue::from_bytes(&kept.join(b", ".as_slice())).ok();
            let value = value.filter(|value| !value.is_empty());
            request.insert(ACCEPT_ENCODING, value.unwrap_or(IDENTITY));
        }
    }
}

/// How a response's body is compressed.
pub fn coding(head: &Parts) -> Result<Option<ContentCoding>, ScanError> {
    let mut transfer = list(&head.headers, TRANSFER_ENCODING);
    let is_other = |item: &[u8]| !item.eq_ignore_ascii_case(b"chunked");
    if transfer.next().is_some_and(is_other) || transfer.next().is_some() {
        let why = "it has a Transfer-Encoding other than chunked";
        return Err(ScanError::Unreadable(why));
    }
    ContentCoding::of_body(&head.headers).map_err(|UnreadableCoding| {
        let lines = head.headers.get_all(CONTENT_ENCODING).into_iter();
        let lines = Vec::from_iter(lines.map(|line| String::from_utf8_lossy(line.as_bytes())));
        ScanError::UnknownCoding(lines.join(", "))
    })
}

pub fn object_part(head: &Parts) -> ObjectPart {
    if head.status != StatusCode::PARTIAL_CONTENT {
        return ObjectPart::Whole;
    }
    let range = head.headers.get(CONTENT_RANGE);
    let range = range.and_then(|range| range.to_str().ok()?.strip_prefix("bytes 0-"));
    let Some((last, length)) = range.and_then(|range| range.split_once('/')) else {
        return ObjectPart::Other;
    };
    match [last, length].map(|number| parse_digits(number.as_bytes(), 10)) {
        [Some(last), Some(length)] if length.checked_sub(1) == Some(last) => ObjectPart::Whole,
        _ => ObjectPart::Start,
    }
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

fn without_parameters(item: &[u8]) -> &[u8] {
    let name = item.split(|&byte| byte == b';').next();
    name.unwrap_or(item).trim_ascii()
}

fn list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    list_items(headers, &name).filter(|item| !item.is_empty())
}
