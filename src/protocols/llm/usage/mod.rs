//! Metering. `call` bounds a request's usage before it is sent, `report` reads the actual usage from
//! the response, and `price` turns either into money.

mod call;
mod hide;
mod price;
mod report;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::Deserialize;

pub use call::{CallCost, Metered, call, format, needs_body};
pub use hide::HideUsage;
pub use price::CallPricing;
pub use report::{UsageReader, UsageReport};

/// Whose API a service speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    Anthropic,
    OpenAi,
    Gemini,
    Bedrock,
    /// Gemini and Claude on Google Cloud.
    Vertex,
}

/// The vendor whose usage report format and pricing rules apply to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageFormat {
    Anthropic,
    OpenAi,
    Gemini,
    Bedrock,
}

/// Token counts by price class. The first four are disjoint, and the rest are subsets of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenUsage {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// Cache writes that are reported with the default lifetime, and with the longer one.
    pub cache_write_short: u64,
    pub cache_write_long: u64,
    pub audio_input: u64,
    pub audio_cache_read: u64,
    pub audio_output: u64,
    pub image_input: u64,
    pub image_output: u64,
}

/// The choices that multiply a call's price, each by the vendor's name for it in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tiers {
    pub service: Option<String>,
    pub speed: Option<String>,
    pub region: Option<String>,
}

/// Everything billable in one call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bill {
    pub runs: Vec<ModelRun>,
    pub tiers: Tiers,
    pub searches: u64,
}

/// One run of one model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelRun {
    pub model: Model,
    pub usage: TokenUsage,
    /// A refusal that the vendor reports and does not bill.
    pub is_free: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Model {
    /// The model that the call names.
    Main,
    Fallback(String),
    Advisor(String),
    /// The model of the call's `image_generation` tool.
    Image,
}

impl TokenUsage {
    pub fn total(&self) -> u64 {
        self.prompt().saturating_add(self.output)
    }

    pub fn prompt(&self) -> u64 {
        (self.input.saturating_add(self.cache_read)).saturating_add(self.cache_write)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            input: with(self.input, other.input),
            output: with(self.output, other.output),
            cache_read: with(self.cache_read, other.cache_read),
            cache_write: with(self.cache_write, other.cache_write),
            cache_write_short: with(self.cache_write_short, other.cache_write_short),
            cache_write_long: with(self.cache_write_long, other.cache_write_long),
            audio_input: with(self.audio_input, other.audio_input),
            audio_cache_read: with(self.audio_cache_read, other.audio_cache_read),
            audio_output: with(self.audio_output, other.audio_output),
            image_input: with(self.image_input, other.image_input),
            image_output: with(self.image_output, other.image_output),
        }
    }
}

impl Bill {
    pub fn usage(&self) -> TokenUsage {
        let add = |sum: TokenUsage, run: &ModelRun| sum.combine(run.usage, u64::saturating_add);
        self.runs.iter().fold(TokenUsage::default(), add)
    }
}

impl ModelRun {
    fn new(model: Model, usage: TokenUsage) -> Self {
        Self {
            model,
            usage,
            is_free: false,
        }
    }
}
