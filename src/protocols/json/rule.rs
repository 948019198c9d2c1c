//! The `json` key of a rule, and the `arguments` key of the protocols that are built on JSON.

use super::Json;
use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text::{json_pointer, one_line};
use crate::common::{Params, Refusal};
use crate::protocols::matching::{
    BodyValues, ExpectedValue, ExpectedValues, MatchMode, RuleCompiler, ValueChoice,
};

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
