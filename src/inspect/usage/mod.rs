//! What a call to a model may cost, and what its provider says that it did cost.

use schemars::JsonSchema;
use serde::Deserialize;

/// Whose API a service speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    Anthropic,
    OpenAi,
    Gemini,
}
