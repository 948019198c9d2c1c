//! Parsers for scalar values that several blocks of the policy share: names, durations, paths.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::HeaderName;
use ipnet::IpNet;

use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text::one_line;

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

/// The name of a service or secret. It appears unescaped in logs and metric labels.
pub fn name(text: &str) -> Result<&str, &'static str> {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if (1..=100).contains(&text.len()) && text.bytes().all(valid) {
        return Ok(text);
    }
    Err("a name has up to 100 letters, digits, `-`, `_` and `.`")
}

pub fn header(text: &str) -> Result<HeaderName, &'static str> {
    let name: HeaderName = text.parse().map_err(|_| "this is not a header's name")?;
    if NOT_END_TO_END.contains(&name.as_str()) {
        return Err("this header frames the message or ends at the gateway, so it cannot be used");
    }
    Ok(name)
}

pub fn parameter(text: &str) -> Result<&str, &'static str> {
    let invalid = |c: char| c.is_control() || c.is_whitespace() || "&=#?%;".contains(c);
    if text.is_empty() || text.contains(invalid) {
        return Err("give the query parameter's name alone, without percent-encoding");
    }
    Ok(text)
}

pub fn variable(text: &str) -> Result<&str, &'static str> {
    let has = |class: fn(&u8) -> bool| text.as_bytes().iter().any(class);
    let valid = text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        && text.starts_with(|c: char| !c.is_ascii_digit());
    // Rejects a pasted token: many are valid names, and an unset variable's name is printed.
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

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let range = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    (humantime::parse_duration(text).ok())
        .filter(|duration| range.contains(duration) && !text.contains('M'))
        .ok_or(
            "expected a duration from 1ms to 365d with its unit, such as `500ms`, `10s` or `15m`",
        )
}

/// A file's path, which is relative to the policy's `folder`.
pub fn path(text: &str, folder: &Path) -> Result<PathBuf, &'static str> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err("expected the path of a file");
    }
    if text.starts_with(['~', '$']) {
        return Err("`~` and variables are not expanded; give the path in full");
    }
    Ok(folder.join(text))
}

pub fn network(text: &str) -> Result<IpNet, String> {
    let network = (text.parse::<IpNet>().ok())
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .ok_or("expected a network such as `10.20.0.0/16`, or one address")?;
    if network != network.trunc() {
        let (whole, one) = (network.trunc(), network.addr());
        return Err(format!(
            "write `{whole}` for the whole network, or `{one}` for that address alone"
        ));
    }
    Ok(network)
}

/// Parses the value of a key that may be absent.
pub fn optional<T>(
    text: &Option<Spanned<String>>,
    read: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, Diagnostic> {
    (text.as_ref().map(|text| text.read(|text| read(text)))).transpose()
}

pub fn line(text: &Spanned<String>) -> Result<String, Diagnostic> {
    text.read(|text| one_line(text).map(str::to_owned))
}

pub fn optional_line(text: &Option<Spanned<String>>) -> Result<Option<String>, Diagnostic> {
    text.as_ref().map(line).transpose()
}
