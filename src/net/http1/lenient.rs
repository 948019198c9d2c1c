//! Reads malformed responses as browsers do. It is tried only after the strict parser has failed,
//! and a connection that needed it is not reused.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version};
use hyper::ext::ReasonPhrase;

use super::Http1Error::{self, Malformed};
use super::header_case::HeaderCase;
use super::parse::{MAX_FIELDS, ParseResult};
use crate::common::headers::parse_digits;

/// Without one of these, a body could end in the wrong place or be searched in the wrong form.
const ESSENTIAL: [&str; 6] = [
    "content-encoding",
    "content-length",
    "content-range",
    "content-type",
    "grpc-encoding",
    "transfer-encoding",
];

pub fn response(bytes: &Bytes) -> ParseResult<Response<()>> {
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let mut rest = text.trim_ascii_start();
    let Some(line) = next_line(&mut rest) else {
        return Ok(None);
    };
    let mut response = status_line(line).ok_or(Malformed("it has no HTTP status line"))?;
    let Some((headers, case)) = fields(&mut rest)? else {
        return Ok(None);
    };
    *response.headers_mut() = headers;
    case.attach(response.extensions_mut());
    Ok(Some((bytes.len() - rest.len(), response)))
}

pub fn trailers(bytes: &Bytes) -> ParseResult<HeaderMap> {
    let mut rest = &bytes[..];
    let fields = fields(&mut rest)?;
    Ok(fields.map(|(trailers, _)| (bytes.len() - rest.len(), trailers)))
}

pub fn chunk_size(bytes: &Bytes) -> ParseResult<u64> {
    let mut rest = &bytes[..];
    let Some(line) = next_line(&mut rest) else {
        return Ok(None);
    };
    let digits = line.split(|&byte| byte == b';').next().unwrap_or_default();
    let size = parse_digits(digits.trim_ascii(), 16);
    let size = size.ok_or(Malformed("a chunk's size is malformed"))?;
    Ok(Some((bytes.len() - rest.len(), size)))
}

pub fn chunk_end(bytes: &Bytes) -> ParseResult<()> {
    match bytes.first() {
        Some(b'\n') => Ok(Some((1, ()))),
        _ => Err(Malformed("a chunk is longer than it said")),
    }
}

fn status_line(line: &[u8]) -> Option<Response<()>> {
    let (protocol, rest) = line.split_at(line.iter().position(u8::is_ascii_whitespace)?);
    let (name, version) = protocol.split_at_checked(4)?;
    let (code, reason) = rest.trim_ascii().split_at_checked(3)?;
    if !name.eq_ignore_ascii_case(b"http") || reason.first().is_some_and(u8::is_ascii_digit) {
        return None;
    }
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::from_bytes(code).ok()?;
    if version == b"/1.0" {
        *response.version_mut() = Version::HTTP_10;
    }
    if let Ok(reason) = ReasonPhrase::try_from(reason.trim_ascii()) {
        response.extensions_mut().insert(reason);
    }
    Some(response)
}

/// Reads up to an empty line. Joins folded lines, and drops each field that cannot be passed on.
fn fields(rest: &mut &[u8]) -> Result<Option<(HeaderMap, HeaderCase)>, Http1Error> {
    let mut lines: Vec<Vec<u8>> = Vec::new();
    loop {
        match (next_line(rest), lines.last_mut()) {
            (None, _) => return Ok(None),
            (Some([]), _) => break,
            (Some(line @ [b' ' | b'\t', ..]), Some(last)) => {
                last.push(b' ');
                last.extend_from_slice(line.trim_ascii());
            }
            (Some(line), _) => lines.push(line.trim_ascii().into()),
        }
        if lines.len() > MAX_FIELDS {
            return Err(Http1Error::TooLarge);
        }
    }
    let (mut headers, mut case) = (HeaderMap::new(), HeaderCase::default());
    for line in &lines {
        if let Some((spelling, name, value)) = field(line) {
            case.record(spelling);
            (headers.try_append(name, value)).map_err(|_| Http1Error::TooLarge)?;
        } else if line.split(u8::is_ascii_control).any(is_essential) {
            return Err(Malformed("a header that describes its body is malformed"));
        }
    }
    Ok(Some((headers, case)))
}

fn field(line: &[u8]) -> Option<(&str, HeaderName, HeaderValue)> {
    let mut parts = line.splitn(2, |&byte| byte == b':').map(<[u8]>::trim_ascii);
    let (name, value) = (parts.next()?, parts.next()?);
    Some((
        str::from_utf8(name).ok()?,
        HeaderName::from_bytes(name).ok()?,
        HeaderValue::from_bytes(value).ok()?,
    ))
}

fn is_essential(line: &[u8]) -> bool {
    let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
    (ESSENTIAL.iter()).any(|it| name.trim_ascii().eq_ignore_ascii_case(it.as_bytes()))
}

/// A line ends at LF, with any CRs before it.
fn next_line<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut line = rest.split_off(..=memchr::memchr(b'\n', rest)?)?;
    while let [start @ .., b'\r' | b'\n'] = line {
        line = start;
    }
    Some(line)
}
