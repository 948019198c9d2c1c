//! Limits and prices as plain data, and how their amounts are written.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Money is counted in billionths of whatever currency the prices are in.
pub const COIN: u64 = 1_000_000_000;
pub const DEFAULT_CEILING: u64 = 32_000;
/// Sums of amounts stay far from overflow.
const MAX_AMOUNT: u64 = COIN * COIN;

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
    /// What it hangs on: `role coder`, `service github` or `rule github.search`.
    pub on: String,
    pub measure: Measure,
    pub amount: u64,
    /// `None` is for life.
    pub per: Option<Duration>,
    /// One count for all sandboxes.
    pub shared: bool,
    /// The tokens to reserve for a model call's output or input where its body sets no bound.
    pub ceiling: u64,
    /// Names the count in the store. It omits the amount, so that changing that resets nothing.
    pub counter: Arc<str>,
}

/// Patterns of model names, the most specific first.
#[derive(Clone, Debug, Default)]
pub struct Prices(Arc<[(String, Price)]>);

/// For a million tokens. What is absent follows from what the vendor publishes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Price {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_long: Option<u64>,
    pub audio_input: Option<u64>,
    pub audio_output: Option<u64>,
    pub image_input: Option<u64>,
    pub image_output: Option<u64>,
    /// For a thousand searches.
    pub search: Option<u64>,
    /// By the name, in lower case, of a service tier, speed or region.
    pub tiers: Vec<(String, Multiple)>,
    pub long_context: Option<LongContext>,
}

/// It applies to the whole of a call whose input is `above` so many tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongContext {
    pub above: u64,
    pub input: Multiple,
    pub output: Multiple,
}

/// A factor on a price, in ten-thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Multiple(u64);

impl Multiple {
    pub const ONE: Self = Self::percent(100);
    /// Of the input price. Anthropic and OpenAI agree on it.
    pub const CACHE_WRITE: Self = Self::percent(125);

    pub const fn percent(percent: u64) -> Self {
        Self(percent * 100)
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let multiple = decimal(text, Self::ONE.0).map(Self);
        multiple.ok_or("expected a multiple of the base price, such as `2` or `0.5`")
    }

    pub fn of(self, amount: u128) -> u128 {
        (amount.checked_mul(self.0.into())).map_or(u128::MAX, |it| it.div_ceil(Self::ONE.0.into()))
    }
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

    /// Whether it is read from a provider's usage reports.
    pub fn is_metered(self) -> bool {
        matches!(self, Self::Tokens | Self::Spend)
    }

    pub fn parse(self, text: &str) -> Result<u64, &'static str> {
        match self {
            Self::Spend => decimal(text, COIN)
                .ok_or("expected an amount of money such as `5.00`, without a currency"),
            Self::Upload => size(text).ok_or("expected a size such as `500KB`, `50MiB` or `2GiB`"),
            Self::Refusals => {
                (whole(text).filter(|count| *count > 0)).ok_or("expected a whole number from 1")
            }
            _ => whole(text).ok_or("expected a whole number"),
        }
    }
}

fn whole(text: &str) -> Option<u64> {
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

impl Prices {
    /// Of several patterns that match, the one with the most literal text wins, then the first.
    pub fn new(mut prices: Vec<(String, Price)>) -> Self {
        prices.sort_by_key(|(pattern, _)| {
            let stars = pattern.matches('*').count();
            (std::cmp::Reverse(pattern.len() - stars), stars > 0)
        });
        Self(prices.into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, model: &str) -> Option<&Price> {
        let mut prices = self.0.iter();
        prices.find_map(|(pattern, price)| matches(pattern, model).then_some(price))
    }

    pub fn dearest(&self) -> Option<&Price> {
        let prices = self.0.iter().map(|(_, price)| price);
        prices.max_by_key(|price| (price.output, price.input))
    }
}

fn matches(pattern: &str, model: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == model;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = model.strip_prefix(start).and_then(|m| m.strip_suffix(end));
    let after = |text| {
        (middle.split('*')).try_fold(text, |text: &str, part| Some(text.split_once(part)?.1))
    };
    between.and_then(after).is_some()
}
