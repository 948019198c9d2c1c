//! Validates and escapes text from an audit record, so that it is a literal in a rule.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::common::text::truncate;
use crate::telemetry::audit::MAX_PATH;

pub const INEXPRESSIBLE: &str = "with a method, host or path that a rule cannot state";

/// Paths are judged after decoding, so an encoded character matches itself.
const SPECIAL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'*')
    .add(b'{')
    .add(b'}')
    .add(b'"')
    .add(b'\\');

/// `ANY` and `GET|PUT` are valid as a request's method, and mean more in a rule.
pub fn method(method: &str) -> Result<&str, &'static str> {
    let is_plain = method.bytes().all(|b| b.is_ascii_uppercase() || b == b'-');
    let is_one = is_plain && method != "ANY" && (1..32).contains(&method.len());
    is_one.then_some(method).ok_or(INEXPRESSIBLE)
}

/// A pattern that matches this path alone.
pub fn path(path: &str) -> Result<String, &'static str> {
    // The log truncates a long path at a character boundary.
    if path.len() > MAX_PATH - char::MAX.len_utf8() {
        Err("with a path that the log may have cut short")
    } else if path.contains("******") {
        Err("with a masked secret in the path")
    } else if !path.starts_with('/') || path.contains(['?', '#']) {
        Err(INEXPRESSIBLE)
    } else {
        Ok(utf8_percent_encode(path, SPECIAL).to_string())
    }
}

/// Accepts the name of a ref, tool or field if it needs no escaping in a pattern or in quotes.
pub fn word(name: &str) -> Option<&str> {
    let is_plain = |b: u8| b.is_ascii_alphanumeric() || b"-_./:@+=".contains(&b);
    ((1..=200).contains(&name.len()) && name.bytes().all(is_plain)).then_some(name)
}

/// A name for a new service, which is added to `taken`.
pub fn service_name(preferred: &str, taken: &mut BTreeSet<String>) -> String {
    let stem = name(preferred.strip_prefix("http://").unwrap_or(preferred), "");
    let (mut name, mut count) = (stem.clone(), 1);
    while !taken.insert(name.clone()) {
        count += 1;
        name = format!("{stem}-{count}");
    }
    name
}

/// Keeps letters, digits and the characters in `also`; anything else becomes a dash.
pub fn name(text: &str, also: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !also.contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    match words.is_empty() {
        true => "unnamed".to_owned(),
        false => truncate(&words.join("-"), 90).to_owned(),
    }
}
