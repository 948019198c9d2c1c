//! A record as it is read back: the fields that reports use, of any kind of event.

use serde::{Deserialize, Deserializer};
use serde_json::error::Category;
use serde_json::{Map, Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::common::Labels;

/// The events whose fields must have the types below. Any other may use the names as it likes.
const KNOWN_EVENTS: [&str; 6] = [
    "request", "response", "refusals", "approval", "inbound", "program",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ParsedRecord {
    v: u64,
    pub event: String,
    #[serde(deserialize_with = "instant")]
    pub time: Option<OffsetDateTime>,
    pub id: Option<String>,
    pub sandbox: Option<String>,
    pub sandbox_id: Option<String>,
    pub role: Option<String>,
    pub parent_id: Option<String>,
    pub claimed_id: Option<String>,
    /// Set on a request that the gateway sent by itself.
    pub push_id: Option<String>,
    pub bytes_head: Option<u64>,
    pub labels: Labels,
    pub client: Option<String>,
    pub service: Option<String>,
    pub method: Option<String>,
    pub scheme: Option<String>,
    pub host: Option<String>,
    pub port: Option<u16>,
    pub path: Option<String>,
    pub verdict: Option<String>,
    pub rule: Option<String>,
    pub code: Option<String>,
    pub secret: Option<String>,
    pub program: Option<String>,
    /// The host side of a published port.
    pub host_port: Option<u16>,
    pub status: Option<u16>,
    pub bytes_up: Option<u64>,
    pub bytes_down: Option<u64>,
    pub duration_ms: Option<u64>,
    pub masked: Option<u64>,
    pub unsearched: Option<bool>,
    pub tokens: Option<u64>,
    pub spend: Option<f64>,
    /// The number of suppressed refusals, or of a program's starts.
    pub count: u64,
    pub action: Option<String>,
    /// The raw line.
    #[serde(skip)]
    pub line: Vec<u8>,
    /// A request's closing record, if the logs have it.
    #[serde(skip)]
    pub response: Option<Box<ParsedRecord>>,
}

#[derive(Deserialize)]
struct RecordHeader {
    v: u64,
    event: String,
    #[serde(deserialize_with = "instant")]
    time: Option<OffsetDateTime>,
}

impl ParsedRecord {
    pub fn parse(line: &[u8]) -> Result<Self, &'static str> {
        const FOREIGN: &str = "it is not an audit record";
        if !line.starts_with(b"{") {
            return Err(FOREIGN);
        }
        let mut record = match serde_json::from_slice::<Self>(line) {
            Ok(record) => record,
            Err(error) if error.classify() == Category::Eof => return Err("it is cut short"),
            Err(_) => match serde_json::from_slice(line) {
                Ok(RecordHeader { v, event, time }) if !KNOWN_EVENTS.contains(&event.as_str()) => {
                    Self {
                        v,
                        event,
                        time,
                        ..Self::default()
                    }
                }
                _ => return Err(FOREIGN),
            },
        };
        if record.v == 0 || record.event.is_empty() || record.time.is_none() {
            return Err(FOREIGN);
        }
        if record.v != 1 {
            return Err("it needs a newer Keystile");
        }
        record.line = line.to_vec();
        Ok(record)
    }

    /// Whether this is a request that the gateway forwarded.
    pub fn was_forwarded(&self) -> bool {
        self.event == "request" && self.code.is_none() && self.verdict.as_deref() != Some("deny")
    }

    /// All that a request carried out: its URL, headers and body.
    pub fn bytes_sent(&self) -> u64 {
        let body = self.response.as_deref().unwrap_or(self).bytes_up;
        body.unwrap_or(0)
            .saturating_add(self.bytes_head.unwrap_or(0))
    }

    /// All of the record's own fields, and for a request those of its response.
    pub fn row(&self) -> Map<String, Value> {
        let mut row: Map<_, _> = serde_json::from_slice(&self.line).unwrap_or_default();
        if self.event == "request" {
            let none = Self::default();
            let end = self.response.as_deref().unwrap_or(&none);
            let fields = [
                ("status", json!(end.status)),
                ("bytes_up", json!(end.bytes_up)),
                ("bytes_down", json!(end.bytes_down)),
                ("duration_ms", json!(end.duration_ms)),
                ("masked", json!(end.masked)),
                ("tokens", json!(end.tokens)),
                ("spend", json!(end.spend)),
                ("error", json!(end.code)),
            ];
            row.extend(fields.map(|(name, value)| (name.to_owned(), value)));
            row.extend(
                end.unsearched
                    .map(|it| ("unsearched".to_owned(), json!(it))),
            );
        } else if self.event == "refusals" {
            row.insert("sandbox".into(), json!(self.sandbox));
        }
        row
    }

    /// The error code of a forwarded exchange that failed.
    pub fn error(&self) -> Option<&str> {
        self.response.as_ref()?.code.as_deref()
    }

    /// The origin, in the syntax of a service's `hosts`.
    pub fn origin(&self) -> Option<String> {
        let host = match self.host.as_deref()? {
            host if host.contains(':') => format!("[{host}]"),
            host => host.to_owned(),
        };
        Some(match (self.scheme.as_deref(), self.port) {
            (Some("https"), Some(443)) | (_, None) => host,
            (Some("http"), Some(80)) => format!("http://{host}"),
            (Some("http"), Some(port)) => format!("http://{host}:{port}"),
            (_, Some(port)) => format!("{host}:{port}"),
        })
    }
}

fn instant<'de, D: Deserializer<'de>>(input: D) -> Result<Option<OffsetDateTime>, D::Error> {
    Ok(OffsetDateTime::parse(&String::deserialize(input)?, &Rfc3339).ok())
}
