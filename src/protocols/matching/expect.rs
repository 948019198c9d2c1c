//! The values that a rule expects in a body.
//!
//! Servers coerce types in many ways. So a value of the wrong type never matches under
//! `EveryReading`, and always matches under `AnyReading`.

use super::MatchMode;
use super::number::Number;
use super::pattern::ValuePattern;
use crate::common::Refusal;

/// Locations in a body (JSON Pointers, or form field names), each with its expected value.
#[derive(Debug, Default)]
pub struct ExpectedValues(pub Vec<(String, ExpectedValue)>);

#[derive(Debug)]
pub enum ExpectedValue {
    OneOf(Vec<ValueChoice>),
    Between {
        min: Option<Number>,
        max: Option<Number>,
    },
}

#[derive(Debug)]
pub enum ValueChoice {
    Text(ValuePattern),
    Number(Number),
    Bool(bool),
    Null,
}

impl ExpectedValues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Does not stop at the first mismatch, so that an unreadable location is always reported.
    pub fn all(
        &self,
        matches: impl Fn(&str, &ExpectedValue) -> Result<bool, Refusal>,
    ) -> Result<bool, Refusal> {
        (self.0.iter()).try_fold(true, |all, (at, expect)| Ok(matches(at, expect)? && all))
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        let choices = self.0.iter().flat_map(|(_, expect)| match expect {
            ExpectedValue::OneOf(choices) => &choices[..],
            ExpectedValue::Between { .. } => &[],
        });
        choices.filter_map(|choice| match choice {
            ValueChoice::Text(pattern) => Some(pattern),
            _ => None,
        })
    }
}

impl ExpectedValue {
    /// `number` is `None` if the value is absent or not a number.
    pub fn bounds_contain(&self, number: Option<Number>, mode: MatchMode) -> bool {
        match (self, number) {
            (Self::Between { min, max }, Some(number)) => {
                min.as_ref().is_none_or(|min| *min <= number)
                    && max.as_ref().is_none_or(|max| number <= *max)
            }
            _ => mode == MatchMode::AnyReading,
        }
    }
}
