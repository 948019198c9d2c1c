//! Limits, amounts and their refusals as text, for agents and operators.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::Value;

use super::counter::Shortfall;
use crate::common::Refusal;
use crate::common::limit::{Limit, MONEY_UNIT, Measure};
use crate::telemetry::audit::timestamp;

/// The longest `Retry-After` that model SDKs honour. Given a longer one, some retry at once.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const SHORT_RETRY_AFTER: Duration = Duration::from_secs(1);

/// `rate_limited` where waiting helps, and `budget_spent` where the agent should stop.
pub fn refusal(limit: &Limit, wanted: u64, shortfall: &Shortfall) -> Refusal {
    let measure = limit.measure;
    let (needs, left) = (amount(measure, wanted), amount(measure, shortfall.left));
    let mut why = match measure {
        _ if shortfall.left == 0 => format!("the limit of {limit} is reached"),
        Measure::Tokens | Measure::Spend => format!(
            "the limit of {limit} has {left} left, and this call could use {needs}, counting its \
             size and its maximum output"
        ),
        _ => format!("the limit of {limit} has {left} left, and this request needs {needs}"),
    };
    let wait = match shortfall.renews_in {
        _ if wanted > limit.amount => None,
        _ if measure == Measure::Concurrent => Some(SHORT_RETRY_AFTER),
        _ if shortfall.is_temporary => {
            why += "; calls in flight hold part of it";
            Some(SHORT_RETRY_AFTER)
        }
        Some(wait) => {
            let wait = Duration::from_secs(wait.as_millis().div_ceil(1000).max(1) as u64);
            why += &format!("; it renews in {}", period(wait));
            Some(wait).filter(|wait| !measure.is_metered() || *wait <= MAX_RETRY_AFTER)
        }
        None => None,
    };
    let why = why.into();
    match wait {
        Some(retry_after) => Refusal::RateLimited { why, retry_after },
        None => Refusal::BudgetSpent(why),
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let noun = match self.measure {
            Measure::Concurrent => "concurrent requests",
            Measure::Upload => "of uploads",
            Measure::Spend => "in spend",
            other => other.name(),
        };
        write!(f, "{} {noun}", amount(self.measure, self.amount))?;
        if let Some(per) = self.per {
            write!(f, " per {}", period(per))?;
        }
        let shared = if self.shared { ", all sandboxes" } else { "" };
        write!(f, " ({}{shared})", self.on)
    }
}

pub fn period(duration: Duration) -> String {
    let text = humantime::format_duration(duration).to_string();
    text.replace("days", "d").replace("day", "d")
}

pub fn amount(measure: Measure, amount: u64) -> String {
    match measure {
        Measure::Spend => {
            let (units, cent) = (amount / MONEY_UNIT, MONEY_UNIT / 100);
            let (cents, rest) = (amount % MONEY_UNIT / cent, format!("{:07}", amount % cent));
            format!("{units}.{cents:02}{}", rest.trim_end_matches('0'))
        }
        Measure::Upload => {
            let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
            match units.into_iter().find(|(size, _)| amount >= *size) {
                Some((size, unit)) if amount.is_multiple_of(size) => {
                    format!("{}{unit}", amount / size)
                }
                Some((size, unit)) => format!("{:.1}{unit}", amount as f64 / size as f64),
                None => format!("{amount}B"),
            }
        }
        _ => amount.to_string(),
    }
}

/// Money as the audit log, metrics and reports give it.
pub fn money(amount: u64) -> f64 {
    amount as f64 / MONEY_UNIT as f64
}

/// Use against a limit, as `sandbox list` shows it.
#[derive(Serialize)]
pub struct LimitReport {
    limit: Measure,
    on: String,
    scope: &'static str,
    per: Option<String>,
    /// Includes the reservations of calls in flight.
    used: Value,
    max: Value,
    renews_at: Option<String>,
    /// For a table, such as `requests 12/600 per 1m`.
    summary: String,
}

impl LimitReport {
    pub(super) fn new(limit: &Limit, used: u64, renews: Option<SystemTime>) -> Self {
        let number = |n| match limit.measure {
            Measure::Spend => money(n).into(),
            _ => Value::from(n),
        };
        let [used_text, max_text] = [used, limit.amount].map(|n| amount(limit.measure, n));
        let per = limit.per.map(period);
        let per_text = per
            .as_ref()
            .map_or(String::new(), |per| format!(" per {per}"));
        let name = limit.measure.name();
        let suffix = match (limit.on.split_once(' '), limit.shared) {
            (Some(("service" | "rule", name)), true) => format!(" ({name}, shared)"),
            (Some(("service" | "rule", name)), false) => format!(" ({name})"),
            (_, true) => " (shared)".to_owned(),
            (_, false) => String::new(),
        };
        Self {
            limit: limit.measure,
            on: limit.on.clone(),
            scope: if limit.shared { "all" } else { "sandbox" },
            used: number(used),
            max: number(limit.amount),
            renews_at: renews.map(timestamp),
            summary: format!("{name} {used_text}/{max_text}{per_text}{suffix}"),
            per,
        }
    }
}
