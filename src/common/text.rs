//! Text helpers: reading files as editors save them, and escaping and validating untrusted text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a text file of at most `limit` bytes. A byte order mark picks the encoding and is dropped.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    decode(&read_bytes(path, limit)?)
}

pub fn read_bytes(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let why = format!("larger than the limit of {} KiB", limit / 1024);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let why = "not valid UTF-8; save it as UTF-8";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    Ok(text.into_owned())
}

/// Escapes control characters, which a terminal would interpret.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// Escapes JSON to plain ASCII, since serde leaves some terminal control characters as they are.
pub fn ascii_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' {
            text.push(c);
        } else {
            let mut units = [0; 2];
            let units = c.encode_utf16(&mut units).iter();
            text.extend(units.map(|unit| format!("\\u{unit:04x}")));
        }
    }
    text
}

/// The longest prefix of at most `limit` bytes.
pub fn truncate(text: &str, limit: usize) -> &str {
    let end = (0..=limit.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    end.and_then(|end| text.get(..end)).unwrap_or_default()
}

/// Accepts text that is not blank and has no control characters.
pub fn one_line(text: &str) -> Result<&str, &'static str> {
    if text.trim().is_empty() || text.contains(char::is_control) {
        return Err("expected one line of text");
    }
    Ok(text)
}

/// Accepts a JSON Pointer (RFC 6901), except the empty one for the whole document.
pub fn json_pointer(text: &str) -> Result<&str, &'static str> {
    let escapes = text.split('~').skip(1).all(|s| s.starts_with(['0', '1']));
    if !text.starts_with('/') || !escapes || text.contains(char::is_control) {
        return Err("expected a JSON Pointer, such as `/user/name`; `~0` is `~` and `~1` is `/`");
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_become_text() {
        let shown = printable("a\x1b[2J\r\n\u{202e}\"é");
        assert_eq!(shown, "a\\u{1b}[2J\\r\\n\\u{202e}\"é");
    }

    #[test]
    fn truncation_never_splits_a_character() {
        let cut = [2, 3, 9].map(|limit| truncate("aé", limit));
        assert_eq!(cut, ["a", "aé", "aé"]);
    }
}
