//! Decides when two requests are the same request. Every part counts except those listed here,
//! which clients change on each retry.

use aws_lc_rs::digest::{Context, SHA256};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::common::Target;
use crate::policy::{ApprovalRequired, Policy};

#[rustfmt::skip]
const INCIDENTAL_HEADERS: &[&str] = &[
    // The connection and the framing.
    "host", "te", "content-length", "accept-encoding", "user-agent", "sec-websocket-key",
    "grpc-timeout",
    // Retries.
    "idempotency-key", "x-idempotency-key", "amz-sdk-invocation-id", "amz-sdk-request",
    "x-stripe-client-telemetry", "x-stainless-retry-count",
    // Dates and signatures.
    "date", "x-amz-date", "x-ms-date", "signature", "signature-input",
    // Traces.
    "traceparent", "tracestate", "baggage", "b3", "x-b3-traceid", "x-b3-spanid",
    "x-b3-parentspanid", "x-b3-sampled", "sentry-trace", "x-datadog-trace-id",
    "x-datadog-parent-id", "x-datadog-tags", "x-datadog-sampling-priority", "x-request-id",
    "x-correlation-id", "x-amzn-trace-id", "x-cloud-trace-context", "x-ms-client-request-id",
];
const INCIDENTAL_PARAMETERS: [&str; 2] = ["X-Amz-Date=", "X-Amz-Signature="];
/// A shorter boundary could be chosen to match, and so to hide, a part's own text.
const MIN_BOUNDARY: usize = 8;
const MAX_ID: usize = 128;

/// Length-prefixed fields, so that no two lists of them give the same bytes.
struct FieldHasher(Context);

impl FieldHasher {
    fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    fn add(&mut self, field: impl AsRef<[u8]>) {
        self.0.update(&field.as_ref().len().to_be_bytes());
        self.0.update(field.as_ref());
    }

    fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

/// Identifies the rule that asks, by name and by pattern, since an edit can reuse a name. Under
/// `unmatched: ask`, each origin counts as a rule.
pub fn scope(policy: &Policy, ask: &ApprovalRequired, target: &Target) -> String {
    let mut hasher = FieldHasher::new();
    match ask.rule().and_then(|name| policy.rule(name)) {
        Some(rule) => {
            hasher.add(&*rule.name);
            hasher.add(rule.request.as_str());
        }
        None => hasher.add(target.origin().to_string()),
    }
    let credential = ask.service().and_then(|it| it.credential.as_ref());
    hasher.add(credential.map_or("", |credential| &credential.label));
    ask.outer_rules().iter().for_each(|rule| hasher.add(rule));
    hasher.finish()
}

pub fn digest(
    sandbox_id: &str,
    scope: &str,
    target: &Target,
    headers: &HeaderMap,
    body: &[u8],
) -> String {
    let mut hasher = FieldHasher::new();
    let is_incidental = |pair: &str| INCIDENTAL_PARAMETERS.iter().any(|it| pair.starts_with(it));
    let pairs = target.query().unwrap_or_default().split('&');
    let query = Vec::from_iter(pairs.filter(|pair| !is_incidental(pair)));
    for field in [
        sandbox_id,
        scope,
        target.method().as_str(),
        &target.origin().to_string(),
        target.path(),
        &query.join("&"),
    ] {
        hasher.add(field);
    }
    let multipart = boundary(headers).and_then(|boundary| Some((boundary, parts(body, boundary)?)));
    let mut fields = Vec::from_iter(headers.iter().filter(|(name, _)| is_significant(name)));
    // Stable, so that a repeated name keeps the order of its values.
    fields.sort_by_key(|(name, _)| name.as_str());
    hasher.add(fields.len().to_be_bytes());
    for (name, value) in fields {
        hasher.add(name);
        match (value.to_str(), &multipart) {
            (Ok(text), Some((boundary, _))) if name == CONTENT_TYPE => {
                hasher.add(text.replace(boundary, ""))
            }
            // Only the access key id of a SigV4 header counts.
            (Ok(text), _) if name == AUTHORIZATION && text.starts_with("AWS4-") => {
                hasher.add(text.split('/').next().unwrap_or(text))
            }
            _ => hasher.add(value),
        }
    }
    let pieces = multipart.map_or_else(|| split_around_ids(body), |(_, parts)| parts);
    pieces.into_iter().for_each(|piece| hasher.add(piece));
    hasher.finish()
}

pub fn is_significant(name: &HeaderName) -> bool {
    !INCIDENTAL_HEADERS.contains(&name.as_str())
}

fn boundary(headers: &HeaderMap) -> Option<&str> {
    let content_type = headers.get(CONTENT_TYPE)?.to_str().ok()?;
    let kind = content_type.strip_prefix("multipart/")?;
    let boundary = kind
        .split(';')
        .find_map(|parameter| parameter.trim().strip_prefix("boundary="))?
        .trim_matches('"');
    (boundary.len() >= MIN_BOUNDARY && kind.matches(boundary).count() == 1).then_some(boundary)
}

/// Splits a multipart body. `None` if the boundary also occurs outside a delimiter.
fn parts<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<&'a [u8]>> {
    let mut parts = Vec::new();
    let mut start = 0;
    for at in memchr::memmem::find_iter(body, boundary) {
        let (before, after) = (body.get(start..at)?, body.get(at + boundary.len()..)?);
        let opens_line = before.ends_with(b"\r\n--") || (start == 0 && before == b"--");
        if !opens_line || !(after.starts_with(b"\r\n") || after.starts_with(b"--")) {
            return None;
        }
        parts.push(before);
        start = at + boundary.len();
    }
    parts.push(body.get(start..)?);
    Some(parts)
}

/// Splits the body around each JSON-RPC id and progress token. All other bytes are kept.
fn split_around_ids(body: &[u8]) -> Vec<&[u8]> {
    #[derive(Deserialize)]
    struct JsonRpcCall<'a> {
        #[serde(rename = "jsonrpc")]
        _version: &'a str,
        #[serde(borrow)]
        id: Option<&'a RawValue>,
        #[serde(borrow)]
        params: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct JsonRpcParams<'a> {
        #[serde(borrow, rename = "_meta")]
        meta: JsonRpcMeta<'a>,
    }
    #[derive(Deserialize)]
    struct JsonRpcMeta<'a> {
        #[serde(borrow, rename = "progressToken")]
        token: &'a RawValue,
    }
    // serde would also fill a struct from an array, by position.
    fn object<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
        let json = value.get();
        json.starts_with('{')
            .then(|| serde_json::from_str(json).ok())?
    }

    let messages = serde_json::from_slice::<Vec<&RawValue>>(body);
    let messages = messages
        .or_else(|_| serde_json::from_slice(body).map(|one| vec![one]))
        .unwrap_or_default();
    let mut ids: Vec<_> = (messages.into_iter().filter_map(object::<JsonRpcCall>))
        .flat_map(|call| {
            let params = call.params.and_then(object::<JsonRpcParams>);
            [call.id, params.map(|params| params.meta.token)]
        })
        .flatten()
        .map(RawValue::get)
        .filter(|id| id.len() <= MAX_ID && !id.starts_with(['{', '[']))
        .collect();
    ids.sort_by_key(|id| id.as_ptr());
    let mut pieces = Vec::new();
    let mut start = 0;
    for id in ids {
        let at = id.as_ptr().addr() - body.as_ptr().addr();
        pieces.extend(body.get(start..at));
        start = at + id.len();
    }
    pieces.extend(body.get(start..));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(url: &str, headers: &[(&str, &str)], body: &str) -> String {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        let target = Target::from_url("POST", url, &headers).unwrap();
        digest("box", "scope", &target, &headers, body.as_bytes())
    }

    fn of_body(body: &str) -> String {
        fingerprint("https://a.test/", &[], body)
    }

    #[test]
    fn retry_noise_does_not_count_and_all_else_does() {
        let with = |headers: &[(&str, &str)]| fingerprint("https://a.test/pay?to=a", headers, "1");
        let plain = with(&[]);
        let noise = [
            ("idempotency-key", "2"),
            ("traceparent", "x"),
            ("x-stainless-retry-count", "1"),
        ];
        assert_eq!(plain, with(&noise));
        assert_ne!(plain, with(&[("stripe-account", "other")]));
        assert_ne!(plain, fingerprint("https://a.test/pay?to=b", &[], "1"));
        assert_ne!(plain, fingerprint("https://a.test/pay?to=a", &[], "2"));
        let signed = |key, signature| {
            let value = format!("AWS4-HMAC-SHA256 Credential={key}/2026, Signature={signature}");
            with(&[("authorization", &value)])
        };
        assert_eq!(signed("A", 1), signed("A", 2));
        assert_ne!(signed("A", 1), signed("B", 1));
    }

    #[test]
    fn only_a_json_rpc_calls_own_ids_do_not_count() {
        let call = |id: &str, argument| {
            format!(
                r#"{{"jsonrpc":"2.0","params":{{"id":{argument},"_meta":{{"progressToken":{id}}}}},"id":{id}}}"#
            )
        };
        assert_eq!(of_body(&call("1", 5)), of_body(&call("\"two\"", 5)));
        assert_eq!(
            of_body(&format!("[{}]", call("1", 5))),
            of_body(&format!("[{}]", call("2", 5)))
        );
        assert_ne!(of_body(&call("1", 5)), of_body(&call("1", 6)));
        assert_ne!(of_body(r#"{"id":1}"#), of_body(r#"{"id":2}"#));
        assert_ne!(
            of_body(r#"[["2.0",1,null]]"#),
            of_body(r#"[["2.0",2,null]]"#)
        );
    }

    #[test]
    fn a_boundary_does_not_count_and_cannot_hide_content() {
        let form = |boundary: &str, value: &str| {
            let kind = format!("multipart/form-data; boundary={boundary}");
            let body = format!("--{boundary}\r\n\r\n{value}\r\n--{boundary}--\r\n");
            fingerprint("https://a.test/", &[("content-type", &kind)], &body)
        };
        assert_eq!(form("aaaaaaaa", "1"), form("bbbbbbbbbb", "1"));
        assert_ne!(form("aaaaaaaa", "1"), form("aaaaaaaa", "2"));
        assert_ne!(form("00000001", "00000001"), form("99999999", "99999999"));
    }
}
