//! Sends one signal's batches, and acts on the collector's answers as the OTLP specification says.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request};
use prometheus::IntCounter;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::settings::{Encoding, ExporterSettings, ResourceAttributes};
use super::{Signal, protobuf};
use crate::common::text::{printable, truncate};
use crate::net::upstream::{ApiClient, Dialer, UpstreamSettings};

/// The pause after each failed attempt, unless the collector asks for a longer one.
const BACKOFF: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::ZERO,
];
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const AGENT: &str = concat!("keystile/", env!("CARGO_PKG_VERSION"));

pub(super) struct BatchSender {
    pub dropped: IntCounter,
    api: ApiClient,
    settings: ExporterSettings,
    resource: Value,
    /// A `Retry-After` holds for the next batch too.
    not_before: Instant,
    /// The order of magnitude of `dropped` at the last warning.
    warned_at: Option<Option<u32>>,
}

impl BatchSender {
    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    pub fn new(
        settings: ExporterSettings,
        resource: &ResourceAttributes,
        dialer: &Arc<Dialer>,
        dropped: IntCounter,
    ) -> anyhow::Result<Self> {
        let origin = ApiClient::origin_of(&settings.url)?;
        let upstream = UpstreamSettings {
            address: Some((origin.host.clone(), origin.port)),
            roots: settings.roots.clone(),
            client: settings.client.clone(),
            ..UpstreamSettings::default()
        };
        let api = ApiClient::with_settings(dialer.clone(), origin, upstream);
        let attribute = |(key, text)| json!({ "key": key, "value": { "stringValue": text } });
        Ok(Self {
            dropped,
            api: api.with_timeout(settings.timeout),
            settings,
            resource: json!({ "attributes": Vec::from_iter(resource.iter().map(attribute)) }),
            not_before: Instant::now(),
            warned_at: None,
        })
    }

    pub async fn send(&mut self, items: Vec<Value>) {
        let count = items.len() as u64;
        let body = self.body(items);
        let mut why = String::new();
        for backoff in BACKOFF {
            sleep_until(self.not_before).await;
            let mut pause = backoff.mul_f64(0.75 + fastrand::f64() / 2.0);
            match self.api.call(self.request(body.clone())).await {
                Ok(response) if response.status().is_success() => {
                    return self.note_partial_success(response.body(), count);
                }
                Ok(response) => {
                    why = response.status().to_string();
                    if !matches!(response.status().as_u16(), 429 | 502..=504) {
                        break;
                    }
                    let asked = retry_after(response.headers(), SystemTime::now());
                    pause = pause.max(asked.unwrap_or_default());
                }
                Err(error) => why = error.to_string(),
            }
            self.not_before = Instant::now() + pause;
        }
        self.count_dropped(count, &why);
    }

    fn body(&self, items: Vec<Value>) -> Bytes {
        let [resources, scopes, list] = match self.settings.signal {
            Signal::Logs => ["resourceLogs", "scopeLogs", "logRecords"],
            Signal::Traces => ["resourceSpans", "scopeSpans", "spans"],
        };
        let scope = json!({ "name": "keystile", "version": env!("CARGO_PKG_VERSION") });
        let request = json!({ resources: [{
            "resource": self.resource,
            scopes: [{ "scope": scope, list: items }],
        }] });
        let plain = match self.settings.encoding {
            Encoding::Json => request.to_string().into_bytes(),
            Encoding::Protobuf => protobuf::encode_request(&request),
        };
        if !self.settings.gzip {
            return plain.into();
        }
        // Writing to memory cannot fail.
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let _ = encoder.write_all(&plain);
        encoder.finish().unwrap_or_default().into()
    }

    fn request(&self, body: Bytes) -> Request<Bytes> {
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.settings.url.clone();
        let headers = request.headers_mut();
        headers.clone_from(&self.settings.headers);
        (headers.entry(USER_AGENT)).or_insert(HeaderValue::from_static(AGENT));
        let media_type = match self.settings.encoding {
            Encoding::Json => "application/json",
            Encoding::Protobuf => "application/x-protobuf",
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
        if self.settings.gzip {
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        request
    }

    /// Rejected items are never sent again. A message without any is the collector's warning.
    fn note_partial_success(&mut self, response: &[u8], sent: u64) {
        let key = match self.settings.signal {
            Signal::Logs => "rejectedLogRecords",
            Signal::Traces => "rejectedSpans",
        };
        let partial = match self.settings.encoding {
            Encoding::Protobuf => protobuf::decode_partial_success(response, key),
            Encoding::Json => (serde_json::from_slice::<Value>(response).ok())
                .and_then(|response| response.get("partialSuccess").cloned()),
        };
        let field = |name: &str| partial.as_ref()?.get(name);
        let rejected = field(key).and_then(|it| it.as_u64().or_else(|| it.as_str()?.parse().ok()));
        let message = field("errorMessage").and_then(Value::as_str);
        let (rejected, message) = (rejected.unwrap_or(0), message.unwrap_or_default());
        if rejected > 0 || !message.is_empty() {
            let why = match repeats_a_header(message, &self.settings.headers) {
                true => "its message repeats a header's value".to_owned(),
                false => format!("\"{}\"", printable(truncate(message, 200))),
            };
            self.count_dropped(rejected.min(sent), &format!("partial success, {why}"));
        }
    }

    /// Warns each time the total grows tenfold, and not for every batch.
    fn count_dropped(&mut self, count: u64, why: &str) {
        self.dropped.inc_by(count);
        let magnitude = self.dropped.get().checked_ilog10();
        if self.warned_at.replace(magnitude) != Some(magnitude) {
            let signal = self.settings.signal.name();
            match count {
                0 => tracing::warn!("the OTLP collector took {signal} with a warning: {why}"),
                _ => tracing::warn!("the OTLP collector did not take {signal}: {why}"),
            }
        }
    }
}

/// Seconds or a date (RFC 9110 §10.2.3).
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let pause = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => (httpdate::parse_http_date(text).ok()?.duration_since(now)).ok()?,
    };
    Some(pause.min(MAX_RETRY_AFTER))
}

/// Any eight bytes of a value count, since a collector may quote only part of a key.
fn repeats_a_header(message: &str, headers: &HeaderMap) -> bool {
    let shown = truncate(message, 256).as_bytes();
    let values = headers.values().filter(|value| !value.is_empty());
    (values.flat_map(|value| value.as_bytes().windows(value.len().min(8))))
        .any(|part| memchr::memmem::find(shown, part).is_some())
}
