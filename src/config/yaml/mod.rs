//! Parses YAML into typed values that keep their positions, with size limits and our own errors.
//!
//! The text becomes a tree first. Read straight into our types, the YAML library's large
//! deserializer would be compiled again for each of them, at a cost of megabytes.

mod deserializer;
mod paste_artifacts;
mod tree;

use serde::de::DeserializeOwned;

use crate::common::spanned::Diagnostic;
use deserializer::NodeDeserializer;

const WRONG_TYPE: &str =
    "this is not the kind of value that belongs here; `keystile schema` gives the format";

pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Diagnostic> {
    parse_file(text, 0)
}

/// `file` is for `Position::file`.
pub fn parse_file<T: DeserializeOwned + Default>(text: &str, file: u32) -> Result<T, Diagnostic> {
    let text = text.trim_start_matches('\u{feff}');
    let read = tree::read(text).and_then(|root| {
        let Some(mut node) = root else {
            return Ok(T::default());
        };
        if !text.is_ascii() {
            paste_artifacts::clean_values(&mut node, text)?;
        }
        let node = &node;
        T::deserialize(NodeDeserializer { node, text, file }).map_err(|error| error.0)
    });
    read.map_err(|diagnostic| {
        let mut diagnostic = paste_artifacts::find_cause(text, &diagnostic).unwrap_or(diagnostic);
        diagnostic.at.file = file;
        diagnostic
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
