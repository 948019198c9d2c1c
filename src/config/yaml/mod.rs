//! YAML into typed values that remember their place, with budgets and with errors in our own words.
//!
//! The text becomes a tree first. Read straight into our types, the YAML library's large
//! deserializer would be compiled again for each of them, at a cost of megabytes.

mod reader;
mod tree;

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::error::{Fault, Position};
use reader::Reader;

const MISPLACED: &str =
    "this is not the kind of value that belongs here; `keystile schema` gives the format";

pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Fault> {
    let text = text.trim_start_matches('\u{feff}');
    let read = tree::read(text).and_then(|root| match &root {
        Some(node) => T::deserialize(Reader { node, text }).map_err(|error| error.0),
        None => Ok(T::default()),
    });
    read.map_err(|fault| pasted(text, fault.at).unwrap_or(fault))
}

/// What text picks up in a chat or a web page. YAML trips over it only later, for another reason.
fn pasted(text: &str, failed: Position) -> Option<Fault> {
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
            Some(Position { line, column }.fault(why))
        })
}

/// A key is repeated back only if it reads like one.
fn quoted_key(key: &str) -> String {
    let wordy = key
        .bytes()
        .all(|b| b.is_ascii_lowercase() || b"_-".contains(&b));
    if wordy && (1..=20).contains(&key.len()) {
        format!(" `{key}`")
    } else {
        String::new()
    }
}

/// A value and where it is written.
#[derive(Clone, Debug)]
pub struct At<T> {
    pub value: T,
    pub at: Position,
}

impl<T> At<T> {
    /// Reads the value, placing any complaint at it.
    pub fn read<'a, U, E: ToString>(
        &'a self,
        read: impl FnOnce(&'a T) -> Result<U, E>,
    ) -> Result<U, Fault> {
        read(&self.value).map_err(|why| self.at.fault(why.to_string()))
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Placed<T>(u32, u32, T);

        let Placed(line, column, value) = Placed::deserialize(deserializer)?;
        let at = Position { line, column };
        Ok(Self { value, at })
    }
}

/// A list, or one value that stands for a list of one.
#[derive(Clone)]
pub struct List<T> {
    pub items: Vec<At<T>>,
    /// `None` if the key is absent. A key with nothing after it is an empty list, so that
    /// commenting out the last rule does not bring a preset's rules back.
    pub at: Option<Position>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        let items = Vec::new();
        Self { items, at: None }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let At { value, at } = At::deserialize(deserializer)?;
        let items = match value {
            Shape::One(value) => vec![At { value, at }],
            Shape::Many(items) => items,
        };
        let at = Some(at);
        Ok(Self { items, at })
    }
}

/// Written by hand, since an untagged enum would lose the positions inside it.
enum Shape<T> {
    One(T),
    Many(Vec<At<T>>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shape<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeVisitor(PhantomData))
    }
}

struct ShapeVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ShapeVisitor<T> {
    type Value = Shape<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list, or one entry of it")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Shape::Many(Vec::new()))
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Self::Value, E> {
        T::deserialize(StrDeserializer::new(text)).map(Shape::One)
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(Shape::One)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element().transpose());
        let mut items: Vec<_> = items.collect::<Result<_, _>>()?;
        items.shrink_to_fit();
        Ok(Shape::Many(items))
    }
}

/// Names and their values, in the order of the file.
pub struct Map<T>(pub Vec<(At<String>, T)>);

impl<T> Default for Map<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Map<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Map<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("names and values, as in `{ name: value }`")
    }

    fn visit_none<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

macro_rules! schema {
    ($wrapper:ident, |$inner:ident| $schema:expr) => {
        impl<T: JsonSchema> JsonSchema for $wrapper<T> {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                format!("{}Of{}", stringify!($wrapper), T::schema_name()).into()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                let $inner = generator.subschema_for::<T>();
                $schema
            }
        }
    };
}

schema!(At, |value| value);
schema!(
    List,
    |item| json_schema!({ "anyOf": [{ "type": ["array", "null"], "items": item }, item] })
);
schema!(
    Map,
    |value| json_schema!({ "type": ["object", "null"], "additionalProperties": value })
);
