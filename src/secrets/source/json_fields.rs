//! Takes the fields that the policy names out of a source's JSON.

use anyhow::{Context, bail};
use serde_json::Value;

use super::trimmed;
use crate::common::Secret;
use crate::secrets::lease::{FieldMasking, LeaseField, LeaseFields};

pub fn several(object: &Value, names: &[String]) -> anyhow::Result<LeaseFields> {
    let mut fields = names.iter().map(|name| {
        one(object, name).map(|value| LeaseField::new(name, value, FieldMasking::Masked))
    });
    Ok(LeaseFields {
        primary: fields.next().context("it names no field")??,
        others: fields.collect::<Result<_, _>>()?,
    })
}

pub fn one(object: &Value, name: &str) -> anyhow::Result<Secret> {
    match object.get(name) {
        Some(Value::String(value)) => trimmed(value).with_context(|| format!("its field `{name}`")),
        None | Some(Value::Null) => bail!("it has no field `{name}`"),
        Some(_) => bail!("its field `{name}` is not text"),
    }
}

/// For a source that gives text, which must then be a JSON object.
pub fn parse(text: &str) -> anyhow::Result<Value> {
    let json = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
    (json.filter(Value::is_object)).context("it gave no JSON object, so it has no `fields`")
}
