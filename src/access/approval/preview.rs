//! Renders a held request for the operator who decides on it.

use std::borrow::Cow;

use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};

use super::ApprovalRequest;
use super::fingerprint::is_significant;
use crate::common::text;
use crate::protocols;

const MAX_SHOWN: usize = 64 * 1024;
/// Longer bodies are not decoded or indented, since most of the result would be truncated.
const MAX_DECODED: usize = 1024 * 1024;
const MAX_DEPTH: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct RequestPreview {
    /// Path and query.
    pub target: String,
    /// The headers that the approval covers.
    headers: Vec<(String, String)>,
    body: String,
    body_bytes: usize,
    /// The approval covers more than `body` shows.
    body_cut: bool,
}

pub fn render(request: &ApprovalRequest<'_>) -> RequestPreview {
    let (headers, body, masker) = (request.headers, request.body, request.masker);
    let shown = |bytes: &[u8]| String::from(masker.mask_text(&String::from_utf8_lossy(bytes)));
    let header = |(name, value): (&http::HeaderName, &http::HeaderValue)| match name.as_str() {
        "authorization" | "cookie" => (name.to_string(), "(hidden)".into()),
        _ => (shown(name.as_ref()), shown(value.as_bytes())),
    };
    let inspected = protocols::BufferedBody::new(headers, body, MAX_DECODED);
    let decoded = inspected.content().unwrap_or(body);
    let start = decoded.get(..MAX_DECODED).unwrap_or(decoded);
    let is_form = (headers.get(CONTENT_TYPE)).is_some_and(|kind| {
        kind.as_bytes()
            .starts_with(b"application/x-www-form-urlencoded")
    });
    let readable = if is_form {
        let line = |(name, value): (Cow<str>, Cow<str>)| {
            format!("{} = {}\n", text::printable(&name), text::printable(&value))
        };
        String::from_iter(form_urlencoded::parse(start).map(line)).into_bytes()
    } else if serde_json::from_slice::<serde::de::IgnoredAny>(start).is_ok() {
        indent(start)
    } else if is_binary(start) && !masker.finds_secret(start) {
        hex_dump(start)
    } else {
        start.to_vec()
    };
    let summary = request.summary.iter().map(|it| shown(it.as_bytes()) + "\n");
    let readable = String::from_iter(summary) + &shown(&readable);
    let significant = headers.iter().filter(|(name, _)| is_significant(name));
    RequestPreview {
        target: shown(request.target.path_and_query().as_str().as_bytes()),
        headers: significant.map(header).collect(),
        body: text::truncate(&readable, MAX_SHOWN).into(),
        body_bytes: body.len(),
        body_cut: readable.len() > MAX_SHOWN || start.len() < decoded.len(),
    }
}

/// A character that is only cut short at the end does not count.
fn is_binary(body: &[u8]) -> bool {
    body.contains(&0) || str::from_utf8(body).is_err_and(|error| error.error_len().is_some())
}

fn hex_dump(bytes: &[u8]) -> Vec<u8> {
    let bytes = bytes.get(..MAX_SHOWN).unwrap_or(bytes);
    let line = |row: &[u8]| {
        let hex = String::from_iter(row.iter().map(|byte| format!("{byte:02x} ")));
        let text = row.iter().map(|&it| {
            if it.is_ascii_graphic() {
                it.into()
            } else {
                '.'
            }
        });
        format!("{hex:48}{}\n", String::from_iter(text))
    };
    String::from_iter(bytes.chunks(16).map(line)).into_bytes()
}

/// Lays out valid JSON by its white space alone. Parsing and printing it again would drop a
/// repeated key and round a number, and so show something other than what is sent.
fn indent(json: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    let new_line = |out: &mut Vec<u8>, depth: usize| {
        out.push(b'\n');
        out.resize(out.len() + 2 * depth.min(MAX_DEPTH), b' ');
    };
    for &byte in json {
        match byte {
            _ if in_string => {
                out.push(byte);
                in_string = escaped || byte != b'"';
                escaped = !escaped && byte == b'\\';
            }
            b'{' | b'[' | b',' => {
                out.push(byte);
                depth += usize::from(byte != b',');
                new_line(&mut out, depth);
            }
            b'}' | b']' => {
                depth = depth.saturating_sub(1);
                new_line(&mut out, depth);
                out.push(byte);
            }
            b':' => out.extend(b": "),
            _ if byte.is_ascii_whitespace() => {}
            _ => {
                out.push(byte);
                in_string = byte == b'"';
            }
        }
        if out.len() > 2 * MAX_SHOWN {
            break;
        }
    }
    out
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_is_laid_out_and_nothing_else_changes() {
        let shown = super::indent(br#"{"a" : 1.10,"a":["x\", {y\\"]}"#);
        let expected = "{\n  \"a\": 1.10,\n  \"a\": [\n    \"x\\\", {y\\\\\"\n  ]\n}";
        assert_eq!(String::from_utf8(shown).unwrap(), expected);
    }
}
