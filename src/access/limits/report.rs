//! Use against a limit, as `sandbox list` shows it.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use super::format;
use crate::common::limit::{Limit, Measure};
use crate::telemetry::audit::timestamp;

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
        let number = |amount| match limit.measure {
            Measure::Spend => format::money(amount).into(),
            _ => Value::from(amount),
        };
        let [used_text, max_text] = [used, limit.amount].map(|n| format::amount(limit.measure, n));
        let per = limit.per.map(format::period);
        let per_text = per.as_ref().map(|per| format!(" per {per}"));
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
            summary: format!(
                "{name} {used_text}/{max_text}{}{suffix}",
                per_text.unwrap_or_default()
            ),
            per,
        }
    }
}
