//! Audit records as OTLP's log records and spans, in its JSON encoding.

use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use prometheus::IntCounter;
use serde_json::{Map, Value, json};

const MAX_OPEN: usize = 20_000;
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

pub type JsonRecord = Map<String, Value>;

/// Forwarded requests that wait for their `response` record to become a span.
#[derive(Default)]
pub struct OpenSpans(HashMap<String, JsonRecord>);

impl OpenSpans {
    /// The span that this record ends, if any.
    pub fn add(&mut self, record: JsonRecord, dropped: &IntCounter) -> Option<Value> {
        let id = str_field(&record, "id").to_owned();
        let is_forwarded = match str_field(&record, "verdict") {
            "allow" | "observe" => true,
            // One that is pending, rejected or abandoned has a code.
            "ask" => str_field(&record, "code").is_empty(),
            _ => false,
        };
        match str_field(&record, "event") {
            "request" if is_forwarded => {
                if self.0.len() >= MAX_OPEN {
                    dropped.inc_by(self.drop_older_half() as u64);
                }
                self.0.insert(id, record);
                None
            }
            "request" => Some(span(&id, nanos(&record), &record)),
            "response" => {
                let mut whole = self.0.remove(&id)?;
                let start = nanos(&whole);
                whole.extend(record.into_iter().filter(|(_, value)| !value.is_null()));
                Some(span(&id, start, &whole))
            }
            _ => None,
        }
    }

    /// A request whose `response` record found the queue full would otherwise stay for ever.
    fn drop_older_half(&mut self) -> usize {
        let mut times = Vec::from_iter(self.0.values().map(nanos));
        let before = times.len();
        let median = *times.select_nth_unstable(before / 2).1;
        self.0.retain(|_, record| nanos(record) > median);
        before - self.0.len()
    }
}

/// The body is the line itself, so that a collector's copy can be verified.
pub fn log_record(record: &JsonRecord, line: &[u8]) -> Value {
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
