//! Headers for the collector. Their values are secrets, so no error quotes any of the text.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use crate::common::{text, text_file};

const MAX_HEADERS: usize = 100;

/// Each line is `Name: value`, a list as in `OTEL_EXPORTER_OTLP_HEADERS`, a comment or blank.
pub fn parse_lines(lines: &str) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (number, line) in (1..).zip(text_file::lines(lines)) {
        add_line(&mut headers, line.trim()).map_err(|why| format!("line {number} {why}"))?;
    }
    Ok(headers)
}

/// The form of `OTEL_EXPORTER_OTLP_HEADERS`.
pub fn parse_list(list: &str) -> Result<HeaderMap, &'static str> {
    let mut headers = HeaderMap::new();
    add_list(&mut headers, list).map(|()| headers)
}

/// `key=value,key=value` with percent-encoded values, as in W3C Baggage.
pub fn pairs(list: &str) -> Result<Vec<(String, String)>, &'static str> {
    let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into());
    let pair = |entry: &str| {
        let (key, value) = entry.split_once('=').filter(|it| !it.0.trim().is_empty())?;
        decode(key).zip(decode(value))
    };
    let entries = list.split(',').filter(|entry| !entry.trim().is_empty());
    (entries.map(pair).collect::<Option<_>>())
        .ok_or("is not `name=value,name=value`; write a comma in a value as `%2C`")
}

fn add_line(headers: &mut HeaderMap, line: &str) -> Result<(), &'static str> {
    if line.is_empty() || line.starts_with('#') {
        return Ok(());
    }
    if line.contains(" #") || line.contains("\t#") {
        return Err("has a `#` after a space; put a comment on a line of its own");
    }
    if (line.trim_start_matches("export ")).starts_with("OTEL_") {
        return Err("sets a variable; keep only what follows the first `=`");
    }
    match line.split_once(':') {
        Some((name, value)) if !name.contains('=') => add(headers, name.trim(), value.trim()),
        _ if line.contains('=') => add_list(headers, line),
        _ => Err("is not `Name: value`"),
    }
}

fn add_list(headers: &mut HeaderMap, list: &str) -> Result<(), &'static str> {
    (pairs(unquote(list))?.iter()).try_for_each(|(name, value)| add(headers, name, value))
}

fn add(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), &'static str> {
    let name: HeaderName = (name.parse()).map_err(|_| "has something that is no header's name")?;
    let spaced = value.replace('\t', " ");
    if text::printable(&spaced) != spaced || value.starts_with(text::CURLY_QUOTES) {
        return Err("holds an invisible character, a no-break space or curly quotes; retype it");
    }
    if headers.len() == MAX_HEADERS {
        return Err("brings the headers to more than 100");
    }
    let mut value = HeaderValue::from_str(unquote(value)).map_err(|_| "has an invalid value")?;
    value.set_sensitive(true);
    headers.append(name, value);
    Ok(())
}

/// Removes quotes round the whole, which come with a value copied from YAML or a shell.
fn unquote(text: &str) -> &str {
    let inside = |quote: char| {
        let inside = text.strip_prefix(quote)?.strip_suffix(quote)?;
        (!inside.contains(quote)).then_some(inside)
    };
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}
