//! The `form` key of a rule.

use crate::common::sandbox::Params;
use crate::common::spanned::{At, Fault};
use crate::common::text::one_line;
use crate::protocols::matching::{
    BodyValues, Choice, Expect, Expectations, Match, Number, RuleCompiler,
};

pub fn compile(typed: &At<BodyValues>, compiler: RuleCompiler) -> Result<Expectations, Fault> {
    compiler.required_values(typed, |name| one_line(name).map(str::to_owned))
}

pub fn matches(expect: &Expect, value: Option<&str>, mode: Match, params: &Params) -> bool {
    let in_doubt = mode == Match::Possibly;
    let Expect::OneOf(choices) = expect else {
        return expect.bounds_contain(value.and_then(Number::parse), mode);
    };
    choices.iter().any(|choice| {
        let same = match (choice, value) {
            (choice, None) => Some(matches!(choice, Choice::Null)),
            (Choice::Text(pattern), Some(text)) => Some(pattern.matches_decoded(text, params)),
            (Choice::Number(number), Some(text)) => Number::parse(text).map(|n| n == *number),
            (Choice::Bool(flag), Some(text)) => text.parse().ok().map(|b: bool| b == *flag),
            (Choice::Null, Some(text)) => Some(in_doubt && text.is_empty()),
        };
        same.unwrap_or(in_doubt)
    })
}
