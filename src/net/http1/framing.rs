//! Decides from a message's headers where its body ends and whether the connection is kept alive.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, Version};

use super::Http1Error::{self, Malformed};
use crate::common::headers::{has_token, list_items, parse_digits};

/// How the end of a body is marked (RFC 9112 §6.3).
#[derive(Clone, Copy, PartialEq)]
pub enum BodyFraming {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Returns the framing, and whether the connection may be reused. `unstated` is the framing of a
/// message that declares none. Leaves at most one Content-Length, and only if it applies.
pub fn from_headers(
    headers: &mut HeaderMap,
    version: Version,
    unstated: BodyFraming,
) -> Result<(BodyFraming, bool), Http1Error> {
    let keep_alive = keep_alive(headers, version);
    let length = length(headers)?;
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    let Some(coding) = codings.next() else {
        let framing = length.map_or(unstated, BodyFraming::Length);
        return Ok((framing, keep_alive && framing != BodyFraming::UntilClose));
    };
    if version == Version::HTTP_10 {
        return Err(Malformed("HTTP/1.0 has no transfer codings"));
    }
    if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
        return Err(Malformed("it has a transfer coding other than chunked"));
    }
    headers.remove(CONTENT_LENGTH);
    // A peer that sent both headers may disagree on where the next message starts (RFC 9112 §6.1).
    Ok((BodyFraming::Chunked, keep_alive && length.is_none()))
}

fn length(headers: &mut HeaderMap) -> Result<Option<u64>, Http1Error> {
    let (mut length, mut is_repeated) = (None, false);
    for digits in list_items(headers, &CONTENT_LENGTH) {
        is_repeated = length.is_some();
        let agreed =
            parse_digits(digits, 10).filter(|&next| length.is_none_or(|first| first == next));
        length = Some(agreed.ok_or(Malformed("Content-Length is not one whole number"))?);
    }
    if let Some(length) = length.filter(|_| is_repeated) {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    Ok(length)
}

/// RFC 9112 §9.3.
pub fn keep_alive(headers: &HeaderMap, version: Version) -> bool {
    !has_token(headers, &CONNECTION, "close")
        && (version == Version::HTTP_11 || has_token(headers, &CONNECTION, "keep-alive"))
}
