//! `/v1/traffic`: this process's recent audit records and request counts, kept in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use memchr::memmem::Finder;
use parking_lot::Mutex;
use prometheus::core::Collector;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::log_ring::LogRing;
use crate::app::admin::operators::Operator;
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

const STEP: Duration = Duration::from_secs(5);
/// An hour's worth.
const STEPS: usize = 720;
const TOP_HOSTS: usize = 10;

#[derive(Default)]
pub struct Traffic {
    records: Mutex<LogRing>,
    /// Kept separately, so that allowed traffic does not push refusals out.
    refusals: Mutex<LogRing>,
    /// The totals at the start of each step.
    totals: Mutex<VecDeque<TrafficCounts>>,
}

#[derive(Clone, Copy, Default)]
struct TrafficCounts {
    allowed: u64,
    refused: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrafficCursor {
    #[serde(default)]
    after: u64,
}

#[derive(Serialize)]
struct TrafficPage<'a> {
    items: Vec<&'a RawValue>,
    next: u64,
    missed: u64,
}

#[derive(Deserialize)]
struct RefusedHost {
    host: String,
}

impl Traffic {
    pub fn subscribe(log: &audit::AuditLog) -> Arc<Self> {
        let traffic = Arc::new(Self::default());
        // A sandbox cannot forge this, since quotes in its text are escaped.
        let refusal = Finder::new(r#""verdict":"deny""#);
        let kept = traffic.clone();
        log.tap(move |line| {
            kept.records.lock().push(line);
            if refusal.find(line).is_some() {
                kept.refusals.lock().push(line);
            }
        });
        traffic
    }

    /// Counts come from the metrics, which also have the refusals that the log does not list.
    pub async fn sample_totals(&self, metrics: &Metrics) -> Infallible {
        self.totals.lock().push_back(TrafficCounts::default());
        loop {
            tokio::time::sleep(STEP).await;
            let mut totals = self.totals.lock();
            if totals.len() == STEPS {
                totals.pop_front();
            }
            totals.push_back(TrafficCounts::from_metrics(metrics));
        }
    }
}

pub async fn records(
    State(admin): AdminState,
    _: Operator,
    cursor: Result<Query<TrafficCursor>, QueryRejection>,
) -> ApiResult<Response> {
    let after = cursor?.after;
    let lines = admin.traffic.records.lock().snapshot();
    // A cursor past the last line was issued before a restart.
    let new = lines.last.checked_sub(after).unwrap_or(lines.last);
    let mut items: Vec<_> = (lines.newest_first().zip(0..new))
        .filter_map(|(line, _)| serde_json::from_slice(line).ok())
        .collect();
    items.reverse();
    let records = TrafficPage {
        missed: new - items.len() as u64,
        next: lines.last,
        items,
    };
    Ok(Json(records).into_response())
}

pub async fn summary(State(admin): AdminState, _: Operator) -> Json<Value> {
    let starts = admin.traffic.totals.lock().clone();
    let now = TrafficCounts::from_metrics(&admin.gateway.metrics);
    let steps = || starts.iter().zip(starts.iter().skip(1).chain([&now]));
    let allowed = steps().map(|(start, end)| end.allowed.saturating_sub(start.allowed));
    let refused = steps().map(|(start, end)| end.refused.saturating_sub(start.refused));
    Json(json!({
        "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        "step_seconds": STEP.as_secs(),
        "allowed": allowed.collect::<Vec<_>>(),
        "refused": refused.collect::<Vec<_>>(),
        "refused_hosts": refused_hosts(&admin.traffic),
    }))
}

fn refused_hosts(traffic: &Traffic) -> Vec<Value> {
    let lines = traffic.refusals.lock().snapshot();
    let mut counts = BTreeMap::<String, u64>::new();
    for line in lines.newest_first() {
        if let Ok(RefusedHost { host }) = serde_json::from_slice(line) {
            *counts.entry(host).or_default() += 1;
        }
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    (counts.into_iter().take(TOP_HOSTS))
        .map(|(host, count)| json!({ "host": host, "count": count }))
        .collect()
}

impl TrafficCounts {
    fn from_metrics(metrics: &Metrics) -> Self {
        let mut counts = Self::default();
        let families = metrics.requests.collect();
        for series in families.iter().flat_map(|family| family.get_metric()) {
            let mut labels = series.get_label().iter();
            // Every refusal has a code, whether or not a rule gave it.
            let refused = labels.any(|label| label.name() == "code" && !label.value().is_empty());
            let count = match refused {
                true => &mut counts.refused,
                false => &mut counts.allowed,
            };
            *count += series.get_counter().get_value() as u64;
        }
        counts
    }
}
