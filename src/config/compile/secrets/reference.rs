//! Checks the `fields` of a secret, and the references `NAME` and `NAME.FIELD`.

use std::collections::HashSet;

use crate::common::spanned::{Diagnostic, List, Spanned};
use crate::config::diagnostics::suggest;
use crate::config::values;

pub fn fields(list: &List<String>) -> Result<Vec<String>, Diagnostic> {
    if let Some(at) = list.at.filter(|_| list.items.is_empty()) {
        return Err(at.error("`fields` is empty; name at least one"));
    }
    let mut seen = HashSet::new();
    if let Some(twice) = list.items.iter().find(|name| !seen.insert(name.as_str())) {
        return Err(twice.error("this field is listed twice"));
    }
    list.read_each(|name| values::name(name).map(str::to_owned))
}

pub fn unknown<'a>(
    reference: &Spanned<String>,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Diagnostic {
    let advice = suggest(reference, names);
    reference.error(format!(
        "this takes a name from `secrets`, never a value, and this is not one; {advice}"
    ))
}

/// Checks a reference to `field` of the secret `name`, which has `fields`, or to all of it.
pub fn check_one_value(name: &str, fields: &[&str], field: Option<&str>) -> Result<(), String> {
    let choices = || Vec::from_iter(fields.iter().map(|it| format!("`{name}.{it}`"))).join(", ");
    match field {
        None if fields.is_empty() => Ok(()),
        Some(field) if fields.contains(&field) => Ok(()),
        Some(_) if fields.is_empty() => Err(format!(
            "the secret `{name}` has no `fields`, so name it alone"
        )),
        Some(_) => Err(format!("`{name}` has no such field; it has {}", choices())),
        None => Err(format!("name one field of this secret: {}", choices())),
    }
}
