//! The `json` key of a rule, and the `arguments` key of the protocols that are built on JSON.

use super::Json;
use crate::common::refusal::Refusal;
use crate::common::sandbox::Params;
use crate::common::spanned::{At, Fault};
use crate::common::text::{json_pointer, one_line};
use crate::protocols::matching::{BodyValues, Choice, Expect, Expectations, Match, RuleCompiler};

pub fn compile(typed: &At<BodyValues>, compiler: RuleCompiler) -> Result<Expectations, Fault> {
    compiler.required_values(typed, |name| json_pointer(name).map(str::to_owned))
}

/// An argument is given by a JSON Pointer, or by its plain name.
pub fn compile_arguments(
    typed: &BodyValues,
    compiler: RuleCompiler,
) -> Result<Expectations, Fault> {
    compiler.values(typed, |name| {
        if name.starts_with('/') {
            return json_pointer(name).map(str::to_owned);
        }
        let escaped = one_line(name)?.replace('~', "~0").replace('/', "~1");
        Ok(format!("/{escaped}"))
    })
}

pub fn arguments_match(
    expected: &Expectations,
    arguments: Json,
    mode: Match,
    params: &Params,
) -> Result<bool, Refusal> {
    expected.all(|pointer, expect| Ok(matches(expect, arguments.pointer(pointer)?, mode, params)))
}

pub fn matches(expect: &Expect, value: Option<Json>, mode: Match, params: &Params) -> bool {
    let in_doubt = mode == Match::Possibly;
    let Expect::OneOf(choices) = expect else {
        return expect.bounds_contain(value.and_then(Json::as_number), mode);
    };
    let Some(value) = value.filter(|value| !value.is_null()) else {
        // Most servers treat an absent value as null.
        return (value.is_some() || in_doubt) && choices.iter().any(|c| matches!(c, Choice::Null));
    };
    let text = value.as_str();
    choices.iter().any(|choice| {
        let same = match choice {
            Choice::Text(pattern) => text.as_ref().map(|t| pattern.matches_decoded(t, params)),
            Choice::Number(number) => value.as_number().map(|sent| sent == *number),
            Choice::Bool(flag) => value.as_bool().map(|sent| sent == *flag),
            Choice::Null => Some(false),
        };
        same.unwrap_or(in_doubt)
    })
}
