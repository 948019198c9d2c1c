//! Decides from a message's headers where its body ends and whether the connection is kept alive.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, StatusCode, Version};

use super::Http1Error::{self, Malformed};
use crate::common::headers::{has_token, list_items, parse_digits};

/// How the end of a body is marked (RFC 9112 §6.3).
#[derive(Clone, Copy, PartialEq)]
pub enum BodyFraming {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Returns the framing, and whether the connection may be reused. Leaves at most one
/// Content-Length, and only if it applies.
pub fn of_request(
    headers: &mut HeaderMap,
    version: Version,
) -> Result<(BodyFraming, bool), Http1Error> {
    strict(headers, version, BodyFraming::Length(0))
}

/// As `of_request`, but accepts what browsers accept. The connection is then not reused.
pub fn of_response(
    headers: &mut HeaderMap,
    version: Version,
) -> Result<(BodyFraming, bool), Http1Error> {
    strict(headers, version, BodyFraming::UntilClose).or_else(|_| Ok((lenient(headers)?, false)))
}

/// Whether the connection may be reused after a response that has no body, whatever it declares.
pub fn of_bodiless(headers: &mut HeaderMap, version: Version, status: StatusCode) -> bool {
    let declared = strict(headers, version, BodyFraming::Length(0));
    if declared.is_err() || status == StatusCode::NO_CONTENT {
        headers.remove(CONTENT_LENGTH);
    }
    // HEAD and 304 describe the body of another response. A 204 that declares one may send it.
    declared.is_ok_and(|(framing, keep_alive)| {
        keep_alive && (status != StatusCode::NO_CONTENT || framing == BodyFraming::Length(0))
    })
}

fn strict(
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

/// Ignores a repeated `chunked`, codings that change nothing, and one length that is no number.
fn lenient(headers: &mut HeaderMap) -> Result<BodyFraming, Http1Error> {
    const HARMLESS: [&str; 6] = ["chunked", "identity", "none", "binary", "8bit", ""];
    let is_harmless =
        |item: &[u8]| (HARMLESS.iter()).any(|it| item.eq_ignore_ascii_case(it.as_bytes()));
    if !list_items(headers, &TRANSFER_ENCODING).all(is_harmless) {
        return Err(Malformed("it has a transfer coding other than chunked"));
    }
    if has_token(headers, &TRANSFER_ENCODING, "chunked") {
        headers.remove(CONTENT_LENGTH);
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        return Ok(BodyFraming::Chunked);
    }
    headers.remove(TRANSFER_ENCODING);
    let length = match length(headers) {
        Err(_) if list_items(headers, &CONTENT_LENGTH).count() == 1 => {
            headers.remove(CONTENT_LENGTH);
            None
        }
        length => length?,
    };
    Ok(length.map_or(BodyFraming::UntilClose, BodyFraming::Length))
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
fn keep_alive(headers: &HeaderMap, version: Version) -> bool {
    !has_token(headers, &CONNECTION, "close")
        && (version == Version::HTTP_11 || has_token(headers, &CONNECTION, "keep-alive"))
}
