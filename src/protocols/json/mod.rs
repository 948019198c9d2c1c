//! JSON that is validated once and then read in place. `rule` has the `json` key of a rule.
//!
//! No tree is built: it would take many times the body's size, round the numbers, and forget
//! the position of each value, which injection needs.

mod check;
pub mod rule;
mod strings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::ops::Range;

use super::matching::Number;
use super::{fold_case, unreadable};
use crate::common::Refusal;
use strings::string_length;

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// The text of one valid value, in which no object repeats a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Refusal> {
        check::document(text, false).map(|()| Self::already_checked(text))
    }

    /// The same, but a value may hold half of a surrogate pair, as JavaScript writes text that was
    /// truncated inside an emoji. Such a value has no [`Self::as_str`].
    pub fn parse_with_lone_surrogates(text: &'a str) -> Result<Self, Refusal> {
        check::document(text, true).map(|()| Self::already_checked(text))
    }

    pub(super) fn already_checked(text: &'a str) -> Self {
        Self(text.trim_matches(SPACE))
    }

    /// The value as it was written.
    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn as_bool(self) -> Option<bool> {
        self.0.parse().ok()
    }

    pub fn as_number(self) -> Option<Number> {
        Number::parse(self.0)
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if inner.contains('\\') {
            serde_json::from_str(self.0).ok().map(Cow::Owned)
        } else {
            Some(inner.into())
        }
    }

    /// Follows a JSON Pointer (RFC 6901), with the checks of [`Self::get`] at each step.
    pub fn pointer(self, pointer: &str) -> Result<Option<Self>, Refusal> {
        let mut value = self;
        for token in pointer_keys(pointer) {
            let next = match token.parse() {
                Ok(index) if value.is_array() => value.items().nth(index),
                // A server that takes one value or a list would look inside.
                Err(_) if value.is_array() => {
                    return Err(unreadable(
                        "its JSON has a list where a rule expects an object",
                    ));
                }
                _ => value.get(&token)?,
            };
            let Some(next) = next else { return Ok(None) };
            value = next;
        }
        Ok(Some(value))
    }

    /// An object's member. Refuses if some parser would take another key for this one: Go's
    /// ignore letter case, Protobuf's read `a_b` as `aB`, and some in C stop at a NUL.
    pub fn get(self, key: &str) -> Result<Option<Self>, Refusal> {
        self.get_any_spelling(&[key])
    }

    /// Like [`Self::get`], but treats `null` as absent.
    pub(super) fn get_non_null(self, key: &str) -> Result<Option<Self>, Refusal> {
        Ok(self.get(key)?.filter(|value| !value.is_null()))
    }

    /// Like [`Self::get`], for a member that has several valid spellings. Only one may be present.
    pub(super) fn get_any_spelling(self, keys: &[&str]) -> Result<Option<Self>, Refusal> {
        find_member(self.members(), keys)
    }

    /// An array's values. Anything else has none.
    pub fn items(self) -> impl Iterator<Item = Self> {
        JsonElements(self.0.strip_prefix('[').unwrap_or_default())
    }

    /// An object's keys and values. Anything else has none.
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> + Clone {
        let mut parts = JsonElements(self.0.strip_prefix('{').unwrap_or_default());
        std::iter::from_fn(move || Some((parts.next()?.as_str()?, parts.next()?)))
    }

    /// This value's byte range in the text that it was parsed from.
    pub fn span(self, text: &str) -> Range<usize> {
        let start = self.0.as_ptr().addr() - text.as_ptr().addr();
        start..start + self.0.len()
    }

    /// The edit to `text` that gives this object's member `key` the JSON text `value`.
    pub fn set(self, text: &str, key: &str, value: &str) -> Result<Edit, Refusal> {
        if let Some(old) = self.get(key)? {
            return Ok((old.span(text), value.into()));
        }
        if !self.is_object() {
            return Err(unreadable(format!(
                "its JSON has no object to hold `{key}`"
            )));
        }
        let comma = self.members().next().map_or("", |_| ",");
        let end = self.span(text).end - 1;
        Ok((end..end, format!("{comma}{}:{value}", quote(key))))
    }

    /// This object's text without the members whose key `is_dropped`, if it has any.
    pub fn without(self, is_dropped: impl Fn(&str) -> bool) -> Option<String> {
        self.members().find(|(key, _)| is_dropped(key))?;
        let (mut kept, mut start) = (String::from("{"), 1);
        for (key, value) in self.members() {
            let end = value.span(self.0).end;
            let member = self.0.get(start..end)?;
            if !is_dropped(&key) {
                // The first member has no comma before it.
                kept += match kept.len() {
                    1 => member.trim_start_matches(SPACE).trim_start_matches(','),
                    _ => member,
                };
            }
            start = end;
        }
        Some(kept + self.0.get(start..)?)
    }
}

/// [`Json::get_any_spelling`], among members that have been read already.
pub(super) fn find_member<'a>(
    members: impl Iterator<Item = (Cow<'a, str>, Json<'a>)>,
    keys: &[&str],
) -> Result<Option<Json<'a>>, Refusal> {
    let key = keys.first().copied().unwrap_or_default();
    let mut alike = members.filter(|(sent, _)| is_alike(sent, key));
    match (alike.next(), alike.next()) {
        (None, _) => Ok(None),
        (Some((sent, value)), None) if keys.contains(&&*sent) => Ok(Some(value)),
        _ => Err(unreadable(format!(
            "its JSON has another spelling of the key `{key}`"
        ))),
    }
}

/// A byte range of a text, and its replacement.
pub type Edit = (Range<usize>, String);

/// `edits` must be sorted and must not overlap.
pub fn apply_edits(text: &str, edits: &[Edit]) -> String {
    let added: usize = edits.iter().map(|(_, new)| new.len()).sum();
    let (mut result, mut at) = (String::with_capacity(text.len() + added), 0);
    for (old, new) in edits {
        result.extend([text.get(at..old.start).unwrap_or_default(), new]);
        at = old.end;
    }
    result + text.get(at..).unwrap_or_default()
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The keys that a JSON Pointer names.
pub fn pointer_keys(pointer: &str) -> impl Iterator<Item = String> {
    (pointer.split('/').skip(1)).map(|token| token.replace("~1", "/").replace("~0", "~"))
}

/// Normalises a key, so that keys which some parser treats as equal are equal.
pub fn folded(key: &str) -> Cow<'_, str> {
    match key.bytes().all(|byte| byte.is_ascii_lowercase()) {
        true => key.into(),
        false => fold(key).collect(),
    }
}

fn is_alike(one: &str, other: &str) -> bool {
    let initial = |key: &str| key.bytes().next().filter(u8::is_ascii_alphabetic);
    match (initial(one), initial(other)) {
        (Some(a), Some(b)) if !a.eq_ignore_ascii_case(&b) => false,
        _ => one == other || fold(one).eq(fold(other)),
    }
}

/// `_id` and `id` stay distinct, as they do for every parser.
fn fold(key: &str) -> impl Iterator<Item = char> {
    let kept = |&(at, c): &(usize, char)| at == 0 || (c != '_' && c != '-');
    fold_case(key).enumerate().filter(kept).map(|(_, c)| c)
}

/// Iterates over the keys and values after an opening bracket.
#[derive(Clone)]
struct JsonElements<'a>(&'a str);

impl<'a> Iterator for JsonElements<'a> {
    type Item = Json<'a>;

    fn next(&mut self) -> Option<Json<'a>> {
        let rest = (self.0).trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        let (value, rest) = rest.split_at_checked(value_length(rest.as_bytes())?)?;
        self.0 = rest;
        Some(Json(value))
    }
}

/// The length of the valid value that starts `bytes`, or `None` at a closing bracket.
fn value_length(bytes: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        match bytes.get(at)? {
            b'"' => at += string_length(bytes.get(at..)?)? - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.checked_sub(1)?,
            _ if depth == 0 => return bytes.iter().position(|b| b",]} \t\r\n".contains(b)),
            _ => {}
        }
        at += 1;
        if depth == 0 {
            return Some(at);
        }
    }
}
