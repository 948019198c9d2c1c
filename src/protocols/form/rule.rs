//! The `form` key of a rule.

use crate::common::Params;
use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text::one_line;
use crate::protocols::matching::{
    BodyValues, ExpectedValue, ExpectedValues, MatchMode, Number, RuleCompiler, ValueChoice,
};

pub fn compile(
    typed: &Spanned<BodyValues>,
    compiler: RuleCompiler,
) -> Result<ExpectedValues, Diagnostic> {
    compiler.required_values(typed, |name| one_line(name).map(str::to_owned))
}

pub fn matches(
    expect: &ExpectedValue,
    value: Option<&str>,
    mode: MatchMode,
    params: &Params,
) -> bool {
    let in_doubt = mode == MatchMode::AnyReading;
    let ExpectedValue::OneOf(choices) = expect else {
        return expect.bounds_contain(value.and_then(Number::parse), mode);
    };
    choices.iter().any(|choice| {
        let same = match (choice, value) {
            (choice, None) => Some(matches!(choice, ValueChoice::Null)),
            (ValueChoice::Text(pattern), Some(text)) => Some(pattern.matches_decoded(text, params)),
            (ValueChoice::Number(number), Some(text)) => Number::parse(text).map(|n| n == *number),
            (ValueChoice::Bool(flag), Some(text)) => text.parse().ok().map(|b: bool| b == *flag),
            (ValueChoice::Null, Some(text)) => Some(in_doubt && text.is_empty()),
        };
        same.unwrap_or(in_doubt)
    })
}
