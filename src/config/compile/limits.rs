//! Compiles `limits` and `prices`.

use std::collections::HashSet;
use std::sync::Arc;

use crate::common::limit::{Limit, LongContext, Measure, Multiplier, Price, Prices};
use crate::common::spanned::{Diagnostic, List, Map, Spanned, Text};
use crate::config::settings::{LimitScopeSyntax, LimitSyntax, LongContextSyntax, PriceSyntax};
use crate::config::values;

/// The owner of a list of limits. Counts are keyed by these names, and so survive a reload.
#[derive(Clone, Copy)]
pub enum LimitOwner<'a> {
    Role(&'a str),
    Service(&'a str),
    /// By its full name, such as `github.search`.
    Rule(&'a str),
    /// By its `request`, since its position may change.
    UnnamedRule {
        service: &'a str,
        request: &'a str,
    },
}

/// Compiles the limits of one policy, and checks that no two share a counter.
#[derive(Default)]
pub struct LimitCompiler(HashSet<Arc<str>>);

impl LimitCompiler {
    pub fn compile(
        &mut self,
        on: LimitOwner,
        typed: &List<LimitSyntax>,
    ) -> Result<Vec<Arc<Limit>>, Diagnostic> {
        let each = typed.items.iter().map(|typed| {
            let limit = compile(on, typed)?;
            if self.0.insert(limit.counter.clone()) {
                return Ok(Arc::new(limit));
            }
            Err(typed.error(match on {
                LimitOwner::UnnamedRule { .. } => {
                    "this `request` already has a limit of the same kind, period and scope; \
                     remove one, or give each rule a `name`"
                }
                _ => "there is already a limit of the same kind, period and scope; remove one",
            }))
        });
        each.collect()
    }
}

fn compile(on: LimitOwner, typed: &Spanned<LimitSyntax>) -> Result<Limit, Diagnostic> {
    let amounts = [
        (Measure::Requests, &typed.requests),
        (Measure::Concurrent, &typed.concurrent),
        (Measure::Upload, &typed.upload),
        (Measure::Tokens, &typed.tokens),
        (Measure::Spend, &typed.spend),
        (Measure::Refusals, &typed.refusals),
    ];
    let mut given = (amounts.iter()).filter_map(|(measure, text)| Some((*measure, text.as_ref()?)));
    let (Some((measure, text)), None) = (given.next(), given.next()) else {
        return Err(typed.error(
            "a limit has exactly one of `requests`, `concurrent`, `upload`, `tokens`, `spend` and \
             `refusals`; list several limits one by one",
        ));
    };
    let per = values::optional(&typed.per, values::duration)?;
    let shared = typed.scope.as_deref() == Some(&LimitScopeSyntax::All);
    let conflict = match measure {
        Measure::Concurrent if per.is_some() => Some("`concurrent` has no period; remove `per`"),
        Measure::Refusals if shared || !matches!(on, LimitOwner::Role(_)) => {
            Some("`refusals` suspends one sandbox, so it belongs on a role and takes no `scope`")
        }
        _ if typed.ceiling.is_some() && !measure.is_metered() => {
            Some("`ceiling` goes with `tokens` or `spend`")
        }
        _ => None,
    };
    if let Some(why) = conflict {
        return Err(typed.error(why));
    }
    let on = match on {
        LimitOwner::Role(name) => format!("role {name}"),
        LimitOwner::Service(name) => format!("service {name}"),
        LimitOwner::Rule(name) => format!("rule {name}"),
        LimitOwner::UnnamedRule { service, request } => {
            let words: Vec<_> = request.split_whitespace().collect();
            format!("rule {service}: {}", words.join(" "))
        }
    };
    let mut limit = Limit::new(&on, measure, amount(measure, text)?, per, shared);
    if let Some(ceiling) = &typed.ceiling {
        limit.ceiling = amount(Measure::Tokens, ceiling)?;
    }
    Ok(limit)
}

pub fn prices(typed: &Map<PriceSyntax>) -> Result<Prices, Diagnostic> {
    let each = typed.0.iter().map(|(pattern, price)| {
        if pattern.is_empty() || pattern.contains(['{', '}', '?', '[', ' ']) {
            let why = "expected a model's name, in which `*` stands for anything";
            return Err(pattern.error(why));
        }
        Ok((pattern.value.clone(), compile_price(price)?))
    });
    each.collect::<Result<_, _>>().map(Prices::new)
}

fn compile_price(price: &PriceSyntax) -> Result<Price, Diagnostic> {
    let money = |text: &Spanned<Text>| amount(Measure::Spend, text);
    let optional = |text: &Option<Spanned<Text>>| text.as_ref().map(money).transpose();
    let multiple = |text: &Spanned<Text>| text.read(|text| Multiplier::parse(&text.0));
    let tier =
        |(name, text): &(Spanned<String>, _)| Ok((name.to_ascii_lowercase(), multiple(text)?));
    let long_context = |typed: &LongContextSyntax| {
        Ok::<_, Diagnostic>(LongContext {
            above: amount(Measure::Tokens, &typed.above)?,
            input: multiple(&typed.input)?,
            output: multiple(&typed.output)?,
        })
    };
    let tiers = price.tiers.0.iter().map(tier);
    let input = money(&price.input)?;
    let cache_write = Multiplier::CACHE_WRITE.apply(input.into()).try_into();
    Ok(Price {
        input,
        output: money(&price.output)?,
        cache_read: optional(&price.cache_read)?.unwrap_or(input),
        cache_write: optional(&price.cache_write)?.unwrap_or(cache_write.unwrap_or(u64::MAX)),
        cache_write_long: optional(&price.cache_write_long)?,
        audio_input: optional(&price.audio_input)?,
        audio_output: optional(&price.audio_output)?,
        image_input: optional(&price.image_input)?,
        image_output: optional(&price.image_output)?,
        search: optional(&price.search)?,
        tiers: tiers.collect::<Result<_, Diagnostic>>()?,
        long_context: price.long_context.as_ref().map(long_context).transpose()?,
    })
}

fn amount(measure: Measure, text: &Spanned<Text>) -> Result<u64, Diagnostic> {
    text.read(|text| measure.parse(&text.0))
}
