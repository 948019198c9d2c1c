//! Parses request and response heads, chunk lines and trailers.

use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
};
use httparse::{Header, ParserConfig, Status};
use hyper::ext::ReasonPhrase;

use super::Http1Error::{self, Malformed};
use super::header_case::HeaderCase;
use crate::common::headers::parse_digits;
use crate::common::target::escape_target;

/// Room for this many fields is on the stack.
pub const USUAL_FIELDS: usize = 100;
/// As many as fit in 128 KiB when each counts 32 bytes, as it does in HTTP/2.
pub const MAX_FIELDS: usize = 4096;

/// The bytes consumed and the parsed item, or `None` if the input is incomplete.
pub type ParseResult<T> = Result<Option<(usize, T)>, Http1Error>;

type FieldSlots<'s, 'b> = &'s mut [MaybeUninit<Header<'b>>];

/// A request extension: the target had a `#`, and `Uri` has dropped it and all that followed.
#[derive(Clone, Copy)]
pub struct UriFragment;

pub fn request(bytes: &Bytes) -> ParseResult<Option<Request<()>>> {
    // Some clients send an extra CRLF after a body (RFC 9112 §2.2).
    let blank = bytes.iter().take_while(|b| b"\r\n".contains(b)).count();
    if blank > 0 {
        return Ok(Some((blank, None)));
    }
    let parsed = match with_field_slots(|slots| exact_request(bytes, slots)) {
        Err(error @ Malformed(_)) => escaped_request(bytes).unwrap_or(Err(error)),
        parsed => parsed,
    };
    Ok(parsed?.map(|(length, request)| (length, Some(request))))
}

/// Parses the request with its target percent-encoded. `None` if that changes nothing.
fn escaped_request(bytes: &Bytes) -> Option<ParseResult<Request<()>>> {
    let mut words = bytes.splitn(3, |&byte| byte == b' ');
    let (method, target, rest) = (words.next()?, words.next()?, words.next()?);
    let escaped = escape_target(target);
    let growth = Some(escaped.len() - target.len()).filter(|&growth| growth > 0)?;
    let bytes = Bytes::from([method, escaped.as_bytes(), rest].join(&b' '));
    let parsed = with_field_slots(|slots| exact_request(&bytes, slots));
    Some(parsed.map(|parsed| parsed.map(|(length, request)| (length - growth, request))))
}

fn exact_request<'b>(bytes: &'b Bytes, slots: FieldSlots<'_, 'b>) -> ParseResult<Request<()>> {
    let mut head = httparse::Request::new(&mut []);
    let length = match head.parse_with_uninit_headers(bytes, slots) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) => return Ok(None),
        Err(_) if bytes.starts_with(b"PRI * HTTP/2") => return Err(Http1Error::Http2),
        Err(error) => return Err(error.into()),
    };
    let target = head.path.unwrap_or_default().as_bytes();
    if target.len() >= usize::from(u16::MAX) {
        return Err(Http1Error::TooLarge);
    }
    let mut request = Request::new(());
    *request.method_mut() = Method::from_bytes(head.method.unwrap_or_default().as_bytes())
        .map_err(|_| Malformed("the method is malformed"))?;
    *request.uri_mut() = Uri::from_maybe_shared(bytes.slice_ref(target))
        .map_err(|_| Malformed("the target is malformed"))?;
    *request.version_mut() = version(head.version);
    let case = read_headers(bytes, head.headers, request.headers_mut())?;
    case.attach(request.extensions_mut());
    if target.contains(&b'#') {
        request.extensions_mut().insert(UriFragment);
    }
    Ok(Some((length, request)))
}

/// Only a head with very many fields costs an allocation.
fn with_field_slots<'b, T>(parse: impl Fn(FieldSlots<'_, 'b>) -> ParseResult<T>) -> ParseResult<T> {
    match parse(&mut [MaybeUninit::uninit(); USUAL_FIELDS]) {
        Err(Http1Error::TooLarge) => parse(&mut Box::new_uninit_slice(MAX_FIELDS)),
        parsed => parsed,
    }
}

pub fn response(bytes: &Bytes) -> ParseResult<Response<()>> {
    with_field_slots(|slots| exact_response(bytes, slots))
}

fn exact_response<'b>(bytes: &'b Bytes, slots: FieldSlots<'_, 'b>) -> ParseResult<Response<()>> {
    let mut head = httparse::Response::new(&mut []);
    let parsed =
        ParserConfig::default().parse_response_with_uninit_headers(&mut head, bytes, slots);
    let Status::Complete(length) = parsed? else {
        return Ok(None);
    };
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::from_u16(head.code.unwrap_or_default())
        .map_err(|_| Malformed("the status is malformed"))?;
    *response.version_mut() = version(head.version);
    let case = read_headers(bytes, head.headers, response.headers_mut())?;
    case.attach(response.extensions_mut());
    if head.reason != response.status().canonical_reason()
        && let Ok(reason) = ReasonPhrase::try_from(head.reason.unwrap_or_default().as_bytes())
    {
        response.extensions_mut().insert(reason);
    }
    Ok(Some((length, response)))
}

/// A chunk's first line: digits, perhaps extensions, and CRLF. httparse is laxer about it.
pub fn chunk_size(bytes: &Bytes) -> ParseResult<u64> {
    let Some(end) = memchr::memchr(b'\n', bytes) else {
        return Ok(None);
    };
    let line = bytes.get(..end).and_then(|line| line.strip_suffix(b"\r"));
    let digits = (line.filter(|line| !line.contains(&b'\r')))
        .and_then(|line| line.split(|&byte| byte == b';').next());
    let size = digits.and_then(|digits| parse_digits(digits.trim_ascii_end(), 16));
    let size = size.ok_or(Malformed("a chunk's size is malformed"))?;
    Ok(Some((end + 1, size)))
}

pub fn chunk_end(bytes: &Bytes) -> ParseResult<()> {
    match **bytes {
        [b'\r', b'\n', ..] => Ok(Some((2, ()))),
        [b'\r'] => Ok(None),
        _ => Err(Malformed("a chunk is longer than it said")),
    }
}

pub fn trailers(bytes: &Bytes) -> ParseResult<HeaderMap> {
    let mut fields = [httparse::EMPTY_HEADER; USUAL_FIELDS];
    let Status::Complete((length, fields)) = httparse::parse_headers(bytes, &mut fields)? else {
        return Ok(None);
    };
    let mut trailers = HeaderMap::new();
    read_headers(bytes, fields, &mut trailers)?;
    Ok(Some((length, trailers)))
}

fn read_headers(
    bytes: &Bytes,
    fields: &[Header],
    map: &mut HeaderMap,
) -> Result<HeaderCase, Http1Error> {
    let mut case = HeaderCase::default();
    // One more, for the injected credential.
    map.reserve(fields.len() + usize::from(!fields.is_empty()));
    for Header { name, value } in fields {
        case.record(name);
        let name = HeaderName::from_bytes(name.as_bytes());
        let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value));
        let (Ok(name), Ok(value)) = (name, value) else {
            return Err(Malformed("a header is malformed"));
        };
        map.try_append(name, value)
            .map_err(|_| Http1Error::TooLarge)?;
    }
    Ok(case)
}

fn version(minor: Option<u8>) -> Version {
    match minor {
        Some(1) => Version::HTTP_11,
        _ => Version::HTTP_10,
    }
}

impl From<httparse::Error> for Http1Error {
    fn from(error: httparse::Error) -> Self {
        use httparse::Error as E;
        match error {
            E::TooManyHeaders => Self::TooLarge,
            E::HeaderName | E::HeaderValue => Malformed("a header is malformed"),
            E::NewLine | E::Status | E::Token | E::Version => {
                Malformed("its first line or a line's end is malformed")
            }
        }
    }
}
