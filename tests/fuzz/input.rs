//! Parses fuzz inputs. An input is a few lines of settings and then the data, so that people can
//! read and write it.

use std::io::Write;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use tempfile::NamedTempFile;
use tokio::runtime::{Builder, Runtime};

use crate::common::Target;

pub fn line<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let line;
    (line, *input) = split(input, b"\n")?;
    Some(line)
}

pub fn text_line<'a>(input: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(line(input)?).ok()
}

/// `METHOD /path`, headers, an empty line and the body.
pub fn request(mut input: &[u8]) -> Option<(Target, HeaderMap, &[u8])> {
    let (method, path) = text_line(&mut input)?.split_once(' ')?;
    let mut headers = HeaderMap::new();
    while let field @ [_, ..] = line(&mut input)? {
        let (name, value) = split(field, b": ")?;
        let name = HeaderName::from_bytes(name).ok()?;
        headers.append(name, HeaderValue::from_bytes(value).ok()?);
    }
    let url = format!("https://a.test/{}", path.strip_prefix('/')?);
    let target = Target::from_url(method, &url, &headers).ok()?;
    Some((target, headers, input))
}

/// Cuts `bytes` by `sizes`, over and over: `1` is one byte, `2` is two, and so on up the alphabet.
pub fn pieces(mut bytes: &[u8], sizes: &[u8]) -> Vec<Bytes> {
    let sizes = sizes.iter().map(|size| size.wrapping_sub(b'1'));
    let mut sizes = sizes.map(|size| usize::from(size) + 1).cycle();
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let size = sizes.next().unwrap_or(usize::MAX).min(bytes.len());
        pieces.push(Bytes::copy_from_slice(bytes.split_off(..size).unwrap()));
    }
    pieces
}

pub fn body(pieces: Vec<Bytes>) -> crate::common::Body {
    let frames = pieces.into_iter().map(Frame::data).map(Ok);
    StreamBody::new(stream::iter(frames)).boxed_unsync()
}

/// The bytes of a body, and whether it ended without an error.
pub async fn drain(mut body: impl Body<Data = Bytes> + Unpin) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            end => return (bytes, end.is_none()),
        }
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.block_on(work)
}

pub fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// As Notepad would save it.
pub fn with_bom_and_crlf(text: &[u8]) -> Vec<u8> {
    let lines: Vec<_> = text.split(|&byte| byte == b'\n').collect();
    ["\u{feff}".as_bytes(), &lines.join(&b"\r\n"[..])].concat()
}

pub fn split<'a>(bytes: &'a [u8], at: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let start = memchr::memmem::find(bytes, at)?;
    Some((&bytes[..start], &bytes[start + at.len()..]))
}

pub fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    split(bytes, part.as_ref()).is_some()
}
