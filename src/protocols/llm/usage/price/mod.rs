//! Turns one call's tokens into money.

mod published;

use super::{Bill, Metered, Model, ModelRun, UsageFormat};
use crate::common::limit::{Multiplier, Price, Prices};
use crate::common::text::printable;
use published::{
    UNFORESEEN_AUDIO_OUTPUT, UNFORESEEN_IMAGE_OUTPUT, long_cache_write, unforeseen_audio_input,
};

/// The policy's prices, as they apply to one call.
pub struct CallPricing<'a> {
    pub call: &'a Metered,
    pub prices: &'a Prices,
}

impl CallPricing<'_> {
    /// The reason for a refusal, if the policy lacks a price for something that the call asks for.
    pub fn missing_price(&self) -> Option<String> {
        let (model, asked) = (&self.call.model, &self.call.features);
        let inner = asked.inner.iter().map(|inner| self.name(&inner.model));
        let mut models = [model].into_iter().chain(inner).chain(&asked.image_model);
        if let Some(model) = models.find(|model| self.prices.for_model(model).is_none()) {
            let model = printable(model);
            return Some(format!("the policy has no price for `{model}`"));
        }
        let price = self.prices.for_model(model)?;
        let unpriced = |key, model: &str, is_asked: bool, price: Option<u64>| {
            (is_asked && price.is_none())
                .then(|| format!("the policy has no `{key}` price for `{}`", printable(model)))
        };
        let of_image_tool = || {
            let model = asked.image_model.as_ref()?;
            let price = self.prices.for_model(model)?;
            unpriced("image_output", model, true, price.image_output)
        };
        let of_tiers = || {
            let tiers = [
                &asked.tiers.service,
                &asked.tiers.speed,
                &asked.tiers.region,
            ];
            let mut tiers = tiers.into_iter().flatten();
            let tier = tiers.find(|tier| self.tier(price, model, tier).is_none())?;
            let (tier, model) = (printable(tier), printable(model));
            Some(format!(
                "the policy has no price for `{tier}` under `tiers` of `{model}`"
            ))
        };
        unpriced("audio_input", model, asked.audio_input, price.audio_input)
            .or_else(|| {
                unpriced(
                    "audio_output",
                    model,
                    asked.audio_output,
                    price.audio_output,
                )
            })
            .or_else(|| {
                unpriced(
                    "image_output",
                    model,
                    asked.image_output,
                    price.image_output,
                )
            })
            .or_else(of_image_tool)
            .or_else(of_tiers)
    }

    /// `None` if the call's own model has no price.
    pub fn cost(&self, bill: &Bill) -> Option<u64> {
        self.sum(bill, false)
    }

    /// The cost if every token falls in the most expensive price class that the call allows.
    pub fn max_cost(&self, bound: &Bill) -> Option<u64> {
        self.sum(bound, true)
    }

    fn sum(&self, bill: &Bill, worst_case: bool) -> Option<u64> {
        let Metered { model, format, .. } = self.call;
        let main = self.prices.for_model(model)?;
        let (fee, once) = published::search_fee(*format, model);
        let searches = bill.searches.max(self.call.features.searches);
        let searches = if once { searches.min(1) } else { searches };
        let fees = times(searches, main.search.unwrap_or(fee)).saturating_mul(1000);
        let runs = bill.runs.iter().filter(|run| !run.is_free);
        let sum = runs.fold(fees, |sum, run| {
            let model = self.name(&run.model);
            // The vendor may choose a fallback, or report another name than the call gave.
            let price = self.prices.for_model(model);
            let price = price.or(self.prices.most_expensive()).unwrap_or(main);
            let cost = self.run_cost(run, price, model, worst_case);
            sum.saturating_add(self.at_tiers(cost, run, bill, price, model))
        });
        Some(sum.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }

    fn name<'m>(&'m self, model: &'m Model) -> &'m String {
        let call = self.call;
        match model {
            Model::Main => &call.model,
            Model::Image => call.features.image_model.as_ref().unwrap_or(&call.model),
            Model::Fallback(name) | Model::Advisor(name)
                if self.prices.for_model(name).is_some() =>
            {
                name
            }
            // A report may add the date to a name that the call gave without one.
            Model::Fallback(name) | Model::Advisor(name) => {
                let given = (call.features.inner.iter()).filter_map(|inner| match &inner.model {
                    Model::Fallback(given) | Model::Advisor(given) => Some(given),
                    _ => None,
                });
                let is_alias = |given: &&String| {
                    name.strip_prefix(*given)
                        .is_some_and(|rest| rest.starts_with("-20"))
                };
                given.chain([&call.model]).find(is_alias).unwrap_or(name)
            }
        }
    }

    /// In millionths of the unit of money.
    fn run_cost(&self, run: &ModelRun, price: &Price, model: &str, worst_case: bool) -> u128 {
        let (format, asked) = (self.call.format, &self.call.features);
        let usage = &run.usage;
        let or = |given: Option<u64>, multiple: Multiplier, base: u64| {
            given.unwrap_or(multiple.apply(base.into()).try_into().unwrap_or(u64::MAX))
        };
        let (mut input, mut output) = (price.input, price.output);
        let long_write = or(price.cache_write_long, long_cache_write(format), input);
        let audio_input = or(price.audio_input, unforeseen_audio_input(format), input);
        let audio_output = or(price.audio_output, UNFORESEEN_AUDIO_OUTPUT, output);
        let image_output = or(price.image_output, UNFORESEEN_IMAGE_OUTPUT, output);
        // Cached audio has the discount of cached text.
        let cached_audio = times(audio_input, price.cache_read).checked_div(price.input.into());
        let cached_audio = cached_audio.and_then(|it| it.try_into().ok());
        let cached_audio = cached_audio.unwrap_or(audio_input);

        if worst_case {
            let only_if = |is_asked: bool, price: u64| if is_asked { price } else { 0 };
            input = (input.max(price.cache_read).max(price.cache_write))
                .max(only_if(asked.long_cache, long_write));
            let draws = asked.image_output || run.model == Model::Image;
            output = (output.max(only_if(asked.audio_output, audio_output)))
                .max(only_if(draws, image_output));
        }
        // Writes of no stated lifetime have the longest that the call asked for.
        let long_writes = match asked.long_cache {
            true => usage.cache_write.saturating_sub(usage.cache_write_short),
            false => 0,
        };
        let media = [
            (usage.audio_input, audio_input),
            (usage.image_input, price.image_input.unwrap_or(input)),
        ];
        let reads = [(usage.audio_cache_read, cached_audio)];
        let writes = [(usage.cache_write_long.max(long_writes), long_write)];
        let inputs = split(usage.input, input, &media)
            .saturating_add(split(usage.cache_read, price.cache_read, &reads))
            .saturating_add(split(usage.cache_write, price.cache_write, &writes));
        let media = [
            (usage.audio_output, audio_output),
            (usage.image_output, image_output),
        ];
        let outputs = split(usage.output, output, &media);
        let long = (price.long_context).or_else(|| published::long_context(model));
        match long.filter(|long| usage.prompt() > long.above) {
            Some(long) => (long.input.apply(inputs)).saturating_add(long.output.apply(outputs)),
            None => inputs.saturating_add(outputs),
        }
    }

    /// Applies the tiers in the usage report. If the report names none, a premium that the call
    /// asked for applies, but a discount does not.
    fn at_tiers(
        &self,
        cost: u128,
        run: &ModelRun,
        bill: &Bill,
        price: &Price,
        model: &str,
    ) -> u128 {
        let (asked, served) = (&self.call.features.tiers, &bill.tiers);
        let choices = [
            (&served.region, &asked.region),
            (&served.service, &asked.service),
            (&served.speed, &asked.speed),
        ];
        let applying = match run.model {
            Model::Main | Model::Fallback(_) => choices.len(),
            Model::Advisor(_) => 1,
            Model::Image => 0,
        };
        let multiple = |name: &Option<String>| self.tier(price, model, name.as_ref()?);
        let choices = choices.into_iter().take(applying);
        choices.fold(cost, |cost, (served, asked)| {
            let asked = || multiple(asked).max(Some(Multiplier::ONE));
            (multiple(served).or_else(asked)).map_or(cost, |multiple| multiple.apply(cost))
        })
    }

    fn tier(&self, price: &Price, model: &str, name: &str) -> Option<Multiplier> {
        let format = self.call.format;
        let listed = |name: &str| Some(price.tiers.iter().find(|(tier, _)| tier == name)?.1);
        // OpenAI has two names for one tier.
        let alias = match (format, name) {
            (UsageFormat::OpenAi, "fast") => "priority",
            (UsageFormat::OpenAi, "priority") => "fast",
            _ => name,
        };
        (listed(name).or(listed(alias))).or_else(|| published::tier(format, model, name))
    }
}

/// `tokens` at `price`, except for `parts`, which are counts with prices of their own.
fn split(mut tokens: u64, price: u64, parts: &[(u64, u64)]) -> u128 {
    let mut cost = 0_u128;
    for &(part, price) in parts {
        let part = part.min(tokens);
        tokens -= part;
        cost = cost.saturating_add(times(part, price));
    }
    cost.saturating_add(times(tokens, price))
}

fn times(count: u64, price: u64) -> u128 {
    u128::from(count) * u128::from(price)
}
