//! What the rules of all protocols are built from: glob patterns, and expected values.

mod expect;
pub mod glob;
pub mod number;
pub mod params;
mod pattern;
mod syntax;

pub use expect::{ExpectedValue, ExpectedValues, ValueChoice};
pub use number::Number;
pub use pattern::{PatternBudget, Patterns, ValuePattern, any_matches, percent_decode};
pub use syntax::{BodyValue, BodyValues, RuleCompiler};

/// How a condition treats a request that origins could read in several ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatchMode {
    /// Every reading must match: `allow` and `unless`.
    EveryReading,
    /// One reading is enough: `ask` and `deny`.
    AnyReading,
}
