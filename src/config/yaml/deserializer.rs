//! Deserializes typed values from the tree. No error quotes a value, which could be a secret.

use std::fmt::Display;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, Expected, IntoDeserializer, MapAccess, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::tree::{Kind, Node};
use super::{MISPLACED, quoted_key};
use crate::common::spanned::{Fault, Position};
use crate::config::diagnostics::suggest;

const SINGLE: &str = "expected a single value; if it starts with `{` or `[`, put it in quotes";
const KEYS: &str = "expected keys and values here, as in `{ env: NAME }` for a secret or \
                    `{ hosts: HOST }` for a service";
const WHOLE: &str = "expected a whole number, without quotes";

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub node: &'a Node,
    /// The whole file.
    pub text: &'a str,
}

impl<'a> Reader<'a> {
    /// A scalar as it is written, even where YAML sees a number or a boolean.
    fn spelling(self) -> Result<&'a str, Mismatch> {
        let bare = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
        match &self.node.kind {
            Kind::Text(text) => Ok(text),
            Kind::Null => Err(self.refuse("a value is missing")),
            Kind::List(_) | Kind::Map(_) => Err(self.refuse(SINGLE)),
            _ => (self.text.get(self.node.bytes.clone()))
                .filter(|spelled| !spelled.is_empty() && spelled.chars().all(bare))
                .ok_or_else(|| self.refuse(MISPLACED)),
        }
    }

    fn entries<'de>(self, entries: &'a [(Node, Node)]) -> impl MapAccess<'de, Error = Mismatch> {
        MapDeserializer::new((entries.iter()).map(move |(k, v)| (self.on(k), self.on(v))))
    }

    fn items<'de>(self, items: &'a [Node]) -> impl de::SeqAccess<'de, Error = Mismatch> {
        SeqDeserializer::new(items.iter().map(move |node| self.on(node)))
    }

    fn on(self, node: &'a Node) -> Self {
        Self { node, ..self }
    }

    fn refuse(self, why: &str) -> Mismatch {
        Mismatch(self.node.at.fault(why))
    }

    /// Gives this node's position to an error that has none yet.
    fn place(self, mut error: Mismatch) -> Mismatch {
        if error.0.at == Position::default() {
            error.0.at = self.node.at;
        }
        error
    }
}

macro_rules! same_as {
    ($method:ident: $($other:ident)*) => {$(
        fn $other<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
            self.$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        let read = match &self.node.kind {
            Kind::Null => visitor.visit_unit(),
            Kind::Text(text) => visitor.visit_str(text),
            Kind::Bool(flag) => visitor.visit_bool(*flag),
            Kind::Unsigned(number) => visitor.visit_u64(*number),
            Kind::Signed(number) => visitor.visit_i64(*number),
            Kind::Float(number) => visitor.visit_f64(*number),
            Kind::Huge => Err(self.refuse("this number is too large; put text in quotes")),
            Kind::List(items) => visitor.visit_seq(self.items(items)),
            Kind::Map(entries) => visitor.visit_map(self.entries(entries)),
        };
        read.map_err(|error| self.place(error))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.node.kind {
            Kind::Bool(flag) => visitor.visit_bool(flag),
            _ => Err(self.refuse("expected `true` or `false`")),
        }
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.node.kind {
            Kind::Unsigned(n) => (visitor.visit_u64(n)).map_err(|_: Mismatch| self.refuse(WHOLE)),
            _ => Err(self.refuse(WHOLE)),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        (visitor.visit_str(self.spelling()?)).map_err(|error| self.place(error))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        let read = match self.node.kind {
            Kind::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        };
        read.map_err(|error| self.place(error))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        let Kind::Map(entries) = &self.node.kind else {
            return Err(self.refuse(KEYS));
        };
        (visitor.visit_map(self.entries(entries))).map_err(|error| self.place(error))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let read = match &self.node.kind {
            Kind::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.entries(entries)))
            }
            Kind::Map(_) | Kind::List(_) => Err(self.refuse(MISPLACED)),
            _ => visitor.visit_enum(self.spelling()?.into_deserializer()),
        };
        read.map_err(|error| self.place(error))
    }

    /// `Spanned` is the only tuple struct. It gets the line, the column and the value this way.
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let at = self.node.at;
        let [line, column] = [at.line, at.column].map(|number| Node {
            at,
            bytes: 0..0,
            kind: Kind::Unsigned(number.into()),
        });
        let parts = [self.on(&line), self.on(&column), self];
        visitor.visit_seq(SeqDeserializer::new(parts.into_iter()))
    }

    same_as!(deserialize_u64: deserialize_u8 deserialize_u16 deserialize_u32);
    same_as!(deserialize_str: deserialize_string deserialize_identifier);
    forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 f64 char bytes byte_buf unit unit_struct newtype_struct seq tuple
        ignored_any
    }
}

impl IntoDeserializer<'_, Mismatch> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Mismatch(pub Fault);

impl Mismatch {
    fn new(why: impl Into<String>) -> Self {
        Self(Position::default().fault(why))
    }
}

impl de::Error for Mismatch {
    fn custom<T: Display>(_: T) -> Self {
        Self::new(MISPLACED)
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        match found {
            Unexpected::UnitVariant => {
                Self::new("this needs a value of its own, as in `{ header: X-Api-Key }`")
            }
            _ => Self::invalid_value(found, expected),
        }
    }

    fn invalid_value(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::new(format!("expected {expected}"))
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        let advice = suggest(variant, known.iter().copied());
        Self::new(format!("unknown value; {advice}"))
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        if field.contains(' ') {
            return Self::new(
                "unknown key; a key has no space, and inside `{ }` a value with a comma needs quotes",
            );
        }
        let advice = suggest(field, known.iter().copied());
        Self::new(format!("unknown key{}; {advice}", quoted_key(field)))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("the key `{field}` is missing"))
    }
}
