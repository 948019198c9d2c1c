//! Splices a secret into a path, a form or JSON, and leaves every other byte unchanged.
//!
//! Each escaping used here is one that masking recognizes, in case the origin echoes it.

use percent_encoding::{AsciiSet, utf8_percent_encode};

use crate::common::{Refusal, Secret};
use crate::protocols::json::{self, apply_edits};
use crate::protocols::{BufferedBody, form, unreadable};
use crate::secrets::RESERVED;

/// Keeps the `:` of tokens such as Telegram's, as RFC 3986 §3.3 allows.
const SEGMENT: &AsciiSet = &RESERVED
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b'=')
    .remove(b':')
    .remove(b'@');

/// Replaces what follows `prefix` in the path's segment number `segment`, counted from 1.
#[expect(clippy::disallowed_methods, reason = "to be injected")]
pub fn path_segment(
    path_and_query: &str,
    segment: usize,
    prefix: &str,
    secret: &Secret,
) -> Result<String, Refusal> {
    let path = path_and_query.split('?').next().unwrap_or_default();
    let before: Vec<_> = path.split('/').take(segment).skip(1).collect();
    // If the origin counted segments differently, the secret could land in one that it stores.
    if (before.iter()).any(|part| part.is_empty() || part.contains(['%', ';'])) {
        let why = "the path holds `//`, `%` or `;` before the segment for the key";
        return Err(Refusal::AmbiguousPath(why.into()));
    }
    let old = path.split('/').nth(segment).filter(|_| segment > 0);
    let Some(old) = old.filter(|old| old.starts_with(prefix)) else {
        let why = format!("segment {segment} of its path must be `{prefix}` and a placeholder");
        return Err(Refusal::BadRequest(why.replace("`` and ", "").into()));
    };
    let start = 1 + before.iter().map(|part| part.len() + 1).sum::<usize>();
    let new = utf8_percent_encode(secret.expose(), SEGMENT).to_string();
    let edit = (start + prefix.len()..start + old.len(), new);
    Ok(apply_edits(path_and_query, &[edit]))
}

/// The form, uncompressed, with its field `name` replaced or added.
#[expect(clippy::disallowed_methods, reason = "to be injected")]
pub fn form_field(
    body: &BufferedBody,
    query: Option<&str>,
    name: &str,
    secret: &Secret,
) -> Result<Vec<u8>, Refusal> {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    form::check_query(name, query)?;
    let (field, text) = (body.form()?.get(name)?, body.text()?);
    let value = encode(secret.expose());
    let edit = match field {
        Some(field) => (field.span.clone(), format!("={value}")),
        None => {
            let joint = if text.is_empty() { "" } else { "&" };
            let pair = format!("{joint}{}={value}", encode(name));
            (text.len()..text.len(), pair)
        }
    };
    Ok(apply_edits(text, &[edit]).into())
}

/// The JSON, uncompressed, with the value at `pointer` replaced, or added to its object.
#[expect(clippy::disallowed_methods, reason = "to be injected")]
pub fn json_field(
    body: &BufferedBody,
    query: Option<&str>,
    pointer: &str,
    secret: &Secret,
) -> Result<Vec<u8>, Refusal> {
    let (root, text) = (body.json()?, body.text()?);
    let value = json::quote(secret.expose());
    let edit = match body.json_at(pointer, query)? {
        Some(old) => (old.span(text), value),
        None => {
            let (parent, _) = pointer.rsplit_once('/').unwrap_or_default();
            let missing = || unreadable(format!("its JSON has no object at `{parent}`"));
            let object = root.pointer(parent)?.ok_or_else(missing)?;
            let key = json::pointer_keys(pointer).last().unwrap_or_default();
            object.set(text, &key, &value)?
        }
    };
    Ok(apply_edits(text, &[edit]).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocols::testing::{FORM, JSON, headers};

    fn secret() -> Secret {
        Secret::new("1:a/\"&?")
    }

    #[test]
    fn a_segment_keeps_its_prefix() {
        let place = |path, segment| path_segment(path, segment, "bot", &secret()).ok();
        assert_eq!(place("/botX/a?b=/", 1).unwrap(), "/bot1:a%2F%22&%3F/a?b=/");
        assert_eq!(place("/file/bot?", 2).unwrap(), "/file/bot1:a%2F%22&%3F?");
        for path in ["/botX", "/a/X", "//botX", "/a%2Fb/botX", "/a?/botX"] {
            assert_eq!(place(path, 2), None, "{path}");
        }
    }

    #[test]
    fn a_form_field_is_replaced_or_added() {
        let headers = headers(&[FORM]);
        for (old, new) in [
            ("a=%7e&k=x&b", Some("a=%7e&k=1%3Aa%2F%22%26%3F&b")),
            ("%6b", Some("%6b=1%3Aa%2F%22%26%3F")),
            ("a=1", Some("a=1&k=1%3Aa%2F%22%26%3F")),
            ("", Some("k=1%3Aa%2F%22%26%3F")),
            ("k=x&K=y", None),
        ] {
            let body = BufferedBody::new(&headers, old.as_bytes(), 99);
            let placed = form_field(&body, None, "k", &secret());
            assert_eq!(placed.ok(), new.map(Vec::from), "{old}");
        }
    }

    #[test]
    fn a_json_field_is_replaced_or_added() {
        let headers = headers(&[JSON]);
        for (old, new) in [
            (
                r#" {"a": {"k": [0] }, "n": 1.0}"#,
                Some(r#" {"a": {"k": "1:a/\"&?" }, "n": 1.0}"#),
            ),
            (r#"{"a":{ }}"#, Some(r#"{"a":{ "k":"1:a/\"&?"}}"#)),
            (r#"{"a":{"b":1}}"#, Some(r#"{"a":{"b":1,"k":"1:a/\"&?"}}"#)),
            (r#"{"a":{"K":1}}"#, None),
            (r#"{"a":[]}"#, None),
            ("{}", None),
        ] {
            let body = BufferedBody::new(&headers, old.as_bytes(), 99);
            let placed = json_field(&body, None, "/a/k", &secret());
            assert_eq!(placed.ok(), new.map(Vec::from), "{old}");
        }
    }
}
