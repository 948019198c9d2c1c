//! Reads `Content-Encoding` (RFC 9110 §8.4), and the like headers of gRPC and Connect.

use http::HeaderMap;
use http::header::CONTENT_ENCODING;

use crate::common::headers::list_items;

/// What people and storage clients put in the header for bytes that are not compressed.
#[rustfmt::skip]
const UNCOMPRESSED: [&str; 18] = [
    "", "identity", "none", "null", "undefined", "false", "binary", "raw", "plain", "text", "7bit",
    "8bit", "base64", "chunked", "aws-chunked", "amz-1.0", "application/json",
    "application/octet-stream",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContentCoding {
    Gzip,
    /// With the zlib wrapper or, as some servers send it, without.
    Deflate,
    Brotli,
    Zstd,
}

/// A `Content-Encoding` that names an unknown coding, or several codings.
#[derive(Debug, PartialEq)]
pub struct UnreadableCoding;

impl ContentCoding {
    pub fn named(name: &[u8]) -> Option<Self> {
        let names = [
            ("gzip", Self::Gzip),
            ("x-gzip", Self::Gzip),
            ("deflate", Self::Deflate),
            ("br", Self::Brotli),
            ("zstd", Self::Zstd),
        ];
        let is_named = |(known, _): &(&str, Self)| name.eq_ignore_ascii_case(known.as_bytes());
        names.into_iter().find(is_named).map(|(_, coding)| coding)
    }

    /// `None` for a body that is not compressed.
    pub fn of_body(headers: &HeaderMap) -> Result<Option<Self>, UnreadableCoding> {
        let mut names = list_items(headers, &CONTENT_ENCODING).filter(|it| !is_uncompressed(it));
        match (names.next(), names.next()) {
            (None, _) => Ok(None),
            (Some(name), None) => Self::named(name).map(Some).ok_or(UnreadableCoding),
            (Some(_), Some(_)) => Err(UnreadableCoding),
        }
    }

    /// The coding of those messages of a gRPC or Connect stream that are flagged as compressed.
    pub fn of_messages(media_type: &str, headers: &HeaderMap) -> Option<Self> {
        let name = match media_type.strip_prefix("application/")? {
            name if name.starts_with("grpc-web-text") => return None,
            name if name.starts_with("grpc") => "grpc-encoding",
            name if name.starts_with("connect+") => "connect-content-encoding",
            _ => return None,
        };
        Self::named(headers.get(name)?.as_bytes())
    }

    /// Whether a decoder may take many MiB, and a few bytes may stand for as many.
    pub fn has_large_window(self) -> bool {
        matches!(self, Self::Brotli | Self::Zstd)
    }
}

/// A known label, a text's media type or a charset.
fn is_uncompressed(label: &[u8]) -> bool {
    if ContentCoding::named(label).is_some() {
        return false;
    }
    let label = String::from_utf8_lossy(label).to_ascii_lowercase();
    let label = label.strip_prefix("charset=").unwrap_or(&label);
    let label = label.trim_matches('"');
    UNCOMPRESSED.contains(&label)
        || label.starts_with("text/")
        || encoding_rs::Encoding::for_label(label.as_bytes()).is_some()
}
