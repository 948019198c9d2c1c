//! The spellings of header and query parameter names that some origin treats as equal.

use http::HeaderName;

use crate::protocols::matching::{glob, percent_decode};

/// CGI-style servers cannot tell `X_A` or `X.A` from `X-A`. `name` is in lower case.
pub fn is_header_like(sent: &HeaderName, name: &str) -> bool {
    let fold = |b: u8| if b.is_ascii_alphanumeric() { b } else { b'-' };
    let sent = sent.as_str();
    sent.len() == name.len() && sent.bytes().map(fold).eq(name.bytes().map(fold))
}

/// The undecoded values of all parameters that some origin would read as `name`.
pub fn parameters_like<'a>(name: &str, query: &'a str) -> impl Iterator<Item = &'a str> {
    let name = fold_name(name);
    let parts = query.split('&').filter(|pair| pair.contains(';'));
    let pairs = (query.split('&')).chain(parts.flat_map(|pair| pair.split(';')));
    pairs.map(split_pair).filter_map(move |(sent, value)| {
        let sent = fold_name(&percent_decode(&percent_decode(sent)));
        // PHP, Rack and Express read `a[]` and `a[0]` as `a`; PHP reads `a[b` as `a_b`.
        let rest = sent.strip_prefix(&name);
        let alike = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['[', '\0']))
            || sent.replacen('[', "_", 1) == name
            || sent.trim_matches(['[', ']']) == name;
        alike.then_some(value)
    })
}

/// ASP.NET ignores letter case; PHP drops leading spaces and reads `.` and space as `_`.
fn fold_name(name: &str) -> String {
    glob::fold(name).trim().replace(['.', ' '], "_")
}

pub fn split_pair(pair: &str) -> (&str, &str) {
    pair.split_once('=').unwrap_or((pair, ""))
}

pub fn form_decode(text: &str) -> String {
    percent_decode(&text.replace('+', " ")).into_owned()
}
