//! A call to a model: reserve the most that it should cost, then settle for what it did cost.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::counter::Hold;
use super::ledger::Ledger;
use super::ticket::End;
use super::{Request, words};
use crate::inspect::usage::{self, Call, Meter, Report, Usage, UsageReader};
use crate::inspect::{self, Body};
use crate::policy::Service;
use crate::quota::{Limit, Measure, Price};
use crate::refusal::Refusal;

/// An intermediary gave up on the provider, which may have run the model all the same.
const GAVE_UP: [u16; 3] = [502, 504, 524];

/// For the `response` record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Charge {
    pub tokens: Option<u64>,
    pub spend: Option<f64>,
}

pub struct ModelCall {
    ledger: Arc<Ledger>,
    role: Arc<str>,
    service: Arc<Service>,
    meter: Meter,
    price: Option<Price>,
    /// `None` where no limit applies, and usage is only recorded.
    reserved: Option<Usage>,
    pub holds: Vec<(Measure, Hold)>,
    pub new_body: Option<Vec<u8>>,
    reply: Reply,
}

enum Reply {
    Awaited,
    Failed,
    Reading(Box<UsageReader>),
}

impl ModelCall {
    /// `None` for a request that costs no tokens.
    pub fn of(
        ledger: &Arc<Ledger>,
        request: &Request,
        limits: &[&Arc<Limit>],
    ) -> Result<Option<Self>, Refusal> {
        let Some((service, meter)) = request.meter() else {
            return Ok(None);
        };
        let mut call = Self {
            ledger: ledger.clone(),
            role: request.sandbox.role.clone(),
            service: service.clone(),
            meter,
            price: None,
            reserved: None,
            holds: Vec::new(),
            new_body: None,
            reply: Reply::Awaited,
        };
        let body = Body::new(request.headers, request.body, inspect::BODY_LIMIT);
        let facts = usage::call(meter, request.target, &body);
        if let Ok(Call::Metered(facts)) = &facts {
            call.price = request.policy.prices().of(&facts.model);
        }
        let budgets = limits.iter().filter(|limit| limit.measure.is_metered());
        let Some(ceiling) = budgets.map(|limit| limit.ceiling).max() else {
            return Ok(usage::needs_body(meter, request.target).then_some(call));
        };
        let refuse = |why: String| Refusal::Denied {
            service: service.name.clone(),
            rule: (request.permit.rule()).unwrap_or(&service.name).clone(),
            message: Some(format!("a budget applies, and {why}").into()),
        };
        let facts = match facts? {
            Call::Free => return Ok(None),
            Call::Unmeterable(why) => return Err(refuse(why.to_owned())),
            Call::Metered(facts) => facts,
        };
        if call.price.is_none() && limits.iter().any(|limit| limit.measure == Measure::Spend) {
            let model = crate::text::printable(&facts.model);
            return Err(refuse(format!("the policy has no price for `{model}`")));
        }
        let unseen = if facts.open_input { ceiling } else { 0 };
        call.reserved = Some(Usage {
            input: facts.max_input.saturating_add(unseen),
            output: facts.max_output(ceiling),
            ..Usage::default()
        });
        call.new_body = facts.rewritten;
        Ok(Some(call))
    }

    pub fn reservation(&self, measure: Measure) -> u64 {
        // Any of the input may turn out to be of the dearest kind.
        let dearest = self.price.map(|price| Price {
            input: price.input.max(price.cache_read).max(price.cache_write),
            ..price
        });
        (self.reserved.as_ref()).map_or(0, |usage| amount(measure, usage, dearest))
    }

    pub fn reply(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.reply = match status.is_success() || GAVE_UP.contains(&status.as_u16()) {
            true => Reply::Reading(Box::new(UsageReader::new(self.meter, headers))),
            false => Reply::Failed,
        };
    }

    pub fn reply_bytes(&mut self, bytes: &[u8]) {
        if let Reply::Reading(reader) = &mut self.reply {
            reader.push(bytes);
        }
    }

    pub fn settle(mut self, end: End) -> Charge {
        let report = match std::mem::replace(&mut self.reply, Reply::Awaited) {
            Reply::Reading(reader) => reader.report(end == End::Complete),
            Reply::Awaited if end != End::Unsent => Report::Nothing,
            Reply::Awaited | Reply::Failed => Report::Final(Usage::default()),
        };
        let (reported, at_least) = match report {
            Report::Final(usage) => (usage, None),
            Report::Partial(usage) => (usage, self.reserved),
            Report::Nothing if self.reserved.is_none() => return Charge::default(),
            Report::Nothing => (Usage::default(), self.reserved),
        };
        let [tokens, spend] = [Measure::Tokens, Measure::Spend].map(|measure| {
            let floor = at_least.map_or(0, |_| self.reservation(measure));
            amount(measure, &reported, self.price).max(floor)
        });
        for (measure, hold) in self.holds {
            hold.settle(if measure == Measure::Spend {
                spend
            } else {
                tokens
            });
        }
        let spend = self.price.map(|_| spend);
        let charged = at_least.filter(|reserved| reserved.total() > reported.total());
        let meters = &self.ledger.meters;
        meters.charged(
            &self.role,
            &self.service.name,
            &charged.unwrap_or(reported),
            spend,
        );
        Charge {
            tokens: Some(tokens),
            spend: spend.map(words::money),
        }
    }
}

fn amount(measure: Measure, usage: &Usage, price: Option<Price>) -> u64 {
    match (measure, price) {
        (Measure::Spend, None) => 0,
        (Measure::Spend, Some(price)) => {
            let parts = [
                (usage.input, price.input),
                (usage.output, price.output),
                (usage.cache_read, price.cache_read),
                (usage.cache_write, price.cache_write),
            ];
            let costs = parts.map(|(tokens, price)| u128::from(tokens) * u128::from(price));
            let cost = costs.iter().sum::<u128>().div_ceil(1_000_000);
            cost.try_into().unwrap_or(u64::MAX)
        }
        _ => usage.total(),
    }
}
