//! The policy's `prices` as plain data, and the lookup of a model's price.

use std::sync::Arc;

use super::decimal;

/// Prices by pattern of model names, the most specific pattern first.
#[derive(Clone, Debug, Default)]
pub struct Prices(Arc<[(String, Price)]>);

/// Prices per million tokens. An absent one is derived from the vendor's published prices.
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
    /// Per thousand searches.
    pub search: Option<u64>,
    /// Keyed by the lower-case name of a service tier, speed or region.
    pub tiers: Vec<(String, Multiplier)>,
    pub long_context: Option<LongContext>,
}

/// A surcharge on the whole of a call that has more than `above` input tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongContext {
    pub above: u64,
    pub input: Multiplier,
    pub output: Multiplier,
}

/// A factor on a price, in ten-thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Multiplier(u64);

impl Multiplier {
    pub const ONE: Self = Self::percent(100);
    /// The default price of a cache write, relative to input. Anthropic and OpenAI agree on it.
    pub const CACHE_WRITE: Self = Self::percent(125);

    pub const fn percent(percent: u64) -> Self {
        Self(percent * 100)
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let multiple = decimal(text, Self::ONE.0).map(Self);
        multiple.ok_or("expected a multiple of the base price, such as `2` or `0.5`")
    }

    pub fn apply(self, amount: u128) -> u128 {
        (amount.checked_mul(self.0.into())).map_or(u128::MAX, |it| it.div_ceil(Self::ONE.0.into()))
    }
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

    pub fn for_model(&self, model: &str) -> Option<&Price> {
        let mut prices = self.0.iter();
        prices.find_map(|(pattern, price)| matches(pattern, model).then_some(price))
    }

    pub fn most_expensive(&self) -> Option<&Price> {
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
