//! The `json` key of a rule, and the `arguments` key of the protocols that are built on JSON.

use super::{Json, pointer_keys};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text::{json_pointer, one_line};
use crate::common::{Params, Refusal};
use crate::protocols::matching::{
    BodyValues, ExpectedValue, ExpectedValues, MatchMode, RuleCompiler, ValueChoice,
};
use crate::protocols::{form, unreadable};

/// How deep a body's lists may nest in each other. Each level rereads its content.
const MAX_NESTED_LISTS: usize = 8;

pub fn compile(
    typed: &Spanned<BodyValues>,
    compiler: RuleCompiler,
) -> Result<ExpectedValues, Diagnostic> {
    compiler.required_values(typed, |name| json_pointer(name).map(str::to_owned))
}

/// An argument is given by a JSON Pointer, or by its plain name.
pub fn compile_arguments(
    typed: &BodyValues,
    compiler: RuleCompiler,
) -> Result<ExpectedValues, Diagnostic> {
    compiler.values(typed, |name| {
        if name.starts_with('/') {
            return json_pointer(name).map(str::to_owned);
        }
        let escaped = one_line(name)?.replace('~', "~0").replace('/', "~1");
        Ok(format!("/{escaped}"))
    })
}

pub fn arguments_match(
    expected: &ExpectedValues,
    arguments: Json,
    mode: MatchMode,
    params: &Params,
) -> Result<bool, Refusal> {
    expected.all(|pointer, expect| Ok(matches(expect, arguments.pointer(pointer)?, mode, params)))
}

/// If the body is a list and the rule names keys, a server may take each item for a request, or may
/// find no such key. One such reading is enough for `ask` and `deny`, and `allow` never matches.
/// `value_at` finds a pointer's value in the whole body.
pub fn body_matches<'b>(
    expected: &ExpectedValues,
    body: Option<Json<'b>>,
    value_at: impl Fn(&str) -> Result<Option<Json<'b>>, Refusal>,
    query: Option<&str>,
    mode: MatchMode,
    params: &Params,
) -> Result<bool, Refusal> {
    let list = body.filter(|json| json.is_array());
    let (mut all_match, mut in_items) = (true, Vec::new());
    for (pointer, expect) in &expected.0 {
        match pointer_keys(pointer).next() {
            Some(key) if list.is_some() && key.parse::<usize>().is_err() => {
                form::check_query(&key, query)?;
                in_items.push((pointer, expect));
            }
            _ => all_match &= matches(expect, value_at(pointer)?, mode, params),
        }
    }
    let Some(list) = list.filter(|_| all_match && !in_items.is_empty()) else {
        return Ok(all_match);
    };
    let item_matches = |item: Json| -> Result<bool, Refusal> {
        if item.get("op")?.is_some() && item.get("path")?.is_some() {
            return Err(unreadable(
                "it is a JSON Patch, whose changes a rule on keys cannot judge; send a merge patch",
            ));
        }
        let mut all_match = true;
        for (pointer, expect) in &in_items {
            all_match &= matches(expect, item.pointer(pointer)?, mode, params);
        }
        Ok(all_match)
    };
    let as_object = Json::already_checked("{}");
    Ok(mode == MatchMode::AnyReading
        && (any_item(list, 0, &item_matches)? || item_matches(as_object)?))
}

fn any_item(
    value: Json,
    depth: usize,
    matches: &impl Fn(Json) -> Result<bool, Refusal>,
) -> Result<bool, Refusal> {
    if !value.is_array() {
        return matches(value);
    }
    // Some servers read an empty list as an empty object.
    if value.items().next().is_none() {
        return matches(Json::already_checked("{}"));
    }
    if depth == MAX_NESTED_LISTS {
        return Err(unreadable("its JSON is a list of lists over 8 levels deep"));
    }
    for item in value.items() {
        if any_item(item, depth + 1, matches)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn matches(
    expect: &ExpectedValue,
    value: Option<Json>,
    mode: MatchMode,
    params: &Params,
) -> bool {
    let in_doubt = mode == MatchMode::AnyReading;
    let ExpectedValue::OneOf(choices) = expect else {
        return expect.bounds_contain(value.and_then(Json::as_number), mode);
    };
    let Some(value) = value.filter(|value| !value.is_null()) else {
        // Most servers treat an absent value as null.
        return (value.is_some() || in_doubt)
            && choices.iter().any(|c| matches!(c, ValueChoice::Null));
    };
    let text = value.as_str();
    choices.iter().any(|choice| {
        let same = match choice {
            ValueChoice::Text(pattern) => text.as_ref().map(|t| pattern.matches_decoded(t, params)),
            ValueChoice::Number(number) => value.as_number().map(|sent| sent == *number),
            ValueChoice::Bool(flag) => value.as_bool().map(|sent| sent == *flag),
            ValueChoice::Null => Some(false),
        };
        same.unwrap_or(in_doubt)
    })
}
