//! Checks that a text is JSON (RFC 8259) on which parsers agree (RFC 7493): no repeated key, and
//! no half of a surrogate pair.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::strings::{is_certainly_valid, string_length};
use super::{Json, SPACE};
use crate::common::Refusal;
use crate::protocols::matching::number;
use crate::protocols::{MAX_DEPTH, unreadable};

enum JsonError {
    Syntax,
    RepeatedKey,
    TooDeep,
}

/// `cut_text` lets values, but not keys, hold half of a pair.
pub fn document(text: &str, cut_text: bool) -> Result<(), Refusal> {
    let mut reader = JsonValidator {
        rest: text,
        keys: Vec::new(),
        cut_text,
    };
    let read = reader.value(0);
    let at = text.len() - reader.rest.len();
    match read {
        Ok(()) if reader.rest.trim_start_matches(SPACE).is_empty() => Ok(()),
        Ok(()) | Err(JsonError::Syntax) => Err(unreadable(format!(
            "its JSON is malformed after {at} bytes"
        ))),
        Err(JsonError::RepeatedKey) => Err(unreadable(format!(
            "its JSON repeats a key in the object that ends at byte {at}"
        ))),
        Err(JsonError::TooDeep) => Err(Refusal::BodyTooLarge(
            format!("its JSON is more than {MAX_DEPTH} levels deep").into(),
        )),
    }
}

struct JsonValidator<'a> {
    rest: &'a str,
    /// The keys of the objects that are open.
    keys: Vec<Cow<'a, str>>,
    cut_text: bool,
}

impl<'a> JsonValidator<'a> {
    fn value(&mut self, depth: usize) -> Result<(), JsonError> {
        if self.eat("{") {
            self.object(depth)
        } else if self.eat("[") {
            self.list("]", depth, |reader| reader.value(depth + 1))
        } else if self.rest.starts_with('"') {
            let string = self.string()?;
            let is_valid = match self.cut_text {
                _ if is_certainly_valid(string.raw()) => true,
                true => serde_json::from_str::<IgnoredAny>(string.raw()).is_ok(),
                false => decode(string).is_some(),
            };
            is_valid.then_some(()).ok_or(JsonError::Syntax)
        } else if self.eat("true") || self.eat("false") || self.eat("null") {
            Ok(())
        } else {
            (_, self.rest) = number::split(self.rest).ok_or(JsonError::Syntax)?;
            Ok(())
        }
    }

    fn object(&mut self, depth: usize) -> Result<(), JsonError> {
        let outer = self.keys.len();
        self.list("}", depth, |reader| {
            let key = decode(reader.string()?).ok_or(JsonError::Syntax)?;
            reader.keys.push(key);
            reader.expect(":")?;
            reader.value(depth + 1)
        })?;
        let own = self.keys.get_mut(outer..).unwrap_or_default();
        own.sort_unstable();
        if !own.is_sorted_by(|a, b| a < b) {
            return Err(JsonError::RepeatedKey);
        }
        self.keys.truncate(outer);
        Ok(())
    }

    fn list(
        &mut self,
        close: &str,
        depth: usize,
        item: impl Fn(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        if depth == MAX_DEPTH {
            return Err(JsonError::TooDeep);
        }
        if self.eat(close) {
            return Ok(());
        }
        item(self)?;
        while self.eat(",") {
            item(self)?;
        }
        self.expect(close)
    }

    /// Its content is not yet checked.
    fn string(&mut self) -> Result<Json<'a>, JsonError> {
        self.rest = self.rest.trim_start_matches(SPACE);
        let length = string_length(self.rest.as_bytes());
        let (string, rest) = (length.and_then(|length| self.rest.split_at_checked(length)))
            .ok_or(JsonError::Syntax)?;
        self.rest = rest;
        Ok(Json(string))
    }

    fn expect(&mut self, token: &str) -> Result<(), JsonError> {
        self.eat(token).then_some(()).ok_or(JsonError::Syntax)
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start_matches(SPACE);
        let after = self.rest.strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }
}

fn decode(string: Json<'_>) -> Option<Cow<'_, str>> {
    let has_control = string.raw().bytes().fold(u8::MAX, u8::min) < b' ';
    string.as_str().filter(|_| !has_control)
}
