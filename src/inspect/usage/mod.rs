//! What a call to a model may cost, and what its provider says that it did cost.

mod call;
mod reader;
mod sieve;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::Deserialize;

pub use call::{Call, call, needs_body};
pub use reader::{Report, UsageReader};

/// Whose API a service speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    Anthropic,
    OpenAi,
    Gemini,
}

/// Tokens by the price that they have. None is counted twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

impl Usage {
    pub fn total(&self) -> u64 {
        let all = [self.input, self.output, self.cache_read, self.cache_write];
        all.into_iter().fold(0, u64::saturating_add)
    }
}
