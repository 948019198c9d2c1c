//! Policy values that remember their line and column, so that an error can point at them.
//! `config::yaml` deserializes them; `config` and `protocols` declare their syntax with them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Counted from 1. The default, line 0, marks a value that came from a `--preset` flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// 0 is the policy itself, and each file that it includes has a number.
    pub file: u32,
    pub line: u32,
    pub column: u32,
}

impl Position {
    pub fn new(line: u32, column: u32) -> Self {
        Self {
            file: 0,
            line,
            column,
        }
    }
    pub fn error(self, message: impl Into<String>) -> Diagnostic {
        let message = message.into();
        Diagnostic { at: self, message }
    }
}

/// An error or warning with its position, but without the file's name.
#[derive(Debug)]
pub struct Diagnostic {
    pub at: Position,
    pub message: String,
}

/// A value and where it is written.
#[derive(Clone, Debug)]
pub struct Spanned<T> {
    pub value: T,
    pub at: Position,
}

impl<T> Spanned<T> {
    /// Parses or validates the value, and reports an error at its position.
    pub fn read<'a, U, E: ToString>(
        &'a self,
        read: impl FnOnce(&'a T) -> Result<U, E>,
    ) -> Result<U, Diagnostic> {
        read(&self.value).map_err(|why| self.error(why.to_string()))
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        self.at.error(message)
    }
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Spanned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct WithPosition<T>(u32, u32, u32, T);
        let WithPosition(file, line, column, value) = WithPosition::deserialize(deserializer)?;
        let at = Position { file, line, column };
        Ok(Self { value, at })
    }
}

/// A list, or one value that stands for a list of one.
#[derive(Clone)]
pub struct List<T> {
    pub items: Vec<Spanned<T>>,
    /// `None` if the key is absent. A key with nothing after it is an empty list, so that
    /// commenting out the last rule does not bring a preset's rules back.
    pub at: Option<Position>,
}

impl List<String> {
    /// Parses each item, and reports the first error at that item's position.
    pub fn read_each<'a, U, E: ToString>(
        &'a self,
        read: impl Fn(&'a str) -> Result<U, E>,
    ) -> Result<Vec<U>, Diagnostic> {
        let mut values = Vec::with_capacity(self.items.len());
        for item in &self.items {
            values.push(item.read(|text| read(text))?);
        }
        Ok(values)
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        let items = Vec::new();
        Self { items, at: None }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, at } = Spanned::deserialize(deserializer)?;
        let mut items: Vec<_> = value;
        items.shrink_to_fit();
        let at = Some(at);
        Ok(Self { items, at })
    }
}

/// Names and their values, in the order of the file.
pub struct Map<T>(pub Vec<(Spanned<String>, T)>);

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

/// A value as it is spelled, even where YAML would see a number or a boolean.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Text(pub String);

impl JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number", "boolean"] })
    }
}

/// For `deserialize_with`: a key with no value is `Some`, unlike an absent key.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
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

schema!(Spanned, |value| value);
schema!(
    List,
    |item| json_schema!({ "anyOf": [{ "type": ["array", "null"], "items": item }, item] })
);
schema!(
    Map,
    |value| json_schema!({ "type": ["object", "null"], "additionalProperties": value })
);
