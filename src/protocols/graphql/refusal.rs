//! Refusals as GraphQL responses. As an intermediary we keep the refusal's status for both media
//! types: "GraphQL over HTTP" reserves a 200 with `application/json` for the server's own answer.

use http::header::ACCEPT;
use serde_json::json;

use crate::protocols::{BufferedBody, RefusalBody, batch};

const GRAPHQL_RESPONSE: &str = "application/graphql-response+json";
const JSON: &str = "application/json";

pub fn refusal(body: &BufferedBody, code: &str, reason: &str) -> RefusalBody {
    let errors = json!({ "errors": [{ "message": reason, "extensions": { "code": code } }] });
    // A client that batches matches the responses to its operations by position.
    let list = body.json().ok().filter(|json| json.is_array());
    let text = match list.and_then(|list| batch(list).ok()) {
        Some(operations) => json!(vec![errors; operations.len()]).to_string(),
        None => errors.to_string(),
    };
    let accept = body.header(&ACCEPT).unwrap_or_default();
    RefusalBody {
        status: None,
        content_type: match quality(accept, JSON) > quality(accept, GRAPHQL_RESPONSE) {
            true => JSON,
            false => GRAPHQL_RESPONSE,
        },
        bytes: text.into(),
    }
}

/// The weight of the most specific range that covers `media_type` (RFC 9110 §12.5.1).
fn quality(accept: &str, media_type: &str) -> f32 {
    let accept = accept.to_ascii_lowercase();
    let weight = |wanted: &str| {
        accept.split(',').find_map(|range| {
            let mut parts = range.split(';').map(str::trim);
            (parts.next()? == wanted).then_some(())?;
            let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok());
            Some(weight.unwrap_or(1.0))
        })
    };
    let ranges = [media_type, "application/*", "*/*"];
    ranges.into_iter().find_map(weight).unwrap_or(0.0)
}
