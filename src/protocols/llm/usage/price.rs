//! Turns one call's tokens into money.

use super::{Bill, Metered, Model, Step, published};
use crate::common::limit::{Multiple, Price, Prices};
use crate::common::text::printable;

/// The policy's prices, as they apply to one call.
pub struct Tariff<'a> {
    pub call: &'a Metered,
    pub prices: &'a Prices,
}

impl Tariff<'_> {
    /// What the call asks for and the policy has no price for, as the rest of a sentence.
    pub fn missing(&self) -> Option<String> {
        let Metered { model, asks, .. } = self.call;
        let inner = asks.inner.iter().map(|inner| self.name(&inner.model));
        let mut models = [model].into_iter().chain(inner).chain(&asks.image_model);
        if let Some(model) = models.find(|model| self.prices.of(model).is_none()) {
            return Some(format!(
                "the policy has no price for `{}`",
                printable(model)
            ));
        }
        let price = self.prices.of(model)?;
        let image_price = asks
            .image_model
            .as_ref()
            .and_then(|it| Some((it, self.prices.of(it)?)));
        let needs = [
            (
                model,
                "audio_input",
                asks.audio_input && price.audio_input.is_none(),
            ),
            (
                model,
                "audio_output",
                asks.audio_output && price.audio_output.is_none(),
            ),
            (
                model,
                "image_output",
                asks.image_output && price.image_output.is_none(),
            ),
        ];
        let of_tool =
            image_price.map(|(it, price)| (it, "image_output", price.image_output.is_none()));
        if let Some((model, key, _)) = needs.into_iter().chain(of_tool).find(|need| need.2) {
            return Some(format!(
                "the policy has no `{key}` price for `{}`",
                printable(model)
            ));
        }
        let tiers = [&asks.tiers.service, &asks.tiers.speed, &asks.tiers.region];
        let unknown =
            (tiers.into_iter().flatten()).find(|it| self.tier(price, model, it).is_none())?;
        Some(format!(
            "the policy has no price for `{}` under `tiers` of `{}`",
            printable(unknown),
            printable(model)
        ))
    }

    /// `None` if the call's own model has no price.
    pub fn cost(&self, bill: &Bill) -> Option<u64> {
        self.sum(bill, false)
    }

    /// The same, if every token turns out to be of the dearest kind that the call can have.
    pub fn most(&self, bound: &Bill) -> Option<u64> {
        self.sum(bound, true)
    }

    fn sum(&self, bill: &Bill, dearest: bool) -> Option<u64> {
        let Metered { model, format, .. } = self.call;
        let main = self.prices.of(model)?;
        let (fee, once) = published::search_fee(*format, model);
        let searches = bill.searches.max(self.call.asks.searches);
        let searches = if once { searches.min(1) } else { searches };
        let fees = times(searches, main.search.unwrap_or(fee)).saturating_mul(1000);
        let steps = bill.steps.iter().filter(|step| !step.is_free);
        let sum = steps.fold(fees, |sum, step| {
            let model = self.name(&step.model);
            // The vendor may choose a fallback, or report another name than the call gave.
            let price = self
                .prices
                .of(model)
                .or(self.prices.dearest())
                .unwrap_or(main);
            let cost = self.step(step, price, model, dearest);
            sum.saturating_add(self.at_tiers(cost, step, bill, price, model))
        });
        Some(sum.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }

    fn name<'m>(&'m self, model: &'m Model) -> &'m String {
        let call = self.call;
        match model {
            Model::Main => &call.model,
            Model::Image => call.asks.image_model.as_ref().unwrap_or(&call.model),
            Model::Fallback(name) | Model::Advisor(name) if self.prices.of(name).is_some() => name,
            // A report may add the date to a name that the call gave without one.
            Model::Fallback(name) | Model::Advisor(name) => {
                let given = call
                    .asks
                    .inner
                    .iter()
                    .filter_map(|inner| match &inner.model {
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
    fn step(&self, step: &Step, price: &Price, model: &str, dearest: bool) -> u128 {
        let Metered { format, asks, .. } = self.call;
        let usage = &step.usage;
        let or = |given: Option<u64>, multiple: Multiple, base: u64| {
            given.unwrap_or(multiple.of(base.into()).try_into().unwrap_or(u64::MAX))
        };
        let long_write = or(
            price.cache_write_long,
            published::long_cache_write(*format),
            price.input,
        );
        let audio_input = or(
            price.audio_input,
            published::unforeseen_audio_input(*format),
            price.input,
        );
        let audio_output = or(
            price.audio_output,
            published::UNFORESEEN_AUDIO_OUTPUT,
            price.output,
        );
        let image_output = or(
            price.image_output,
            published::UNFORESEEN_IMAGE_OUTPUT,
            price.output,
        );
        // Cached audio has the discount of cached text.
        let cached_audio = times(audio_input, price.cache_read).checked_div(price.input.into());
        let cached_audio = cached_audio
            .and_then(|it| it.try_into().ok())
            .unwrap_or(audio_input);

        let (mut input, mut output) = (price.input, price.output);
        if dearest {
            let only_if = |asked: bool, price: u64| if asked { price } else { 0 };
            input = (input.max(price.cache_read).max(price.cache_write))
                .max(only_if(asks.long_cache, long_write));
            output = (output.max(only_if(asks.audio_output, audio_output))).max(only_if(
                asks.image_output || step.model == Model::Image,
                image_output,
            ));
        }
        // Writes of no stated lifetime have the longest that the call asked for.
        let long_writes = match asks.long_cache {
            true => usage.cache_write.saturating_sub(usage.cache_write_short),
            false => 0,
        };
        let inputs = [
            split(
                usage.input,
                input,
                &[
                    (usage.audio_input, audio_input),
                    (usage.image_input, price.image_input.unwrap_or(input)),
                ],
            ),
            split(
                usage.cache_read,
                price.cache_read,
                &[(usage.audio_cache_read, cached_audio)],
            ),
            split(
                usage.cache_write,
                price.cache_write,
                &[(usage.cache_write_long.max(long_writes), long_write)],
            ),
        ];
        let inputs = inputs.into_iter().fold(0, u128::saturating_add);
        let outputs = split(
            usage.output,
            output,
            &[
                (usage.audio_output, audio_output),
                (usage.image_output, image_output),
            ],
        );
        let long = price
            .long_context
            .or_else(|| published::long_context(model));
        match long.filter(|long| usage.prompt() > long.above) {
            Some(long) => long
                .input
                .of(inputs)
                .saturating_add(long.output.of(outputs)),
            None => inputs.saturating_add(outputs),
        }
    }

    /// The report says how the call was served. Where it is silent, the call is taken to have had
    /// the premium that it asked for, and no discount.
    fn at_tiers(&self, cost: u128, step: &Step, bill: &Bill, price: &Price, model: &str) -> u128 {
        let (asked, served) = (&self.call.asks.tiers, &bill.tiers);
        let choices = [
            (&served.region, &asked.region),
            (&served.service, &asked.service),
            (&served.speed, &asked.speed),
        ];
        let applying = match step.model {
            Model::Main | Model::Fallback(_) => choices.len(),
            Model::Advisor(_) => 1,
            Model::Image => 0,
        };
        let multiple = |name: &Option<String>| self.tier(price, model, name.as_ref()?);
        choices
            .into_iter()
            .take(applying)
            .fold(cost, |cost, (served, asked)| {
                let asked = || multiple(asked).max(Some(Multiple::ONE));
                (multiple(served).or_else(asked)).map_or(cost, |multiple| multiple.of(cost))
            })
    }

    fn tier(&self, price: &Price, model: &str, name: &str) -> Option<Multiple> {
        let format = self.call.format;
        let listed = |name: &str| Some(price.tiers.iter().find(|(tier, _)| tier == name)?.1);
        // OpenAI has two names for one tier.
        let alias = match (format, name) {
            (super::Format::OpenAi, "fast") => "priority",
            (super::Format::OpenAi, "priority") => "fast",
            _ => name,
        };
        (listed(name).or(listed(alias))).or_else(|| published::tier(format, model, name))
    }
}

/// `tokens` at `price`, but for the parts of them that have prices of their own.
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
