//! `/v1/traffic`: this process's recent audit records and request counts, kept in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};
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
use crate::access::actor::RoleScope;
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
    /// The totals at the start of each step. Equal ones that follow each other are shared.
    totals: Mutex<VecDeque<Arc<Totals>>>,
}

/// By role.
type Totals = BTreeMap<String, TrafficCounts>;

#[derive(Clone, Copy, Default, PartialEq)]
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
    /// Differs after a restart, when `next` counts from the start again.
    process: &'a str,
}

/// The fields of a record that decide who may see it, and where it counts.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RecordKeys {
    id: Option<String>,
    role: Option<String>,
    host: Option<String>,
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
        self.totals.lock().push_back(Arc::default());
        loop {
            tokio::time::sleep(STEP).await;
            let mut totals = self.totals.lock();
            if totals.len() == STEPS {
                totals.pop_front();
            }
            let now = read_totals(metrics);
            let same = totals.back().filter(|last| ***last == now).cloned();
            totals.push_back(same.unwrap_or_else(|| now.into()));
        }
    }
}

pub async fn records(
    State(admin): AdminState,
    operator: Operator,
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
    let missed = new - items.len() as u64;
    if let roles @ RoleScope::Only(_) = operator.visible_roles() {
        // A `response` record names no role, only its request.
        let own = lines
            .newest_first()
            .map(RecordKeys::of)
            .filter(|it| it.is_within(&roles));
        let ids = HashSet::<_>::from_iter(own.filter_map(|keys| keys.id));
        items.retain(|item: &&RawValue| {
            let keys = RecordKeys::of(item.get().as_bytes());
            keys.is_within(&roles) || keys.id.is_some_and(|id| ids.contains(&id))
        });
    }
    let records = TrafficPage {
        missed,
        next: lines.last,
        process: admin.gateway.store.owner(),
        items,
    };
    Ok(Json(records).into_response())
}

pub async fn summary(State(admin): AdminState, operator: Operator) -> Json<Value> {
    let roles = operator.visible_roles();
    let starts = admin.traffic.totals.lock().clone();
    let starts = Vec::from_iter(starts.iter().map(|it| TrafficCounts::sum(it, &roles)));
    let now = TrafficCounts::sum(&read_totals(&admin.gateway.metrics), &roles);
    let steps = || starts.iter().zip(starts.iter().skip(1).chain([&now]));
    let allowed = steps().map(|(start, end)| end.allowed.saturating_sub(start.allowed));
    let refused = steps().map(|(start, end)| end.refused.saturating_sub(start.refused));
    Json(json!({
        "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        "step_seconds": STEP.as_secs(),
        "allowed": allowed.collect::<Vec<_>>(),
        "refused": refused.collect::<Vec<_>>(),
        "refused_hosts": refused_hosts(&admin.traffic, &roles),
    }))
}

fn refused_hosts(traffic: &Traffic, roles: &RoleScope) -> Vec<Value> {
    let lines = traffic.refusals.lock().snapshot();
    let mut counts = BTreeMap::<String, u64>::new();
    let visible = lines
        .newest_first()
        .map(RecordKeys::of)
        .filter(|it| it.is_within(roles));
    for host in visible.filter_map(|keys| keys.host) {
        *counts.entry(host).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    (counts.into_iter().take(TOP_HOSTS))
        .map(|(host, count)| json!({ "host": host, "count": count }))
        .collect()
}

impl RecordKeys {
    fn of(line: &[u8]) -> Self {
        serde_json::from_slice(line).unwrap_or_default()
    }

    fn is_within(&self, roles: &RoleScope) -> bool {
        roles.covers(self.role.as_deref().unwrap_or_default())
    }
}

impl TrafficCounts {
    fn sum(totals: &Totals, roles: &RoleScope) -> Self {
        let own = totals.iter().filter(|(role, _)| roles.covers(role));
        own.fold(Self::default(), |sum, (_, one)| Self {
            allowed: sum.allowed + one.allowed,
            refused: sum.refused + one.refused,
        })
    }
}

fn read_totals(metrics: &Metrics) -> Totals {
    let (mut totals, families) = (Totals::new(), metrics.requests.collect());
    for series in families.iter().flat_map(|family| family.get_metric()) {
        let label = |name| {
            series
                .get_label()
                .iter()
                .find(|it| it.name() == name)
                .map_or("", |it| it.value())
        };
        let counts = totals.entry(label("role").into()).or_default();
        // Every refusal has a code, whether or not a rule gave it.
        let count = match label("code") {
            "" => &mut counts.allowed,
            _ => &mut counts.refused,
        };
        *count += series.get_counter().get_value() as u64;
    }
    totals
}
