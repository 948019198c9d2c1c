//! The values that a rule expects in a body.
//!
//! Servers coerce types in many ways. So a value of the wrong type never matches under
//! `EveryReading`, and always matches under `AnyReading`.

use super::Match;
use super::number::Number;
use super::pattern::ValuePattern;
use crate::common::refusal::Refusal;

/// Locations in a body (JSON Pointers, or form field names), each with its expected value.
#[derive(Debug, Default)]
pub struct Expectations(pub Vec<(String, Expect)>);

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

impl Expectations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Does not stop at the first mismatch, so that an unreadable location is always reported.
    pub fn all(
        &self,
        matches: impl Fn(&str, &Expect) -> Result<bool, Refusal>,
    ) -> Result<bool, Refusal> {
        (self.0.iter()).try_fold(true, |all, (at, expect)| Ok(matches(at, expect)? && all))
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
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
    /// `number` is `None` if the value is absent or not a number.
    pub fn bounds_contain(&self, number: Option<Number>, mode: Match) -> bool {
        match (self, number) {
            (Self::Between { min, max }, Some(number)) => {
                min.as_ref().is_none_or(|min| *min <= number)
                    && max.as_ref().is_none_or(|max| number <= *max)
            }
            _ => mode == Match::Possibly,
        }
    }
}
