//! Parses YAML text into a tree of nodes with positions. Aliases, merge keys, duplicate keys and
//! size limits are handled here.

use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Budget, Location, NonFiniteFloatPolicy, Options, Spanned};

use super::{WRONG_TYPE, quoted_key};
use crate::common::spanned::{Diagnostic, Position};

pub struct YamlNode {
    pub at: Position,
    /// The node's range in the source text.
    pub bytes: Range<usize>,
    pub kind: YamlValue,
}

pub enum YamlValue {
    Null,
    Text(Box<str>),
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    /// A number that fits none of the above. Often it is an id, such as `12e4567`.
    OutOfRange,
    List(Box<[YamlNode]>),
    Map(Box<[(YamlNode, YamlNode)]>),
}

/// `None` if the text holds no value.
pub fn read(text: &str) -> Result<Option<YamlNode>, Diagnostic> {
    // Content that aliases repeat counts against these limits too.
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
    // Keeps `no` in a body rule a string, not a boolean.
    options.strict_booleans = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;
    options.with_snippet = false;
    options.reject_unsupported_tags = true;
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let at = error.location().map(Position::from);
        let at = at.filter(|at| at.line > 0);
        (at.unwrap_or(Position::new(1, 1))).error(describe(&error))
    })
}

/// The library's own messages quote values, which could be secrets.
fn describe(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error as E;
    match error.original_error() {
        E::DuplicateMappingKey { key, .. } => {
            let key = quoted_key(key.as_deref().unwrap_or_default());
            format!("the key{key} is repeated; merge the two or remove one")
        }
        E::MultipleDocuments { .. } => {
            "the file must be one YAML document; remove the `---`".to_owned()
        }
        E::UnknownAnchor { .. } => {
            "YAML takes a leading `*` for an alias; put the value in quotes".to_owned()
        }
        E::UnsupportedTag { .. } => {
            "YAML takes a leading `!` for a tag; put the value in quotes".to_owned()
        }
        E::Budget { .. } | E::AliasReplayLimitExceeded { .. } => {
            "the file is too deep or too large, counting what its aliases repeat".to_owned()
        }
        E::ExternalMessage { msg, .. } => format!(
            "not valid YAML: {}. Indent with spaces, and put quotes round a value that starts \
             with `*`, holds `: `, or holds `{{` or `,` inside brackets",
            msg.trim_end_matches('.')
        ),
        _ => WRONG_TYPE.to_owned(),
    }
}

impl From<Location> for Position {
    fn from(location: Location) -> Self {
        let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
        Self::new(narrow(location.line()), narrow(location.column()))
    }
}

impl<'de> Deserialize<'de> for YamlNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        let size = |number: Option<u64>| number.and_then(|n| n.try_into().ok()).unwrap_or(0);
        let start: usize = size(defined.span().byte_offset());
        Ok(Self {
            at: defined.into(),
            bytes: start..start + size(defined.span().byte_len()),
            kind: value,
        })
    }
}

impl<'de> Deserialize<'de> for YamlValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlValueVisitor)
    }
}

struct YamlValueVisitor;

impl<'de> Visitor<'de> for YamlValueVisitor {
    type Value = YamlValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<YamlValue, E> {
        Ok(YamlValue::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<YamlValue, E> {
        Ok(YamlValue::Text(text.into()))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<YamlValue, E> {
        Ok(YamlValue::Bool(flag))
    }

    fn visit_u64<E>(self, number: u64) -> Result<YamlValue, E> {
        Ok(YamlValue::Unsigned(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<YamlValue, E> {
        Ok(YamlValue::Signed(number))
    }

    fn visit_u128<E>(self, _: u128) -> Result<YamlValue, E> {
        Ok(YamlValue::OutOfRange)
    }

    fn visit_i128<E>(self, _: i128) -> Result<YamlValue, E> {
        Ok(YamlValue::OutOfRange)
    }

    fn visit_f64<E>(self, number: f64) -> Result<YamlValue, E> {
        Ok(match number.is_finite() {
            true => YamlValue::Float(number),
            false => YamlValue::OutOfRange,
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<YamlValue, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element().transpose());
        items.collect::<Result<_, _>>().map(YamlValue::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<YamlValue, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(YamlValue::Map)
    }
}
