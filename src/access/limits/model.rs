//! Meters a call to a model: reserves the most that it should cost, then charges the actual cost.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::counter::Reservation;
use super::registry::CounterRegistry;
use super::{Usage, format};
use crate::common::limit::{Limit, Measure, Prices};
use crate::common::{Refusal, Sandbox};
use crate::policy::{Permit, Policy, Service};
use crate::protocols::BufferedBody;
use crate::protocols::llm::usage::{
    self, Bill, CallCost, CallPricing, Metered, UsageFormat, UsageReader, UsageReport,
};

/// An intermediary gave up on the provider, which may still have run the model.
const GATEWAY_ERRORS: [u16; 3] = [502, 504, 524];

/// How far an exchange got.
#[derive(Clone, Copy, PartialEq)]
pub enum ExchangeEnd {
    /// No byte of the request's body went to the origin.
    Unsent,
    Aborted,
    /// The response body was read to its end.
    Complete,
}

/// The cost of a model call, for the `response` audit record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelCharge {
    pub tokens: Option<u64>,
    pub spend: Option<f64>,
}

pub struct ModelCall {
    registry: Arc<CounterRegistry>,
    role: Arc<str>,
    service: Arc<Service>,
    format: UsageFormat,
    /// `None` where the body was not read, or could not be.
    metered: Option<Box<Metered>>,
    prices: Prices,
    /// `None` where no limit applies, and usage is only recorded.
    reserved: Option<Bill>,
    /// Replaces `reserved` if the call ends without a count of its input tokens.
    unreported: Option<Bill>,
    pub reservations: Vec<(Measure, Reservation)>,
    pub new_body: Option<Vec<u8>>,
    /// Whether the response will report usage only because the gateway asked for it.
    pub asked_for_usage: bool,
    response: ModelResponse,
}

enum ModelResponse {
    Awaited,
    Failed,
    Reading(Box<UsageReader>),
}

impl ModelCall {
    /// `None` for a request that costs no tokens.
    pub fn new(
        registry: &Arc<CounterRegistry>,
        sandbox: &Sandbox,
        policy: &Policy,
        permit: &Permit,
        usage: &Usage,
        limits: &[&Arc<Limit>],
    ) -> Result<Option<Self>, Refusal> {
        let Usage::Request {
            target,
            headers,
            body,
        } = *usage
        else {
            return Ok(None);
        };
        let Some((service, meter)) =
            (permit.metering_service()).and_then(|it| Some((it, it.meter?)))
        else {
            return Ok(None);
        };
        let call = |metered, reserved| {
            Some(Self {
                registry: registry.clone(),
                role: sandbox.role.clone(),
                service: service.clone(),
                format: usage::format(meter, target)?,
                metered,
                prices: policy.prices().clone(),
                reserved,
                unreported: None,
                reservations: Vec::new(),
                new_body: None,
                asked_for_usage: false,
                response: ModelResponse::Awaited,
            })
        };
        let body = BufferedBody::new(headers, body, service.max_body);
        let budgets = limits.iter().filter(|limit| limit.measure.is_metered());
        let Some(ceiling) = budgets.map(|limit| limit.ceiling).max() else {
            let is_priced = !policy.prices().is_empty();
            let metered = match is_priced.then(|| usage::call(meter, target, &body)) {
                Some(Ok(CallCost::Metered(metered))) => Some(metered),
                _ => None,
            };
            return Ok(call(metered, None));
        };
        let refuse = |why: String| Refusal::Denied {
            service: service.name.clone(),
            rule: permit.rule().unwrap_or(&service.name).clone(),
            message: Some(format!("a budget applies, and {why}").into()),
        };
        let mut metered = match usage::call(meter, target, &body)? {
            CallCost::Free => return Ok(None),
            CallCost::Unmeterable(why) => return Err(refuse(why.to_owned())),
            CallCost::Metered(metered) => metered,
        };
        let pricing = CallPricing {
            call: &metered,
            prices: policy.prices(),
        };
        if limits.iter().any(|limit| limit.measure == Measure::Spend)
            && let Some(why) = pricing.missing_price()
        {
            return Err(refuse(why));
        }
        let (bound, new_body) = (metered.bound(ceiling), metered.rewritten.take());
        let unreported = Some(metered.bound_unreported(ceiling));
        Ok(call(Some(metered), Some(bound)).map(|call| Self {
            unreported,
            asked_for_usage: new_body.is_some(),
            new_body,
            ..call
        }))
    }

    pub fn amount_to_reserve(&self, measure: Measure) -> u64 {
        match (&self.reserved, measure) {
            (Some(bound), Measure::Spend) => self
                .pricing()
                .and_then(|it| it.max_cost(bound))
                .unwrap_or(0),
            (Some(bound), _) => bound.usage().total(),
            (None, _) => 0,
        }
    }

    fn pricing(&self) -> Option<CallPricing<'_>> {
        let (call, prices) = (self.metered.as_deref()?, &self.prices);
        Some(CallPricing { call, prices })
    }

    pub fn response(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.response = match status.is_success() || GATEWAY_ERRORS.contains(&status.as_u16()) {
            true => ModelResponse::Reading(Box::new(UsageReader::new(self.format, headers))),
            false => ModelResponse::Failed,
        };
    }

    pub fn response_bytes(&mut self, bytes: &[u8]) {
        if let ModelResponse::Reading(reader) = &mut self.response {
            reader.push(bytes);
        }
    }

    pub fn settle(mut self, end: ExchangeEnd) -> ModelCharge {
        let report = match std::mem::replace(&mut self.response, ModelResponse::Awaited) {
            ModelResponse::Reading(reader) => reader.report(end == ExchangeEnd::Complete),
            ModelResponse::Awaited if end != ExchangeEnd::Unsent => UsageReport::Nothing,
            ModelResponse::Awaited | ModelResponse::Failed => return self.charge(None, false),
        };
        let knows_input = match &report {
            UsageReport::Final(_) => true,
            // Only Gemini's last count is sure to include files.
            UsageReport::Partial(bill) => {
                self.format != UsageFormat::Gemini && bill.usage().prompt() > 0
            }
            UsageReport::Nothing => false,
        };
        if !knows_input {
            self.reserved = self.unreported.take();
        }
        match report {
            UsageReport::Final(bill) => self.charge(Some(bill), false),
            UsageReport::Partial(bill) => self.charge(Some(bill), true),
            UsageReport::Nothing if self.reserved.is_none() => ModelCharge::default(),
            UsageReport::Nothing => self.charge(Some(Bill::default()), true),
        }
    }

    /// `bill` is `None` for a call that never ran. A partial bill costs at least the reservation.
    fn charge(self, bill: Option<Bill>, is_partial: bool) -> ModelCharge {
        let floor = |measure| match is_partial {
            true => self.amount_to_reserve(measure),
            false => 0,
        };
        let reported = bill.as_ref().map(Bill::usage).unwrap_or_default();
        let tokens = reported.total().max(floor(Measure::Tokens));
        let cost = |pricing: CallPricing| pricing.cost(bill.as_ref().unwrap_or(&Bill::default()));
        let spend = self.pricing().and_then(cost);
        let spend = spend.map(|spend| bill.map_or(0, |_| spend.max(floor(Measure::Spend))));
        let reserved = self.reserved.as_ref().filter(|_| tokens > reported.total());
        let charged = reserved.map_or(reported, Bill::usage);
        (self.registry.metrics).record_charge(&self.role, &self.service.name, &charged, spend);
        for (measure, reservation) in self.reservations {
            reservation.settle(match measure {
                Measure::Spend => spend.unwrap_or(0),
                _ => tokens,
            });
        }
        ModelCharge {
            tokens: Some(tokens),
            spend: spend.map(format::money),
        }
    }
}
