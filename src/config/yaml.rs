//! YAML into typed values that remember their place, with budgets and with errors in our own words.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Budget, Location, Options, Spanned};

use super::error::{Fault, Position, suggest};

pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Fault> {
    // What aliases repeat counts against these too.
    let mut budget = Budget::default();
    budget.max_nodes = 2_000_000;
    budget.max_events = 4_000_000;
    budget.max_total_scalar_bytes = 16 << 20;
    budget.max_depth = 32;
    budget.max_aliases = 200_000;
    budget.max_merge_keys = 200_000;
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    options.budget = Some(budget);
    // So that `no` in a body's rule is the word.
    options.strict_booleans = true;
    options.with_snippet = false;
    options.reject_unsupported_tags = true;
    match serde_saphyr::from_str_with_options::<Option<T>>(text, options) {
        Ok(value) => Ok(value.unwrap_or_default()),
        Err(error) => {
            let at = error.location().map(Position::from);
            let at = at.filter(|at| at.line > 0);
            Err((at.unwrap_or(Position { line: 1, column: 1 })).fault(describe(&error)))
        }
    }
}

/// The library's own messages quote values, which could be secrets.
fn describe(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error as E;
    match error.original_error() {
        E::SerdeUnknownField {
            field, expected, ..
        } => {
            let advice = suggest(field, expected.iter().copied());
            format!("unknown key{}; {advice}", quoted_key(field))
        }
        E::SerdeUnknownVariant {
            variant, expected, ..
        } => {
            format!(
                "unknown value; {}",
                suggest(variant, expected.iter().copied())
            )
        }
        E::DuplicateMappingKey { key, .. } => {
            let key = quoted_key(key.as_deref().unwrap_or_default());
            format!("the key{key} is repeated; merge the two or remove one")
        }
        E::SerdeMissingField { field, .. } => format!("the key `{field}` is missing"),
        E::SerdeInvalidType { expected, .. } | E::SerdeInvalidValue { expected, .. } => {
            format!("expected {expected}")
        }
        E::Unexpected { expected, .. } if expected.contains("mapping") => {
            "expected keys and values here, as in `{ env: NAME }` for a secret or \
             `{ hosts: HOST }` for a service"
                .to_owned()
        }
        E::Unexpected { expected, .. } if expected.contains("scalar") => {
            "expected a single value; if it starts with `{` or `[`, put it in quotes".to_owned()
        }
        E::Unexpected { expected, .. } if expected.contains("variant") => {
            "this needs a value of its own, as in `{ header: X-Api-Key }`".to_owned()
        }
        E::Unexpected { expected, .. } => format!("expected {expected}"),
        E::InvalidBooleanStrict { .. } => "expected `true` or `false`".to_owned(),
        E::InvalidScalar { .. } => "expected a whole number".to_owned(),
        E::NullIntoString { .. } => "a value is missing".to_owned(),
        E::MultipleDocuments { .. } => "a policy is one YAML document; remove the `---`".to_owned(),
        E::UnknownAnchor { .. } => {
            "YAML takes a leading `*` for an alias; put the value in quotes".to_owned()
        }
        E::UnsupportedTag { .. } => {
            "YAML takes a leading `!` for a tag; put the value in quotes".to_owned()
        }
        E::Budget { .. } | E::AliasReplayLimitExceeded { .. } => {
            "the policy is too deep or too large, counting what its aliases repeat".to_owned()
        }
        E::ExternalMessage { msg, .. } => format!(
            "not valid YAML: {}. Indent with spaces, and put quotes round a value that starts \
             with `*`, holds `: `, or holds `{{` or `,` inside brackets",
            msg.trim_end_matches('.')
        ),
        _ => "this is not the kind of value that belongs here; `keystile schema` gives the format"
            .to_owned(),
    }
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

impl From<Location> for Position {
    fn from(location: Location) -> Self {
        let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
        Self {
            line: narrow(location.line()),
            column: narrow(location.column()),
        }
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
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        let at = defined.into();
        Ok(Self { value, at })
    }
}

/// A list, or one value that stands for a list of one.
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
