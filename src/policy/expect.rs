//! A condition on one value in a body: one of some values and patterns, or number bounds.
//!
//! Servers coerce types in many ways. So a value of the wrong type never surely matches, and always
//! possibly does.

use super::{Match, ValuePattern};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Params;
use crate::protocols::{Json, Number};

#[derive(Debug)]
pub enum Expect {
    OneOf(Vec<Choice>),
    Between {
        min: Option<Number>,
        max: Option<Number>,
    },
}

#[derive(Debug)]
pub enum Choice {
    Text(ValuePattern),
    Number(Number),
    Bool(bool),
    Null,
}

/// Places in a body, each with what it must hold. A place is a JSON Pointer, or a form's field.
#[derive(Debug, Default)]
pub struct Expectations(pub Vec<(String, Expect)>);

impl Expectations {
    pub(super) fn hold_in(
        &self,
        json: Json,
        mode: Match,
        params: &Params,
    ) -> Result<bool, Refusal> {
        self.all(|pointer, expect| Ok(expect.holds_for_json(json.pointer(pointer)?, mode, params)))
    }

    /// Looks at every place, so that an unreadable one is never passed over.
    pub(super) fn all(
        &self,
        holds: impl Fn(&str, &Expect) -> Result<bool, Refusal>,
    ) -> Result<bool, Refusal> {
        (self.0.iter()).try_fold(
            true,
            |all, (place, expect)| Ok(holds(place, expect)? && all),
        )
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        let choices = self.0.iter().flat_map(|(_, expect)| match expect {
            Expect::OneOf(choices) => &choices[..],
            Expect::Between { .. } => &[],
        });
        choices.filter_map(|choice| match choice {
            Choice::Text(pattern) => Some(pattern),
            _ => None,
        })
    }
}

impl Expect {
    pub(super) fn holds_for_json(&self, value: Option<Json>, mode: Match, params: &Params) -> bool {
        let doubt = mode == Match::Possibly;
        let Self::OneOf(choices) = self else {
            return self.is_within(value.and_then(Json::as_number), doubt);
        };
        let Some(value) = value.filter(|value| !value.is_null()) else {
            // Most servers take an absent value for null.
            return (value.is_some() || doubt) && choices.iter().any(|c| matches!(c, Choice::Null));
        };
        let text = value.as_str();
        choices.iter().any(|choice| {
            let same = match choice {
                Choice::Text(pattern) => text.as_ref().map(|text| pattern.holds(text, params)),
                Choice::Number(number) => value.as_number().map(|sent| sent == *number),
                Choice::Bool(flag) => value.as_bool().map(|sent| sent == *flag),
                Choice::Null => Some(false),
            };
            same.unwrap_or(doubt)
        })
    }

    pub(super) fn holds_for_field(
        &self,
        value: Option<&str>,
        mode: Match,
        params: &Params,
    ) -> bool {
        let doubt = mode == Match::Possibly;
        let Self::OneOf(choices) = self else {
            return self.is_within(value.and_then(Number::parse), doubt);
        };
        choices.iter().any(|choice| {
            let same = match (choice, value) {
                (choice, None) => Some(matches!(choice, Choice::Null)),
                (Choice::Text(pattern), Some(text)) => Some(pattern.holds(text, params)),
                (Choice::Number(number), Some(text)) => Number::parse(text).map(|n| n == *number),
                (Choice::Bool(flag), Some(text)) => text.parse().ok().map(|b: bool| b == *flag),
                (Choice::Null, Some(text)) => Some(doubt && text.is_empty()),
            };
            same.unwrap_or(doubt)
        })
    }

    fn is_within(&self, number: Option<Number>, doubt: bool) -> bool {
        match (self, number) {
            (Self::Between { min, max }, Some(number)) => {
                min.as_ref().is_none_or(|min| *min <= number)
                    && max.as_ref().is_none_or(|max| number <= *max)
            }
            _ => doubt,
        }
    }
}
