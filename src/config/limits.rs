//! `limits` and `prices`, as typed and compiled.

use std::collections::HashSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::Fault;
use super::file::Text;
use super::values;
use super::yaml::{At, List, Map};
use crate::common::limit::{self, Measure, Multiple, Prices};

/// One of requests, concurrent, upload, tokens, spend and refusals, with its period and scope.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a limit, such as `{ requests: 600, per: 1m }`"
)]
pub struct Limit {
    /// How many requests and tunnels may go out.
    requests: Option<At<Text>>,
    /// How many may be open at once.
    concurrent: Option<At<Text>>,
    /// How many bytes of bodies and tunnels may go out, such as 50MiB.
    upload: Option<At<Text>>,
    /// How many tokens, in and out, may be used on services with a `meter`.
    tokens: Option<At<Text>>,
    /// How much may be spent on services with a `meter`, in the currency of `prices`.
    spend: Option<At<Text>>,
    /// On a role: after this many broken rules, the sandbox is suspended.
    refusals: Option<At<Text>>,
    /// The period, such as 1m or 1d, which begins with the first use. Default: for life.
    per: Option<At<String>>,
    /// Who shares the count. Default: sandbox.
    scope: Option<At<Scope>>,
    /// With tokens or spend: the tokens reserved for output if a call names no maximum, and for input that is not in its body. Default: 32000.
    ceiling: Option<At<Text>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "LimitScope")]
enum Scope {
    /// Each sandbox has its own count.
    Sandbox,
    /// All sandboxes share one count.
    All,
}

/// The price of a million tokens.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "prices for `input` and `output`")]
pub struct Price {
    /// Input that is not cached.
    input: At<Text>,
    /// Output, reasoning included.
    output: At<Text>,
    /// Input read from the provider's cache. Default: as input.
    cache_read: Option<At<Text>>,
    /// Input written to the provider's cache. Default: 1.25 times input.
    cache_write: Option<At<Text>>,
    /// The same with the longer lifetime. Default: 2 times input for an hour, 2.5 times for OpenAI's 12.
    cache_write_long: Option<At<Text>>,
    /// Audio that is sent. Without it, `spend` refuses such a call.
    audio_input: Option<At<Text>>,
    /// Audio that is generated. Without it, `spend` refuses such a call.
    audio_output: Option<At<Text>>,
    /// Images that are sent. Default: as input.
    image_input: Option<At<Text>>,
    /// Images and video that are generated. Without it, `spend` refuses such a call.
    image_output: Option<At<Text>>,
    /// A thousand web searches. Default: the vendor's fee in US dollars.
    search: Option<At<Text>>,
    /// Multiples of these prices by service tier, speed or region, such as `priority: 2`. Default: the vendor's.
    #[serde(default)]
    tiers: Map<At<Text>>,
    /// The surcharge on a call with much input. Default: the vendor's for this model.
    long_context: Option<LongContext>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "`above`, and multiples for `input` and `output`"
)]
struct LongContext {
    /// It applies to a call with more input tokens than this.
    above: At<Text>,
    /// The multiple of the prices for input and the cache.
    input: At<Text>,
    /// The multiple of the prices for output.
    output: At<Text>,
}

/// What a list of limits hangs on. A reload finds their counts again by these names.
#[derive(Clone, Copy)]
pub enum On<'a> {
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

/// Compiles the limits of one policy, and sees that no two share a count.
#[derive(Default)]
pub struct Counters(HashSet<Arc<str>>);

impl Counters {
    pub fn compile(
        &mut self,
        on: On,
        typed: &List<Limit>,
    ) -> Result<Vec<Arc<limit::Limit>>, Fault> {
        let each = typed.items.iter().map(|typed| {
            let limit = compile(on, typed)?;
            if self.0.insert(limit.counter.clone()) {
                return Ok(Arc::new(limit));
            }
            Err(typed.at.fault(match on {
                On::UnnamedRule { .. } => {
                    "this `request` already has a limit of the same kind, period and scope; \
                     remove one, or give each rule a `name`"
                }
                _ => "there is already a limit of the same kind, period and scope; remove one",
            }))
        });
        each.collect()
    }
}

fn compile(on: On, typed: &At<Limit>) -> Result<limit::Limit, Fault> {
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
        return Err(typed.at.fault(
            "a limit has exactly one of `requests`, `concurrent`, `upload`, `tokens`, `spend` and \
             `refusals`; list several limits one by one",
        ));
    };
    let per = (typed.per.as_ref()).map(|per| per.read(|text| values::duration(text)));
    let per = per.transpose()?;
    let shared = typed.scope.as_deref() == Some(&Scope::All);
    let misfit = match measure {
        Measure::Concurrent if per.is_some() => Some("`concurrent` has no period; remove `per`"),
        Measure::Refusals if shared || !matches!(on, On::Role(_)) => {
            Some("`refusals` suspends one sandbox, so it belongs on a role and takes no `scope`")
        }
        _ if typed.ceiling.is_some() && !measure.is_metered() => {
            Some("`ceiling` goes with `tokens` or `spend`")
        }
        _ => None,
    };
    if let Some(why) = misfit {
        return Err(typed.at.fault(why));
    }
    let on = match on {
        On::Role(name) => format!("role {name}"),
        On::Service(name) => format!("service {name}"),
        On::Rule(name) => format!("rule {name}"),
        On::UnnamedRule { service, request } => {
            let words: Vec<_> = request.split_whitespace().collect();
            format!("rule {service}: {}", words.join(" "))
        }
    };
    let mut limit = limit::Limit::new(&on, measure, amount(measure, text)?, per, shared);
    if let Some(ceiling) = &typed.ceiling {
        limit.ceiling = amount(Measure::Tokens, ceiling)?;
    }
    Ok(limit)
}

pub fn prices(typed: &Map<Price>) -> Result<Prices, Fault> {
    let each = typed.0.iter().map(|(pattern, price)| {
        if pattern.is_empty() || pattern.contains(['{', '}', '?', '[', ' ']) {
            let why = "expected a model's name, in which `*` stands for anything";
            return Err(pattern.at.fault(why));
        }
        Ok((pattern.value.clone(), compile_price(price)?))
    });
    each.collect::<Result<_, _>>().map(Prices::new)
}

fn compile_price(price: &Price) -> Result<limit::Price, Fault> {
    let money = |text| amount(Measure::Spend, text);
    let optional = |text: &Option<At<Text>>| {
        text.as_ref()
            .map(|text| amount(Measure::Spend, text))
            .transpose()
    };
    let multiple = |text: &At<Text>| text.read(|text| Multiple::parse(&text.0));
    let tier = |(name, text): &(At<String>, _)| Ok((name.to_ascii_lowercase(), multiple(text)?));
    let long_context = |typed: &LongContext| {
        Ok::<_, Fault>(limit::LongContext {
            above: amount(Measure::Tokens, &typed.above)?,
            input: multiple(&typed.input)?,
            output: multiple(&typed.output)?,
        })
    };
    let input = money(&price.input)?;
    let cache_write = Multiple::CACHE_WRITE.of(input.into()).try_into();
    Ok(limit::Price {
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
        tiers: price
            .tiers
            .0
            .iter()
            .map(tier)
            .collect::<Result<_, Fault>>()?,
        long_context: price.long_context.as_ref().map(long_context).transpose()?,
    })
}

fn amount(measure: Measure, text: &At<Text>) -> Result<u64, Fault> {
    text.read(|text| measure.parse(&text.0))
}
