//! The metrics of limits and of model use. Every label comes from the policy.

use prometheus::{CounterVec, GaugeVec, IntCounterVec};

use super::format;
use crate::common::limit::Limit;
use crate::protocols::llm::usage::TokenUsage;
use crate::telemetry::metrics::{Metrics, opts};

pub struct LimitMetrics {
    limit_reached: IntCounterVec,
    used: GaugeVec,
    tokens: IntCounterVec,
    spend: CounterVec,
}

impl LimitMetrics {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let labels = ["on", "limit", "per"];
        Ok(Self {
            limit_reached: metrics.counters(
                "limit_reached_total",
                "Refusals and suspensions by a limit.",
                &labels,
            )?,
            used: metrics.register(GaugeVec::new(
                opts("limit_used_ratio", "The part of a shared limit in use."),
                &labels,
            ))?,
            tokens: metrics.counters(
                "tokens_total",
                "Tokens charged for model calls.",
                &["role", "service", "kind"],
            )?,
            spend: metrics.register(CounterVec::new(
                opts("spend_total", "Money charged for model calls."),
                &["role", "service"],
            ))?,
        })
    }

    pub fn limit_reached(&self, limit: &Limit) {
        self.limit_reached.with_label_values(&labels(limit)).inc();
    }

    pub fn set_used_ratio(&self, limit: &Limit, ratio: f64) {
        self.used.with_label_values(&labels(limit)).set(ratio);
    }

    pub fn record_charge(&self, role: &str, service: &str, usage: &TokenUsage, spend: Option<u64>) {
        for (kind, count) in [
            ("input", usage.input),
            ("output", usage.output),
            ("cache_read", usage.cache_read),
            ("cache_write", usage.cache_write),
        ] {
            (self.tokens.with_label_values(&[role, service, kind])).inc_by(count);
        }
        if let Some(spend) = spend {
            (self.spend.with_label_values(&[role, service])).inc_by(format::money(spend));
        }
    }
}

fn labels(limit: &Limit) -> [String; 3] {
    let per = limit.per.map(format::period).unwrap_or_default();
    [limit.on.clone(), limit.measure.name().to_owned(), per]
}
