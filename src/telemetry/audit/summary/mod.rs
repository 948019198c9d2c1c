//! The totals for `audit report` and the console. Sandboxes choose many of the keys, so every table
//! is capped.

mod outliers;

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::common::text::truncate;
use crate::telemetry::audit::reader::ParsedRecord;
pub use outliers::OutlierTable;

pub type JsonRow = serde_json::Map<String, Value>;

pub const MAX_ROWS: usize = 10_000;
const MAX_KEY: usize = 512;
/// Spend is summed in integer billionths, so that the order of the logs cannot change a total.
const SPEND_SCALE: f64 = 1e9;

#[rustfmt::skip]
pub const COUNT_COLUMNS: [&str; 13] = [
    "requests", "allowed", "observed", "refused", "failed", "bytes_up", "bytes_down", "masked",
    "tokens", "spend", "starts", "connections", "bytes_sent",
];

#[rustfmt::skip]
pub const DECISION_COLUMNS: [&str; 10] = [
    "time", "action", "operator", "approval", "sandbox", "rule", "method", "host", "path", "reason",
];

/// The events that describe outbound requests.
const OUTBOUND_EVENTS: &[&str] = &["request", "response", "refusals"];

type Names = &'static [&'static str];

pub struct AuditSummary {
    pub total: AuditCounts,
    pub tables: [SummaryTable; 8],
    /// The latest decisions on approvals.
    pub decisions: VecDeque<JsonRow>,
    dropped_decisions: u64,
    outliers: outliers::Outliers,
    period: Option<(OffsetDateTime, OffsetDateTime)>,
}

pub struct SummaryTable {
    pub name: &'static str,
    pub keys: Names,
    /// The counts that the table format shows. Rows are sorted by the first.
    pub shown: Names,
    events: Names,
    /// Whether a record of one of `events` belongs in this table.
    accepts: fn(&ParsedRecord, &AuditCounts) -> bool,
    rows: BTreeMap<Vec<Option<String>>, AuditCounts>,
    /// The sum of the records whose key was new after the table had filled up.
    others: Option<AuditCounts>,
}

/// In the order of `COUNT_COLUMNS`.
#[derive(Clone, Copy, Default)]
pub struct AuditCounts([u64; COUNT_COLUMNS.len()]);

impl AuditSummary {
    pub fn new() -> Self {
        const TRAFFIC: &[&str] = &[
            "requests",
            "allowed",
            "observed",
            "refused",
            "failed",
            "bytes_up",
            "bytes_down",
        ];
        const USE: &[&str] = &["requests", "failed", "bytes_up", "bytes_down", "bytes_sent"];
        const SPEND: &[&str] = &["spend", "tokens", "requests"];
        const PROGRAMS: &[&str] = &["requests", "refused", "starts"];
        const INBOUND: &[&str] = &["connections", "refused", "failed", "bytes_up", "bytes_down"];
        let table = SummaryTable::new;
        let tables = [
            table("sandboxes", &["sandbox", "sandbox_id", "role"], TRAFFIC),
            table("services", &["service"], TRAFFIC),
            table("secrets", &["secret", "service"], &["requests", "masked"])
                .filter(|record, _| record.secret.is_some()),
            table("hosts", &["sandbox", "host", "service", "secret"], USE)
                .filter(|record, _| record.was_forwarded()),
            table("spend", &["sandbox", "service"], SPEND)
                .filter(|_, counts| counts.get("tokens") > 0 || counts.get("spend") > 0),
            table(
                "refusals",
                &["code", "sandbox", "host", "rule"],
                &["refused"],
            )
            .filter(|_, counts| counts.get("refused") > 0),
            table("programs", &["sandbox", "program"], PROGRAMS)
                .events(&["request", "program"])
                .filter(|record, _| record.event == "program" || record.program.is_some()),
            table("published", &["sandbox", "host_port", "port"], INBOUND).events(&["inbound"]),
        ];
        Self {
            total: AuditCounts::default(),
            tables,
            decisions: VecDeque::new(),
            dropped_decisions: 0,
            outliers: Default::default(),
            period: None,
        }
    }

    pub fn add(&mut self, record: &ParsedRecord) {
        match (record.event.as_str(), record.action.as_deref()) {
            ("approval", Some("approved" | "rejected" | "expired")) => self.add_decision(record),
            (event @ ("request" | "response" | "refusals" | "program" | "inbound"), _) => {
                if event == "request" {
                    self.outliers.add(record);
                }
                let counts = AuditCounts::of(record);
                self.total.add(&match event {
                    "program" | "inbound" => counts.only(&["starts", "connections"]),
                    _ => counts,
                });
                (self.tables.iter_mut()).for_each(|table| table.add(record, &counts));
            }
            _ => return,
        }
        if let Some(time) = record.time {
            let (first, last) = self.period.unwrap_or((time, time));
            self.period = Some((first.min(time), last.max(time)));
        }
    }

    pub fn outliers(&self) -> [OutlierTable; 3] {
        self.outliers.tables()
    }

    /// The names of the tables that leave something out.
    pub fn capped(&self) -> Vec<&'static str> {
        let tables = self.tables.iter().filter(|table| table.others.is_some());
        let approvals = (self.dropped_decisions > 0).then_some("approvals");
        let outliers = ["senders", "unusual", "new_hosts"]
            .into_iter()
            .filter(|_| self.outliers.is_capped);
        tables
            .map(|table| table.name)
            .chain(approvals)
            .chain(outliers)
            .collect()
    }

    /// With at most `max_rows` in each table.
    pub fn to_json(&self, max_rows: usize) -> JsonRow {
        let (first, last) = self.period().unzip();
        let mut report = JsonRow::new();
        let mut put = |name: &str, value| report.insert(name.to_owned(), value);
        put("first", json!(first));
        put("last", json!(last));
        put("total", self.total.row().into());
        let tables = self.tables.iter().map(|table| (table.name, table.rows()));
        let approvals = ("approvals", self.decisions.iter().cloned().collect());
        for (name, rows) in tables
            .chain([approvals])
            .chain(self.outliers().map(|it| (it.name, it.rows)))
        {
            put(name, rows.into_iter().take(max_rows).collect());
        }
        put("capped", json!(self.capped()));
        report
    }

    /// The times of the first and the last counted record.
    pub fn period(&self) -> Option<(String, String)> {
        let (first, last) = self.period?;
        first.format(&Rfc3339).ok().zip(last.format(&Rfc3339).ok())
    }

    fn add_decision(&mut self, record: &ParsedRecord) {
        let fields: JsonRow = serde_json::from_slice(&record.line).unwrap_or_default();
        let field = |name: &str| {
            let text = fields.get(name).and_then(Value::as_str);
            let text = text.map(|text| truncate(text, MAX_KEY));
            (name.to_owned(), json!(text))
        };
        self.decisions
            .push_back(DECISION_COLUMNS.into_iter().map(field).collect());
        if self.decisions.len() > MAX_ROWS {
            self.decisions.pop_front();
            self.dropped_decisions += 1;
        }
    }
}

impl SummaryTable {
    fn new(name: &'static str, keys: Names, shown: Names) -> Self {
        Self {
            name,
            keys,
            shown,
            events: OUTBOUND_EVENTS,
            accepts: |_, _| true,
            rows: BTreeMap::new(),
            others: None,
        }
    }

    fn events(self, events: Names) -> Self {
        Self { events, ..self }
    }

    fn filter(self, accepts: fn(&ParsedRecord, &AuditCounts) -> bool) -> Self {
        Self { accepts, ..self }
    }

    fn add(&mut self, record: &ParsedRecord, counts: &AuditCounts) {
        if !self.events.contains(&record.event.as_str()) || !(self.accepts)(record, counts) {
            return;
        }
        let key: Vec<_> = self.keys.iter().map(|name| key(record, name)).collect();
        match self.rows.len() < MAX_ROWS || self.rows.contains_key(&key) {
            true => self.rows.entry(key).or_default().add(counts),
            false => self.others.get_or_insert_default().add(counts),
        }
    }

    /// The largest first, and `(others)` last.
    pub fn rows(&self) -> Vec<JsonRow> {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_cached_key(|(_, counts)| {
            let shown = self.shown.iter().map(|name| counts.get(name));
            std::cmp::Reverse(shown.collect::<Vec<_>>())
        });
        let others = vec![Some("(others)".to_owned()); self.keys.len()];
        rows.extend(self.others.as_ref().map(|counts| (&others, counts)));
        let row = |(key, counts): (&Vec<Option<String>>, &AuditCounts)| {
            let keys = self.keys.iter().zip(key);
            let keys = keys.map(|(name, value)| (name.to_string(), json!(value)));
            keys.chain(counts.row()).collect()
        };
        rows.into_iter().map(row).collect()
    }
}

fn key(record: &ParsedRecord, name: &str) -> Option<String> {
    let value = match name {
        "sandbox" => &record.sandbox,
        "sandbox_id" => &record.sandbox_id,
        "role" => &record.role,
        "service" => &record.service,
        "secret" => &record.secret,
        "rule" => &record.rule,
        "host" => &record.origin(),
        "program" if record.event == "program" => &record.path,
        "program" => &record.program,
        "port" => &record.port.map(|port| port.to_string()),
        "host_port" => &record.host_port.map(|port| port.to_string()),
        "code" if record.event == "refusals" => &Some("(not listed)".to_owned()),
        "code" => &record.code,
        _ => &None,
    };
    Some(truncate(value.as_deref()?, MAX_KEY).to_owned())
}

impl AuditCounts {
    fn of(record: &ParsedRecord) -> Self {
        let (forwarded, refused) = match record.event.as_str() {
            "request" if record.was_forwarded() => (1, 0),
            "request" => (0, 1),
            "refusals" => (0, record.count),
            "inbound" => return Self::of_inbound(record),
            "program" => return Self::from_counts(&[("starts", record.count)]),
            // A response whose request is not in these logs still adds its bytes and spend.
            _ => (0, 0),
        };
        let observed = forwarded * u64::from(record.verdict.as_deref() == Some("observe"));
        let failed = (record.error()).is_some_and(|code| code != "client_closed");
        let end = record.response.as_deref().unwrap_or(record);
        Self([
            forwarded + refused,
            forwarded - observed,
            observed,
            refused,
            failed.into(),
            end.bytes_up.unwrap_or(0),
            end.bytes_down.unwrap_or(0),
            end.masked.unwrap_or(0),
            end.tokens.unwrap_or(0),
            (end.spend.unwrap_or(0.0) * SPEND_SCALE).round() as u64,
            0,
            0,
            record.bytes_sent(),
        ])
    }

    fn of_inbound(record: &ParsedRecord) -> Self {
        let is = |action| record.action.as_deref() == Some(action);
        let failed = is("closed") && record.code.as_deref() == Some("upstream_failed");
        Self::from_counts(&[
            ("connections", (!is("closed")).into()),
            ("refused", is("refused").into()),
            ("failed", failed.into()),
            ("bytes_up", record.bytes_up.unwrap_or(0)),
            ("bytes_down", record.bytes_down.unwrap_or(0)),
        ])
    }

    fn from_counts(counts: &[(&str, u64)]) -> Self {
        let count = |name| counts.iter().find(|(own, _)| *own == name);
        Self(COUNT_COLUMNS.map(|name| count(name).map_or(0, |&(_, count)| count)))
    }

    fn only(&self, names: &[&str]) -> Self {
        Self(COUNT_COLUMNS.map(|name| u64::from(names.contains(&name)) * self.get(name)))
    }

    fn add(&mut self, other: &Self) {
        for (sum, more) in self.0.iter_mut().zip(other.0) {
            *sum = sum.saturating_add(more);
        }
    }

    fn get(&self, name: &str) -> u64 {
        let mut counts = COUNT_COLUMNS.into_iter().zip(self.0);
        let found = counts.find(|(own, _)| *own == name);
        found.map_or(0, |(_, count)| count)
    }

    pub fn row(&self) -> JsonRow {
        let field = |(name, count): (&str, u64)| match name {
            "spend" => (name.to_owned(), json!(count as f64 / SPEND_SCALE)),
            _ => (name.to_owned(), json!(count)),
        };
        COUNT_COLUMNS.into_iter().zip(self.0).map(field).collect()
    }
}
