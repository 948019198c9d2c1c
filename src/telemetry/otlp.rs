//! Exports audit records to an OpenTelemetry collector, as logs and spans in OTLP/HTTP JSON.
//!
//! The audit log is authoritative. The export drops what it cannot deliver, and counts it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use prometheus::IntCounter;
use rustls::pki_types::CertificateDer;
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::common::runtime::tasks;
use crate::net::upstream::{ApiClient, Dialer};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

const MAX_QUEUED: usize = 8192;
const MAX_BATCH: usize = 256;
/// Requests that wait for their `response` record to become a span.
const MAX_OPEN: usize = 20_000;
const BATCH_DELAY: Duration = Duration::from_millis(200);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Span attributes that have a name in OpenTelemetry's conventions.
const CONVENTIONS: [(&str, &str); 7] = [
    ("method", "http.request.method"),
    ("status", "http.response.status_code"),
    ("scheme", "url.scheme"),
    ("path", "url.path"),
    ("host", "server.address"),
    ("port", "server.port"),
    ("program", "process.executable.path"),
];

type JsonRecord = Map<String, Value>;

pub struct OtlpCollector {
    pub url: Uri,
    pub headers: HeaderMap,
    pub roots: Vec<CertificateDer<'static>>,
}

pub struct OtlpExport {
    closing: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

struct OtlpExportTask {
    api: ApiClient,
    base: String,
    headers: HeaderMap,
    dropped_logs: IntCounter,
    dropped_spans: IntCounter,
    open: HashMap<String, JsonRecord>,
}

impl OtlpExport {
    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    pub fn start(
        collector: OtlpCollector,
        dialer: Arc<Dialer>,
        log: &audit::AuditLog,
        metrics: &Metrics,
    ) -> anyhow::Result<Self> {
        let help = "Records and spans that did not reach the OTLP collector";
        let dropped = metrics.counters("otlp_dropped_total", help, &["signal"])?;
        let mut headers = collector.headers;
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let exporter = OtlpExportTask {
            api: ApiClient::new(dialer, &collector.url, collector.roots)?,
            base: collector.url.path().trim_end_matches('/').into(),
            headers,
            dropped_logs: dropped.with_label_values(&["logs"]),
            dropped_spans: dropped.with_label_values(&["traces"]),
            open: HashMap::new(),
        };
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        let dropped = exporter.dropped_logs.clone();
        log.tap(move |line| match queue.try_reserve() {
            Ok(permit) => permit.send(line.to_vec()),
            Err(_) => dropped.inc(),
        });
        let (closing, closed) = oneshot::channel();
        let task = tasks::spawn("OTLP export", exporter.run(queued, closed));
        Ok(Self { closing, task })
    }

    /// Waits briefly for queued records to be sent.
    pub async fn close(self) {
        drop(self.closing);
        let _ = timeout(SHUTDOWN_TIMEOUT, self.task).await;
    }
}

impl OtlpExportTask {
    async fn run(mut self, mut queued: mpsc::Receiver<Vec<u8>>, mut closed: oneshot::Receiver<()>) {
        let mut lines = Vec::new();
        loop {
            tokio::select! {
                count = queued.recv_many(&mut lines, MAX_BATCH) => if count == 0 {
                    return;
                },
                _ = &mut closed, if !queued.is_closed() => queued.close(),
            }
            let (mut logs, mut spans) = (Vec::new(), Vec::new());
            for line in lines.drain(..) {
                if let Ok(record) = serde_json::from_slice::<JsonRecord>(&line) {
                    logs.push(log_record(&record, &line));
                    spans.extend(self.span(record));
                }
                tokio::task::yield_now().await;
            }
            let keys = ["resourceLogs", "scopeLogs", "logRecords"];
            self.send("logs", keys, logs, &self.dropped_logs).await;
            let keys = ["resourceSpans", "scopeSpans", "spans"];
            self.send("traces", keys, spans, &self.dropped_spans).await;
            if queued.len() < MAX_BATCH && !queued.is_closed() {
                sleep(BATCH_DELAY).await;
            }
        }
    }

    /// The span that this record ends, if any.
    fn span(&mut self, record: JsonRecord) -> Option<Value> {
        let id = str_field(&record, "id").to_owned();
        match (str_field(&record, "event"), str_field(&record, "verdict")) {
            ("request", "allow" | "observe") => {
                match self.open.len() < MAX_OPEN {
                    true => drop(self.open.insert(id, record)),
                    false => self.dropped_spans.inc(),
                }
                None
            }
            ("request", _) => Some(span(&id, nanos(&record), &record)),
            ("response", _) => {
                let mut whole = self.open.remove(&id)?;
                let start = nanos(&whole);
                whole.extend(record.into_iter().filter(|(_, value)| !value.is_null()));
                Some(span(&id, start, &whole))
            }
            _ => None,
        }
    }

    async fn send(&self, signal: &str, keys: [&str; 3], items: Vec<Value>, dropped: &IntCounter) {
        let count = items.len() as u64;
        if count == 0 {
            return;
        }
        let [resources, scopes, list] = keys;
        let service = json!([{ "key": "service.name", "value": { "stringValue": "keystile" } }]);
        let scope = json!({ "name": "keystile", "version": env!("CARGO_PKG_VERSION") });
        let body = json!({ resources: [{
            "resource": { "attributes": service },
            scopes: [{ "scope": scope, list: items }],
        }] });
        let body = Bytes::from(body.to_string());
        let mut why = String::new();
        for pause in [0, 1, 4] {
            sleep(Duration::from_secs(pause)).await;
            let mut request = Request::new(body.clone());
            *request.method_mut() = Method::POST;
            let path = format!("{}/v1/{signal}", self.base);
            *request.uri_mut() = path.parse().unwrap_or_default();
            *request.headers_mut() = self.headers.clone();
            let response = self.api.call(request).await;
            match response.map(|response| response.status()) {
                Ok(status) if status.is_success() => return,
                Ok(status) => {
                    why = status.to_string();
                    if !matches!(status.as_u16(), 429 | 502..=504) {
                        break;
                    }
                }
                Err(error) => why = error.to_string(),
            }
        }
        // Warn each time the dropped count grows tenfold, and not for every batch.
        let before = dropped.get().checked_ilog10();
        dropped.inc_by(count);
        if before != dropped.get().checked_ilog10() {
            tracing::warn!("the OTLP collector did not take {signal}: {why}");
        }
    }
}

/// The body is the line itself, so that a collector's copy can be verified.
fn log_record(record: &JsonRecord, line: &[u8]) -> Value {
    let event = str_field(record, "event");
    // A connection to a published port has an id, but no span.
    let id = Some(str_field(record, "id")).filter(|id| id.len() == 32 && event != "inbound");
    let refused = str_field(record, "verdict") == "deny"
        || str_field(record, "action") == "refused" && event == "inbound";
    json!({
        "timeUnixNano": nanos(record).to_string(),
        "severityNumber": if refused { 13 } else { 9 },
        "eventName": format!("keystile.{event}"),
        "body": { "stringValue": String::from_utf8_lossy(line) },
        "attributes": attributes(record),
        "traceId": id.unwrap_or_default(),
        "spanId": id.and_then(|id| id.get(16..)).unwrap_or_default(),
    })
}

fn span(id: &str, start: u128, record: &JsonRecord) -> Value {
    let code = str_field(record, "code");
    let failed = !code.is_empty() && str_field(record, "verdict") != "observe";
    json!({
        "traceId": id,
        "spanId": id.get(16..),
        "name": format!("{} {}", str_field(record, "method"), str_field(record, "service")).trim(),
        "kind": 3,
        "startTimeUnixNano": start.to_string(),
        "endTimeUnixNano": nanos(record).max(start).to_string(),
        "attributes": attributes(record),
        "status": if failed { json!({ "code": 2, "message": code }) } else { json!({}) },
    })
}

fn attributes(record: &JsonRecord) -> Vec<Value> {
    let attribute = |(field, value): (&String, &Value)| {
        let value = match value {
            _ if matches!(field.as_str(), "v" | "time" | "hash") => return None,
            Value::Null => return None,
            Value::String(text) => json!({ "stringValue": text }),
            Value::Bool(flag) => json!({ "boolValue": flag }),
            Value::Number(n) if n.is_i64() => json!({ "intValue": n.to_string() }),
            Value::Number(n) => json!({ "doubleValue": n }),
            other => json!({ "stringValue": other.to_string() }),
        };
        let name = match (str_field(record, "event"), field.as_str()) {
            ("program", "path") => "program",
            (_, name) => name,
        };
        let known = CONVENTIONS.iter().find(|(ours, _)| *ours == name);
        let key = known.map_or_else(|| format!("keystile.{field}"), |(_, key)| (*key).into());
        Some(json!({ "key": key, "value": value }))
    };
    record.iter().filter_map(attribute).collect()
}

fn str_field<'a>(record: &'a JsonRecord, field: &str) -> &'a str {
    (record.get(field).and_then(Value::as_str)).unwrap_or_default()
}

fn nanos(record: &JsonRecord) -> u128 {
    let time = humantime::parse_rfc3339(str_field(record, "time")).unwrap_or(UNIX_EPOCH);
    (time.duration_since(UNIX_EPOCH).unwrap_or_default()).as_nanos()
}
