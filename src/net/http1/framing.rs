//! Decides from a message's headers where its body ends and whether the connection is kept alive.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, Version};

use super::Error::{self, Malformed};
use crate::common::message::{items, lists, number};

/// How the end of a body is marked (RFC 9112 §6.3).
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Returns the framing, and whether the connection may be reused. `unstated` is the framing of a
/// message that declares none. Leaves at most one Content-Length, and only if it applies.
pub fn from_headers(
    headers: &mut HeaderMap,
    version: Version,
    unstated: Framing,
) -> Result<(Framing, bool), Error> {
    let persists = persists(headers, version);
    let length = length(headers)?;
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    let Some(coding) = codings.next() else {
        let framing = length.map_or(unstated, Framing::Length);
        return Ok((framing, persists && framing != Framing::UntilClose));
    };
    if version == Version::HTTP_10 {
        return Err(Malformed("HTTP/1.0 has no transfer codings"));
    }
    if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
        return Err(Malformed("it has a transfer coding other than chunked"));
    }
    headers.remove(CONTENT_LENGTH);
    // A peer that sent both headers may disagree on where the next message starts (RFC 9112 §6.1).
    Ok((Framing::Chunked, persists && length.is_none()))
}

fn length(headers: &mut HeaderMap) -> Result<Option<u64>, Error> {
    let (mut length, mut is_repeated) = (None, false);
    for digits in items(headers, &CONTENT_LENGTH) {
        is_repeated = length.is_some();
        let agreed = number(digits, 10).filter(|&next| length.is_none_or(|first| first == next));
        length = Some(agreed.ok_or(Malformed("Content-Length is not one whole number"))?);
    }
    if let Some(length) = length.filter(|_| is_repeated) {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    Ok(length)
}

/// RFC 9112 §9.3.
pub fn persists(headers: &HeaderMap, version: Version) -> bool {
    !lists(headers, &CONNECTION, "close")
        && (version == Version::HTTP_11 || lists(headers, &CONNECTION, "keep-alive"))
}
