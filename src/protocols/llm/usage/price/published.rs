//! What vendors publish about prices beyond a model's base price. The policy's `prices` come first.
//! Multipliers that vary irregularly between models are left out.

use crate::common::limit::{LongContext, MONEY_UNIT, Multiplier};
use crate::protocols::llm::usage::UsageFormat;

/// Names for the base price.
const STANDARD: [&str; 10] = [
    "auto",
    "default",
    "global",
    "not_available",
    "on_demand",
    "reserved",
    "scale",
    "standard",
    "standard_only",
    "unspecified",
];

pub fn tier(format: UsageFormat, model: &str, name: &str) -> Option<Multiplier> {
    let is = |parts: &[&str]| parts.iter().any(|part| model.contains(part));
    Some(Multiplier::percent(match (format, name) {
        (_, name) if STANDARD.contains(&name) => 100,
        (_, "flex") => 50,
        (UsageFormat::OpenAi, "priority" | "fast") if is(&["gpt-5.5"]) => 250,
        (UsageFormat::OpenAi, "priority" | "fast") => 200,
        (UsageFormat::OpenAi | UsageFormat::Bedrock, "ultrafast") => 600,
        (UsageFormat::Anthropic | UsageFormat::Bedrock, "fast")
            if is(&["opus-4-6", "opus-4-7"]) =>
        {
            600
        }
        (UsageFormat::Anthropic | UsageFormat::Bedrock, "fast") => 200,
        (UsageFormat::Anthropic | UsageFormat::Bedrock, "us") => 110,
        // Paid for in advance, by the month.
        (UsageFormat::Anthropic, "priority") => 100,
        (UsageFormat::Gemini, "priority") => 180,
        (UsageFormat::Bedrock, "priority") => 175,
        _ => return None,
    }))
}

/// The multiple of the input price for a long cache write: 1 hour at Anthropic, 12 at OpenAI.
pub fn long_cache_write(format: UsageFormat) -> Multiplier {
    Multiplier::percent(if format == UsageFormat::OpenAi {
        250
    } else {
        200
    })
}

pub fn long_context(model: &str) -> Option<LongContext> {
    let after = |family| model.split_once(family).map(|(_, rest)| rest);
    // `claude-sonnet-4-6` has one price throughout, and `claude-sonnet-4-20250514` is version 4.
    let is_older_sonnet = after("claude-sonnet-4").is_some_and(|rest| {
        !rest.starts_with('-') || ["-0", "-5", "-20"].iter().any(|it| rest.starts_with(it))
    });
    let is_gemini_pro =
        after("gemini-").is_some_and(|rest| rest.contains("pro") || rest.contains("computer-use"));
    let is_newer_gpt = after("gpt-").is_some_and(|rest| {
        let version = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next();
        let version = version.and_then(|version| version.parse::<f32>().ok());
        // Azure writes 3.5 as 35.
        version.is_some_and(|version| (5.4..35.0).contains(&version))
    });
    let (above, input, output) = match () {
        () if model.contains("claude-haiku-5") => (100_000, 500, 500),
        () if is_older_sonnet || is_gemini_pro => (200_000, 200, 150),
        () if is_newer_gpt || model.contains("daybreak") => (272_000, 200, 150),
        () => return None,
    };
    Some(LongContext {
        above,
        input: Multiplier::percent(input),
        output: Multiplier::percent(output),
    })
}

/// US dollars for a thousand searches, and whether a call counts as one search at most.
pub fn search_fee(format: UsageFormat, model: &str) -> (u64, bool) {
    match format {
        UsageFormat::Gemini if model.contains("gemini-2") => (35 * MONEY_UNIT, true),
        UsageFormat::Gemini => (14 * MONEY_UNIT, false),
        _ => (10 * MONEY_UNIT, false),
    }
}

/// A call that asks for audio or images needs their prices. If a report has such tokens though the
/// call did not ask for them, these high multiples of the text price apply.
pub fn unforeseen_audio_input(format: UsageFormat) -> Multiplier {
    Multiplier::percent(if format == UsageFormat::Gemini {
        334
    } else {
        1667
    })
}
pub const UNFORESEEN_AUDIO_OUTPUT: Multiplier = Multiplier::percent(834);
pub const UNFORESEEN_IMAGE_OUTPUT: Multiplier = Multiplier::percent(1200);
