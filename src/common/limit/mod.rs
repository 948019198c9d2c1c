//! Limits and prices as plain data, and the parsing of their amounts. `access` enforces them.

mod price;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use price::{LongContext, Multiplier, Price, Prices};

/// Money is counted in billionths of whatever currency the prices are in.
pub const MONEY_UNIT: u64 = 1_000_000_000;
pub const DEFAULT_CEILING: u64 = 32_000;
/// Keeps sums of amounts far from overflow.
const MAX_AMOUNT: u64 = MONEY_UNIT * MONEY_UNIT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Requests,
    Concurrent,
    Upload,
    Tokens,
    Spend,
    Refusals,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// The limit's owner: `role coder`, `service github` or `rule github.search`.
    pub on: String,
    pub measure: Measure,
    pub amount: u64,
    /// The period. With `None` the count never resets.
    pub per: Option<Duration>,
    /// Whether all sandboxes share one count.
    pub shared: bool,
    /// The tokens to reserve for a model call's output or input where its body sets no bound.
    pub ceiling: u64,
    /// The count's key in the store. It omits the amount, so a new amount keeps the count.
    pub counter: Arc<str>,
}

impl Limit {
    pub fn new(
        on: &str,
        measure: Measure,
        amount: u64,
        per: Option<Duration>,
        shared: bool,
    ) -> Self {
        let period = per.unwrap_or_default().as_millis();
        let scope = if shared { "all" } else { "each" };
        Self {
            on: on.to_owned(),
            measure,
            amount,
            per,
            shared,
            ceiling: DEFAULT_CEILING,
            counter: format!("{}/{period}/{scope}/{on}", measure.name()).into(),
        }
    }
}

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::Requests,
        Self::Concurrent,
        Self::Upload,
        Self::Tokens,
        Self::Spend,
        Self::Refusals,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::Concurrent => "concurrent",
            Self::Upload => "upload",
            Self::Tokens => "tokens",
            Self::Spend => "spend",
            Self::Refusals => "refusals",
        }
    }

    /// Whether the measure is read from a model vendor's usage reports.
    pub fn is_metered(self) -> bool {
        matches!(self, Self::Tokens | Self::Spend)
    }

    pub fn parse(self, text: &str) -> Result<u64, &'static str> {
        match self {
            Self::Spend => decimal(text, MONEY_UNIT)
                .ok_or("expected an amount of money such as `5.00`, without a currency"),
            Self::Upload => size(text).ok_or("expected a size such as `500KB`, `50MiB` or `2GiB`"),
            Self::Refusals => (whole_number(text).filter(|count| *count > 0))
                .ok_or("expected a whole number from 1"),
            _ => whole_number(text).ok_or("expected a whole number"),
        }
    }
}

fn whole_number(text: &str) -> Option<u64> {
    decimal(text, 1).filter(|_| !text.contains('.'))
}

fn size(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text.strip_prefix(number)?.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        "tib" => 1 << 40,
        _ => return None,
    };
    decimal(number.trim_end(), unit)
}

/// `text` times `unit`, rounded up and without the errors of floating point.
fn decimal(text: &str, unit: u64) -> Option<u64> {
    let (units, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = format!("{}{fraction}", units.replace('_', ""));
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let scaled = digits.parse::<u128>().ok()?.checked_mul(unit.into())?;
    (u64::try_from(scaled.div_ceil(scale)).ok()).filter(|amount| *amount <= MAX_AMOUNT)
}
