//! Header helpers that apply to requests and responses of any HTTP version (RFC 9110).

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, StatusCode};

/// The items of a comma-separated field, over all of its lines. Some may be empty (§5.6.1).
pub fn list_items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    (headers.get_all(name).into_iter())
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// Whether a comma-separated field holds `token`, in any letter case.
pub fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    list_items(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}

/// The Content-Length, unless a transfer coding overrides it.
pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    let digits = headers.get(CONTENT_LENGTH)?.as_bytes();
    parse_digits(digits, 10).filter(|_| !headers.contains_key(TRANSFER_ENCODING))
}

/// Whether a final response has no body, whatever its headers say (§6.4.1).
pub fn is_bodiless(is_head_request: bool, status: StatusCode) -> bool {
    is_head_request || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}

/// Parses digits only; `str::parse` would also accept a sign.
pub fn parse_digits(digits: &[u8], radix: u32) -> Option<u64> {
    let add = |sum: u64, &digit: &u8| {
        let digit = char::from(digit).to_digit(radix)?;
        sum.checked_mul(radix.into())?.checked_add(digit.into())
    };
    (digits.iter().try_fold(0, add)).filter(|_| !digits.is_empty())
}
