//! Parses YAML into typed values that keep their positions, with size limits and our own errors.
//!
//! The text becomes a tree first. Read straight into our types, the YAML library's large
//! deserializer would be compiled again for each of them, at a cost of megabytes.

mod deserializer;
mod tree;

use serde::de::DeserializeOwned;

use crate::common::spanned::{Diagnostic, Position};
use deserializer::NodeDeserializer;

const WRONG_TYPE: &str =
    "this is not the kind of value that belongs here; `keystile schema` gives the format";

pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Diagnostic> {
    let text = text.trim_start_matches('\u{feff}');
    let read = tree::read(text).and_then(|root| match &root {
        Some(node) => T::deserialize(NodeDeserializer { node, text }).map_err(|error| error.0),
        None => Ok(T::default()),
    });
    read.map_err(|diagnostic| find_paste_debris(text, diagnostic.at).unwrap_or(diagnostic))
}

/// Finds debris from pasting out of a chat or a web page. The YAML parser fails only later in the
/// text, with a misleading error.
fn find_paste_debris(text: &str, failed: Position) -> Option<Diagnostic> {
    (1..=failed.line)
        .zip(text.lines())
        .find_map(|(line, text)| {
            let is_key = |c: char| c.is_ascii_alphanumeric() || " -_:".contains(c);
            let (start, rest) = text.split_at(text.find(|c| !is_key(c))?);
            let is_layout = start.trim().is_empty() || start.ends_with([':', '-']);
            let why = match rest.chars().next()? {
                '`' if text.starts_with("```") => "this is a Markdown fence; remove the line",
                '\u{a0}' if is_layout => "this is a no-break space; type a plain one",
                _ => return None,
            };
            let column = u32::try_from(start.len() + 1).ok()?;
            Some(Position { line, column }.error(why))
        })
}

/// Quotes a key for an error message only if it looks like a key, and so not like a secret.
fn quoted_key(key: &str) -> String {
    let looks_like_key = key
        .bytes()
        .all(|b| b.is_ascii_lowercase() || b"_-".contains(&b));
    if looks_like_key && (1..=20).contains(&key.len()) {
        format!(" `{key}`")
    } else {
        String::new()
    }
}
