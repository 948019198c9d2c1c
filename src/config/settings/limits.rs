//! `limits` and `prices` as they are written.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::spanned::{Map, Spanned, Text};

/// One of requests, concurrent, upload, tokens, spend and refusals, with its period and scope.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a limit, such as `{ requests: 600, per: 1m }`"
)]
#[schemars(rename = "Limit")]
pub struct LimitSyntax {
    /// How many requests and tunnels may go out.
    pub requests: Option<Spanned<Text>>,
    /// How many may be open at once.
    pub concurrent: Option<Spanned<Text>>,
    /// How many bytes of bodies and tunnels may go out, such as 50MiB.
    pub upload: Option<Spanned<Text>>,
    /// How many tokens, in and out, may be used on services with a `meter`.
    pub tokens: Option<Spanned<Text>>,
    /// How much may be spent on services with a `meter`, in the currency of `prices`.
    pub spend: Option<Spanned<Text>>,
    /// On a role: after this many broken rules, the sandbox is suspended.
    pub refusals: Option<Spanned<Text>>,
    /// The period, such as 1m or 1d, which begins with the first use. Default: for life.
    pub per: Option<Spanned<String>>,
    /// Who shares the count. Default: sandbox.
    pub scope: Option<Spanned<LimitScopeSyntax>>,
    /// With tokens or spend: the tokens reserved for output if a call names no maximum, and for input that is not in its body. Default: 32000.
    pub ceiling: Option<Spanned<Text>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "LimitScope")]
pub enum LimitScopeSyntax {
    /// Each sandbox has its own count.
    Sandbox,
    /// All sandboxes share one count.
    All,
}

/// The price of a million tokens.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "prices for `input` and `output`")]
#[schemars(rename = "Price")]
pub struct PriceSyntax {
    /// Input that is not cached.
    pub input: Spanned<Text>,
    /// Output, reasoning included.
    pub output: Spanned<Text>,
    /// Input read from the provider's cache. Default: as input.
    pub cache_read: Option<Spanned<Text>>,
    /// Input written to the provider's cache. Default: 1.25 times input.
    pub cache_write: Option<Spanned<Text>>,
    /// The same with the longer lifetime. Default: 2 times input for an hour, 2.5 times for OpenAI's 12.
    pub cache_write_long: Option<Spanned<Text>>,
    /// Audio that is sent. Without it, `spend` refuses such a call.
    pub audio_input: Option<Spanned<Text>>,
    /// Audio that is generated. Without it, `spend` refuses such a call.
    pub audio_output: Option<Spanned<Text>>,
    /// Images that are sent. Default: as input.
    pub image_input: Option<Spanned<Text>>,
    /// Images and video that are generated. Without it, `spend` refuses such a call.
    pub image_output: Option<Spanned<Text>>,
    /// A thousand web searches. Default: the vendor's fee in US dollars.
    pub search: Option<Spanned<Text>>,
    /// Multiples of these prices by service tier, speed or region, such as `priority: 2`. Default: the vendor's.
    #[serde(default)]
    pub tiers: Map<Spanned<Text>>,
    /// The surcharge on a call with much input. Default: the vendor's for this model.
    pub long_context: Option<LongContextSyntax>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "`above`, and multiples for `input` and `output`"
)]
#[schemars(rename = "LongContext")]
pub struct LongContextSyntax {
    /// It applies to a call with more input tokens than this.
    pub above: Spanned<Text>,
    /// The multiple of the prices for input and the cache.
    pub input: Spanned<Text>,
    /// The multiple of the prices for output.
    pub output: Spanned<Text>,
}
