//! A value in a rule on a body, as it is typed.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::file::Text;

/// What a place in a body must hold. Unlike `Text`, it keeps the type that YAML gives it.
pub enum Value {
    Text(String),
    Number(String),
    Bool(bool),
    Null,
    OneOf(Vec<Value>),
    Bounds(Bounds),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bounds {
    pub min: Option<Text>,
    pub max: Option<Text>,
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value, a list of values, or `{ min: N, max: N }`")
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Number(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Number(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Number(number.to_string()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, seq: A) -> Result<Value, A::Error> {
        Deserialize::deserialize(SeqAccessDeserializer::new(seq)).map(Value::OneOf)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Value, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(Value::Bounds)
    }
}

impl JsonSchema for Value {
    fn schema_name() -> Cow<'static, str> {
        "BodyValue".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let plain = json_schema!({ "type": ["string", "number", "boolean", "null"] });
        let bounds = json_schema!({
            "type": "object",
            "properties": { "min": { "type": "number" }, "max": { "type": "number" } },
            "additionalProperties": false
        });
        json_schema!({ "anyOf": [plain, { "type": "array", "items": plain }, bounds] })
    }
}
