//! Overwrites the text of named JSON members, at equal length and without holding a byte back.
//!
//! It follows strings and brackets only, so it also serves JSON lines, events and JSONP.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;

use super::Rewrite;

/// A longer key matches no name.
const MAX_KEY: usize = 1024;
/// Beyond this depth `parent.key` is not tracked, and keys are masked along with their values.
const MAX_DEPTH: usize = 256;

/// Each name is a key, or `parent.key` for a key of the object that has the key `parent`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MaskedFieldNames {
    names: Arc<[String]>,
    /// How many of the first names come from the policy itself. The rest come from a preset.
    own: usize,
}

impl MaskedFieldNames {
    pub fn new(names: Vec<String>, own: usize) -> Self {
        let names = names.into();
        Self { names, own }
    }

    /// The names to mask in a response of this type. A preset's API labels its JSON, so any other
    /// response is a file, which must not change. A policy's own API may send JSON as text.
    pub fn for_response(&self, media_type: &str) -> Option<Self> {
        if is_json(media_type) {
            return Some(self.clone());
        }
        let is_text = media_type.starts_with("text/")
            || media_type.contains("json")
            || media_type.contains("javascript");
        let own = self.names.get(..self.own)?;
        (is_text && !own.is_empty()).then(|| Self::new(own.into(), own.len()))
    }
}

impl Deref for MaskedFieldNames {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.names
    }
}

/// JSON, JSONP, or a response with no media type.
fn is_json(media_type: &str) -> bool {
    let subtype = media_type.split_once('/').map_or("", |(_, it)| it);
    // GitHub sends a file's bytes as `vnd.github.raw+json`.
    let is_file = subtype.starts_with("vnd.github")
        && (subtype.split(['.', '+'])).any(|part| ["raw", "html", "diff", "patch"].contains(&part));
    media_type.is_empty()
        || ["json", "javascript", "x-javascript"].contains(&subtype)
        || (subtype.ends_with("+json") && !is_file)
}

#[derive(Default)]
pub struct JsonFieldMasker {
    names: MaskedFieldNames,
    depth: usize,
    open: Vec<JsonContainer>,
    string: Option<JsonString>,
    escaped: bool,
    /// The last string, still escaped. It is a key if a colon follows.
    key: Vec<u8>,
    after_colon: bool,
    /// The depth of the named member whose value is an object or array, while that is open.
    masked_from: Option<usize>,
}

struct JsonContainer {
    is_array: bool,
    /// The container's key. An item of an array has the array's key.
    key: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum JsonString {
    Shown,
    Masked,
}

impl JsonFieldMasker {
    pub fn new(names: MaskedFieldNames) -> Self {
        Self {
            names,
            ..Self::default()
        }
    }

    /// Resets the state for the next message.
    pub(super) fn restart(&mut self) {
        *self = Self::new(self.names.clone());
    }

    /// A masked copy of the stream's next bytes, if they need one.
    pub(super) fn mask(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (mut copy, mut at) = (None, 0);
        while let Some(rest @ [byte, ..]) = bytes.get(at..) {
            let Some(text) = self.string else {
                self.structure(*byte);
                at += 1;
                continue;
            };
            let (length, ends) = self.string_part(rest);
            let part = at..at + length;
            if text == JsonString::Shown {
                let room = (MAX_KEY + 1).saturating_sub(self.key.len());
                self.key.extend(rest.iter().take(length.min(room)));
            } else if let Some(part) = copy.get_or_insert_with(|| bytes.to_vec()).get_mut(part) {
                part.fill(b'*');
            }
            if ends {
                self.string = None;
            }
            at += length + usize::from(ends);
        }
        copy
    }

    /// Returns how much of `bytes` is inside the string, and whether the string ends there. No JSON
    /// string holds a line break, so a line break resynchronizes the parser after a stray quote.
    fn string_part(&mut self, bytes: &[u8]) -> (usize, bool) {
        let mut at = 0;
        loop {
            if self.escaped && at < bytes.len() {
                self.escaped = false;
                at += usize::from(bytes.get(at) != Some(&b'\n'));
            }
            let rest = bytes.get(at..).unwrap_or_default();
            let Some(next) = memchr::memchr3(b'"', b'\\', b'\n', rest) else {
                return (bytes.len(), false);
            };
            at += next;
            if rest.get(next) != Some(&b'\\') {
                return (at, true);
            }
            self.escaped = true;
            at += 1;
        }
    }

    fn structure(&mut self, byte: u8) {
        if byte.is_ascii_whitespace() {
            return;
        }
        let is_value = std::mem::replace(&mut self.after_colon, byte == b':');
        let current = self.open.last().filter(|_| self.open.len() == self.depth);
        let is_item = current.is_none_or(|container| container.is_array);
        match byte {
            b'"' => {
                let is_masked = match self.masked_from {
                    Some(_) => is_value || is_item,
                    None => is_value && self.is_named(),
                };
                self.string = Some(match is_masked {
                    true => JsonString::Masked,
                    false => JsonString::Shown,
                });
                self.key.clear();
            }
            b'{' | b'[' => {
                if is_value && self.masked_from.is_none() && self.is_named() {
                    self.masked_from = Some(self.depth);
                }
                let key = match is_value {
                    true => std::mem::take(&mut self.key),
                    false => current.map(|array| array.key.clone()).unwrap_or_default(),
                };
                self.depth += 1;
                if self.depth <= MAX_DEPTH {
                    let is_array = byte == b'[';
                    self.open.push(JsonContainer { is_array, key });
                }
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                self.open.truncate(self.depth);
                self.masked_from = self.masked_from.filter(|&depth| depth < self.depth);
            }
            b':' => {}
            _ => self.key.clear(),
        }
    }

    fn is_named(&self) -> bool {
        let key = unescaped(&self.key);
        let parent = || self.open.last().map(|parent| unescaped(&parent.key));
        let mut names = self.names.iter().map(String::as_bytes);
        names.any(|name| match name.strip_suffix(&*key) {
            Some([]) => true,
            Some([before @ .., b'.']) => parent().as_deref() == Some(before),
            _ => false,
        })
    }
}

fn unescaped(key: &[u8]) -> Cow<'_, [u8]> {
    let decode = || serde_json::from_slice::<String>(&[b"\"", key, b"\""].concat()).ok();
    let decoded = key.contains(&b'\\').then(decode).flatten();
    decoded.map_or(key.into(), |key| key.into_bytes().into())
}

impl Rewrite for JsonFieldMasker {
    const KEEPS_LENGTH: bool = true;

    fn push(&mut self, bytes: Bytes) -> Bytes {
        self.mask(&bytes).map_or(bytes, Bytes::from)
    }
}
