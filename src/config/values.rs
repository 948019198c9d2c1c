//! Small values that several parts of the policy share: names, durations, paths.

use std::path::{Path, PathBuf};
use std::time::Duration;

use http::HeaderName;

pub use crate::common::text::{json_pointer as pointer, one_line as line};

type Why = &'static str;

/// Headers that frame a message or end at the next hop. The gateway sets or removes them itself.
const NOT_END_TO_END: [&str; 14] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "trailers",
    "transfer-encoding",
    "upgrade",
];

/// The name of a service or secret. It shows in logs and metric labels as it is.
pub fn name(text: &str) -> Result<&str, Why> {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if (1..=100).contains(&text.len()) && text.bytes().all(valid) {
        return Ok(text);
    }
    Err("a name has up to 100 letters, digits, `-`, `_` and `.`")
}

pub fn header(text: &str) -> Result<HeaderName, Why> {
    let name: HeaderName = text.parse().map_err(|_| "this is not a header's name")?;
    if NOT_END_TO_END.contains(&name.as_str()) {
        return Err("this header frames the message or ends at the gateway, so it cannot be used");
    }
    Ok(name)
}

pub fn parameter(text: &str) -> Result<&str, Why> {
    let invalid = |c: char| c.is_control() || c.is_whitespace() || "&=#?%;".contains(c);
    if text.is_empty() || text.contains(invalid) {
        return Err("give the query parameter's name alone, without percent-encoding");
    }
    Ok(text)
}

pub fn variable(text: &str) -> Result<&str, Why> {
    let has = |class: fn(&u8) -> bool| text.as_bytes().iter().any(class);
    let valid = text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        && text.starts_with(|c: char| !c.is_ascii_digit());
    // Many tokens are valid names, and a variable's name is printed when it is not set.
    let token = text.len() >= 20
        && has(u8::is_ascii_lowercase)
        && (has(u8::is_ascii_digit) || has(u8::is_ascii_uppercase))
        && text.split('_').any(|word| word.len() >= 16);
    if !valid || token {
        return Err(
            "give the name of a variable, such as `API_KEY`, without `$` and not its value",
        );
    }
    Ok(text)
}

pub fn duration(text: &str) -> Result<Duration, Why> {
    let range = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    (humantime::parse_duration(text).ok())
        .filter(|duration| range.contains(duration) && !text.contains('M'))
        .ok_or(
            "expected a duration from 1ms to 365d with its unit, such as `500ms`, `10s` or `15m`",
        )
}

/// A file's path, which is relative to the policy's `folder`.
pub fn path(text: &str, folder: &Path) -> Result<PathBuf, Why> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err("expected the path of a file");
    }
    if text.starts_with(['~', '$']) {
        return Err("`~` and variables are not expanded; give the path in full");
    }
    Ok(folder.join(text))
}
