//! The canonical request: the normalized form of a request that both sides hash.

use http::HeaderMap;
use http::request::Parts;
use percent_encoding::{AsciiSet, percent_decode_str, percent_encode};
use secrecy::zeroize::Zeroizing;

use crate::common::Refusal;
use crate::secrets::RESERVED;

const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

pub struct CanonicalRequest {
    /// Holds the session token.
    pub text: Zeroizing<Vec<u8>>,
    pub signed_headers: String,
}

impl CanonicalRequest {
    pub fn of(head: &Parts, is_s3: bool, payload_hash: &str) -> Result<Self, Refusal> {
        let path = match is_s3 {
            true => s3_path(head.uri.path())?,
            false => other_path(head.uri.path()),
        };
        let query = query(head.uri.query().unwrap_or_default());
        let names = head.headers.keys().map(|name| name.as_str());
        let mut names: Vec<_> = names.filter(|name| is_signed(name)).collect();
        names.sort_unstable();
        let signed_headers = names.join(";");

        let mut text = Zeroizing::new(format!("{}\n{path}\n{query}\n", head.method).into_bytes());
        for name in names {
            write_header(&mut text, name, &head.headers);
        }
        text.extend(format!("\n{signed_headers}\n{payload_hash}").bytes());
        Ok(Self {
            text,
            signed_headers,
        })
    }
}

/// S3 signs the object's key, encoded once, with every slash kept.
fn s3_path(path: &str) -> Result<String, Refusal> {
    if path.contains('+') {
        return Err(Refusal::AmbiguousPath(
            "the path holds a `+`, which S3 reads as a space and other stores as a plus sign; \
             write `%20` or `%2B`"
                .into(),
        ));
    }
    let key: Vec<_> = percent_decode_str(path).collect();
    Ok(percent_encode(&key, RESERVED_IN_PATH).to_string())
}

/// Other services merge slashes and encode the path a second time. `Target` has no dot segments.
fn other_path(path: &str) -> String {
    let mut bytes = path.as_bytes().to_vec();
    bytes.dedup_by(|a, b| (*a, *b) == (b'/', b'/'));
    percent_encode(&bytes, RESERVED_IN_PATH).to_string()
}

fn query(query: &str) -> String {
    let normalize = |text: &str| {
        let bytes: Vec<_> = percent_decode_str(&text.replace('+', " ")).collect();
        percent_encode(&bytes, RESERVED).to_string()
    };
    let mut pairs: Vec<_> = (query.split('&').filter(|pair| !pair.is_empty()))
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| [normalize(name), normalize(value)])
        .collect();
    pairs.sort_unstable();
    let pairs: Vec<_> = pairs.iter().map(|pair| pair.join("=")).collect();
    pairs.join("&")
}

/// The headers that AWS requires and those that describe the content. No later hop rewrites them.
fn is_signed(name: &str) -> bool {
    (name.starts_with("x-amz") && name != "x-amzn-trace-id")
        || matches!(
            name,
            "host" | "content-encoding" | "content-md5" | "content-type" | "date" | "range"
        )
}

fn write_header(text: &mut Vec<u8>, name: &str, headers: &HeaderMap) {
    text.extend(name.bytes());
    for (index, value) in headers.get_all(name).iter().enumerate() {
        text.push(if index == 0 { b':' } else { b',' });
        let words = value.as_bytes().split(u8::is_ascii_whitespace);
        for (index, word) in words.filter(|word| !word.is_empty()).enumerate() {
            if index > 0 {
                text.push(b' ');
            }
            text.extend(word);
        }
    }
    text.push(b'\n');
}
