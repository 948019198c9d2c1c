//! Deserializes typed values from the tree. No error quotes a value, which could be a secret.

use std::fmt::Display;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, Expected, IntoDeserializer, MapAccess, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::tree::{YamlNode, YamlValue};
use super::{WRONG_TYPE, quoted_key};
use crate::common::spanned::{Diagnostic, Position};
use crate::config::diagnostics::suggest;

const EXPECTED_SCALAR: &str =
    "expected a single value; if it starts with `{` or `[`, put it in quotes";
const EXPECTED_MAP: &str = "expected keys and values here, as in `{ env: NAME }` for a secret or \
                    `{ hosts: HOST }` for a service";
const EXPECTED_INTEGER: &str = "expected a whole number";
const LEADING_ZERO: &str = "a number with a leading zero may be octal, decimal or text; remove the \
                            zero, or put text in quotes";
const TOO_PRECISE: &str = "this number has more digits than can be kept; put text in quotes";

#[derive(Clone, Copy)]
pub struct NodeDeserializer<'a> {
    pub node: &'a YamlNode,
    /// The whole file.
    pub text: &'a str,
    /// Its number, for `Position::file`.
    pub file: u32,
}

impl<'a> NodeDeserializer<'a> {
    /// A scalar as it is written, even where YAML sees a number or a boolean.
    fn spelling(self) -> Result<&'a str, DeserializeError> {
        let bare = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
        match &self.node.kind {
            YamlValue::Text(text) => Ok(text),
            YamlValue::Null => Err(self.error("a value is missing")),
            YamlValue::List(_) | YamlValue::Map(_) => Err(self.error(EXPECTED_SCALAR)),
            _ => (self.text.get(self.node.bytes.clone()))
                .filter(|spelled| !spelled.is_empty() && spelled.chars().all(bare))
                .ok_or_else(|| self.error(WRONG_TYPE)),
        }
    }

    /// Refuses a number that would not mean what it says.
    fn check_number(self, number: f64) -> Result<(), DeserializeError> {
        let Ok(spelled) = self.spelling() else {
            return Ok(());
        };
        let digits = |text: &str| {
            let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
            let digits = mantissa.replace(|c: char| !c.is_ascii_digit(), "");
            digits.trim_matches('0').to_owned()
        };
        if has_leading_zero(spelled) {
            Err(self.error(LEADING_ZERO))
        } else if digits(spelled) != digits(&format!("{number:e}")) {
            Err(self.error(TOO_PRECISE))
        } else {
            Ok(())
        }
    }

    fn entries<'de>(
        self,
        entries: &'a [(YamlNode, YamlNode)],
    ) -> impl MapAccess<'de, Error = DeserializeError> {
        MapDeserializer::new(
            (entries.iter()).map(move |(k, v)| (self.for_node(k), self.for_node(v))),
        )
    }

    fn items<'de>(
        self,
        items: &'a [YamlNode],
    ) -> impl de::SeqAccess<'de, Error = DeserializeError> {
        SeqDeserializer::new(items.iter().map(move |node| self.for_node(node)))
    }

    fn for_node(self, node: &'a YamlNode) -> Self {
        Self { node, ..self }
    }

    fn error(self, why: &str) -> DeserializeError {
        DeserializeError(self.node.at.error(why))
    }

    /// Gives this node's position to an error that has none yet.
    fn with_position(self, mut error: DeserializeError) -> DeserializeError {
        if error.0.at == Position::default() {
            error.0.at = self.node.at;
        }
        error
    }
}

fn has_leading_zero(spelled: &str) -> bool {
    let unsigned = spelled.trim_start_matches(['+', '-']);
    matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9', ..])
}

macro_rules! same_as {
    ($method:ident: $($other:ident)*) => {$(
        fn $other<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
            self.$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for NodeDeserializer<'_> {
    type Error = DeserializeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let read = match &self.node.kind {
            YamlValue::Null => visitor.visit_unit(),
            YamlValue::Text(text) => visitor.visit_str(text),
            YamlValue::Bool(flag) => visitor.visit_bool(*flag),
            YamlValue::Unsigned(number) => visitor.visit_u64(*number),
            YamlValue::Signed(number) => visitor.visit_i64(*number),
            YamlValue::Float(number) => {
                (self.check_number(*number)).and_then(|()| visitor.visit_f64(*number))
            }
            YamlValue::OutOfRange => {
                Err(self.error("this number is too large; put text in quotes"))
            }
            YamlValue::List(items) => visitor.visit_seq(self.items(items)),
            YamlValue::Map(entries) => visitor.visit_map(self.entries(entries)),
        };
        read.map_err(|error| self.with_position(error))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let spelled = self.spelling().unwrap_or_default().to_ascii_lowercase();
        match (&self.node.kind, spelled.as_str()) {
            (YamlValue::Bool(flag), _) => visitor.visit_bool(*flag),
            (_, "true" | "yes" | "on" | "1") => visitor.visit_bool(true),
            (_, "false" | "no" | "off" | "0") => visitor.visit_bool(false),
            _ => Err(self.error("expected `true` or `false`")),
        }
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let spelled = self.spelling().unwrap_or_default();
        let number = match self.node.kind {
            YamlValue::Unsigned(number) => Some(number),
            _ if has_leading_zero(spelled) => return Err(self.error(LEADING_ZERO)),
            _ => spelled.strip_suffix(".0").unwrap_or(spelled).parse().ok(),
        };
        let number = number.ok_or_else(|| self.error(EXPECTED_INTEGER))?;
        (visitor.visit_u64(number)).map_err(|_: DeserializeError| self.error(EXPECTED_INTEGER))
    }

    /// One value stands for a list of one, and no value for an empty list.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let items: &[YamlNode] = match &self.node.kind {
            YamlValue::List(items) => items,
            YamlValue::Null => &[],
            _ => std::slice::from_ref(self.node),
        };
        (visitor.visit_seq(self.items(items))).map_err(|error| self.with_position(error))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        (visitor.visit_str(self.spelling()?)).map_err(|error| self.with_position(error))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let read = match self.node.kind {
            YamlValue::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        };
        read.map_err(|error| self.with_position(error))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        let YamlValue::Map(entries) = &self.node.kind else {
            return Err(self.error(EXPECTED_MAP));
        };
        (visitor.visit_map(self.entries(entries))).map_err(|error| self.with_position(error))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        if let YamlValue::Map(_) = self.node.kind {
            return self.deserialize_map(visitor);
        }
        // Without an `expecting` of its own, a type gives its name in Rust.
        let expected = format!("expected {}", &visitor as &dyn Expected);
        Err(self.error(match expected.starts_with("expected struct ") {
            true => EXPECTED_MAP,
            false => &expected,
        }))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        let read = match &self.node.kind {
            YamlValue::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.entries(entries)))
            }
            YamlValue::Map(_) | YamlValue::List(_) => Err(self.error(WRONG_TYPE)),
            _ => visitor.visit_enum(self.spelling()?.into_deserializer()),
        };
        read.map_err(|error| self.with_position(error))
    }

    /// For a value that is either a map or text. The text keeps its spelling, as that of `007`.
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        match self.node.kind {
            YamlValue::Map(_) => self.deserialize_map(visitor),
            _ => self.deserialize_str(visitor),
        }
    }

    /// `Spanned` is the only tuple struct. It gets its position and its value this way.
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        let at = self.node.at;
        let [file, line, column] = [self.file, at.line, at.column].map(|number| YamlNode {
            at,
            bytes: 0..0,
            kind: YamlValue::Unsigned(number.into()),
        });
        let parts = [&file, &line, &column, self.node].map(|node| self.for_node(node));
        visitor.visit_seq(SeqDeserializer::new(parts.into_iter()))
    }

    same_as!(deserialize_u64: deserialize_u8 deserialize_u16 deserialize_u32);
    same_as!(deserialize_str: deserialize_string deserialize_identifier);
    forward_to_deserialize_any! {
    i8 i16 i32 i64 f32 f64 char bytes byte_buf unit unit_struct tuple
            ignored_any
        }
}

impl IntoDeserializer<'_, DeserializeError> for NodeDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct DeserializeError(pub Diagnostic);

impl DeserializeError {
    fn new(why: impl Into<String>) -> Self {
        Self(Position::default().error(why))
    }
}

impl de::Error for DeserializeError {
    fn custom<T: Display>(_: T) -> Self {
        Self::new(WRONG_TYPE)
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
