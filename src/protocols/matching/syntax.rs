//! The YAML syntax of expected values, and the compiler that the rules of all protocols share.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::MatchMode;
use super::expect::{ExpectedValue, ExpectedValues, ValueChoice};
use super::number::Number;
use super::pattern::{PatternBudget, Patterns, ValuePattern};
use crate::common::spanned::{Diagnostic, List, Map, Position, Spanned, Text};

pub type BodyValues = Map<Spanned<BodyValue>>;

/// The value that a rule expects. Unlike `Text`, it keeps the type that YAML gives it.
pub enum BodyValue {
    Text(String),
    Number(String),
    Bool(bool),
    Null,
    OneOf(Vec<BodyValue>),
    Bounds(Bounds),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bounds {
    min: Option<Text>,
    max: Option<Text>,
}

/// Compiles the conditions of one rule or `unless` entry.
#[derive(Clone, Copy)]
pub struct RuleCompiler<'a> {
    pub mode: MatchMode,
    pub budget: &'a PatternBudget,
}

/// Checks a key of `BodyValues`, and returns the location in the body that it names.
type ParseLocation = fn(&str) -> Result<String, &'static str>;

impl RuleCompiler<'_> {
    pub fn required_values(
        self,
        typed: &Spanned<BodyValues>,
        locate: ParseLocation,
    ) -> Result<ExpectedValues, Diagnostic> {
        if typed.0.is_empty() {
            let why = "name a place in the body, and what it must hold";
            return Err(typed.at.error(why));
        }
        self.values(typed, locate)
    }

    pub fn values(
        self,
        typed: &BodyValues,
        locate: ParseLocation,
    ) -> Result<ExpectedValues, Diagnostic> {
        let mut all = Vec::with_capacity(typed.0.len());
        for (name, value) in &typed.0 {
            let location = name.read(|name| locate(name))?;
            all.push((location, value.read(|value| self.expected(value))?));
        }
        Ok(ExpectedValues(all))
    }

    fn expected(self, value: &BodyValue) -> Result<ExpectedValue, String> {
        let number = |t: &str| Number::parse(t).ok_or("expected a number, such as 5000 or 0.5");
        let choice = |value: &BodyValue| match value {
            BodyValue::Text(text) => self.pattern(text).map(ValueChoice::Text),
            BodyValue::Number(text) => Ok(ValueChoice::Number(number(text)?)),
            BodyValue::Bool(flag) => Ok(ValueChoice::Bool(*flag)),
            BodyValue::Null => Ok(ValueChoice::Null),
            _ => Err("a list holds plain values only".into()),
        };
        match value {
            BodyValue::Bounds(Bounds { min, max }) => {
                let bound = |text: &Option<Text>| text.as_ref().map(|t| number(&t.0)).transpose();
                match (bound(min)?, bound(max)?) {
                    (None, None) => Err("give `min`, `max` or both".into()),
                    (Some(min), Some(max)) if min > max => Err("`min` is above `max`".into()),
                    (min, max) => Ok(ExpectedValue::Between { min, max }),
                }
            }
            BodyValue::OneOf(all) if all.is_empty() => Err("an empty list matches nothing".into()),
            BodyValue::OneOf(all) => {
                (all.iter().map(choice).collect::<Result<_, _>>()).map(ExpectedValue::OneOf)
            }
            value => Ok(ExpectedValue::OneOf(vec![choice(value)?])),
        }
    }

    pub fn patterns(self, list: &List<String>) -> Result<Patterns, Diagnostic> {
        (list.items.iter().map(|text| text.read(|t| self.pattern(t)))).collect()
    }

    pub fn match_all(self, at: Position) -> Result<Patterns, Diagnostic> {
        Ok([self.pattern("*").map_err(|why| at.error(why))?].into())
    }

    pub fn pattern(self, text: &str) -> Result<ValuePattern, String> {
        self.budget.charge(ValuePattern::parse(text, self.mode)?)
    }
}

impl<'de> Deserialize<'de> for BodyValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BodyValueVisitor)
    }
}

struct BodyValueVisitor;

impl<'de> Visitor<'de> for BodyValueVisitor {
    type Value = BodyValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value, a list of values, or `{ min: N, max: N }`")
    }

    fn visit_str<E>(self, text: &str) -> Result<BodyValue, E> {
        Ok(BodyValue::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<BodyValue, E> {
        Ok(BodyValue::Bool(flag))
    }

    fn visit_unit<E>(self) -> Result<BodyValue, E> {
        Ok(BodyValue::Null)
    }

    fn visit_i64<E>(self, number: i64) -> Result<BodyValue, E> {
        Ok(BodyValue::Number(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<BodyValue, E> {
        Ok(BodyValue::Number(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<BodyValue, E> {
        Ok(BodyValue::Number(number.to_string()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, seq: A) -> Result<BodyValue, A::Error> {
        Deserialize::deserialize(SeqAccessDeserializer::new(seq)).map(BodyValue::OneOf)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<BodyValue, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(BodyValue::Bounds)
    }
}

impl JsonSchema for BodyValue {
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
