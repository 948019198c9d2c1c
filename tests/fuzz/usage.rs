//! Metering. Input: a request; or `reply METER TYPE`, a line of piece sizes and a response body.

use std::io::Read;

use flate2::Compression;
use flate2::read::GzEncoder;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde_json::{Value, json};

use super::input::{line, pieces, request, text_line};
use super::{json, model};
use crate::protocols::BufferedBody;
use crate::protocols::llm::usage::Meter::{Anthropic, Bedrock, Gemini, OpenAi, Vertex};
use crate::protocols::llm::usage::{self, CallCost, Meter, UsageFormat, UsageReader, UsageReport};

const METERS: [Meter; 5] = [Anthropic, OpenAi, Gemini, Bedrock, Vertex];

pub fn usage(input: &[u8]) -> Option<()> {
    if let Some(input) = input.strip_prefix(b"reply ") {
        return response(input);
    }
    let calls = METERS.map(|meter| call(meter, input));
    calls.into_iter().fold(None, Option::or)
}

fn response(mut input: &[u8]) -> Option<()> {
    let (meter, media_type) = text_line(&mut input)?.split_once(' ')?;
    let format = match meter {
        "anthropic" => UsageFormat::Anthropic,
        "openai" => UsageFormat::OpenAi,
        "gemini" => UsageFormat::Gemini,
        "bedrock" => UsageFormat::Bedrock,
        _ => return None,
    };
    let sizes = line(&mut input)?;
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type.parse().ok()?)]);
    let read = |headers: &HeaderMap, bytes: &[u8], sizes: &[u8]| {
        let mut reader = UsageReader::new(format, headers);
        pieces(bytes, sizes).iter().for_each(|it| reader.push(it));
        [false, true].map(|ended| reader.report(ended))
    };
    let reports = read(&headers, input, b"");
    assert_eq!(read(&headers, input, sizes), reports);
    let mut gzip = Vec::new();
    (GzEncoder::new(input, Compression::fast()).read_to_end(&mut gzip)).unwrap();
    headers.insert(CONTENT_ENCODING, "gzip".parse().unwrap());
    assert_eq!(read(&headers, &gzip, sizes), reports);
    headers.remove(CONTENT_ENCODING);

    // Nothing but the usage objects counts, whatever the text around them holds.
    let text = str::from_utf8(input).ok()?;
    let (messages, start) = match media_type {
        "text/event-stream" => (model::events(text), "data: "),
        "application/json" => (vec![text.into()], ""),
        _ => return None,
    };
    let values = Vec::from_iter(messages.iter().filter_map(|text| json::read(text)));
    let mut counts = Vec::new();
    values.iter().for_each(|it| keep_usage(it, &mut counts));
    let [all, bare] = [&values, &counts].map(|values| {
        let stream = String::from_iter(values.iter().map(|it| format!("{start}{it}\n\n")));
        read(&headers, stream.as_bytes(), sizes).map(|report| match report {
            UsageReport::Final(bill) => Some((bill.usage(), true)),
            UsageReport::Partial(bill) => Some((bill.usage(), false)),
            UsageReport::Nothing => None,
        })
    });
    assert_eq!(all, bare);

    // The last report is paid in full.
    let (place, names) = match format {
        UsageFormat::Anthropic => ("usage", ["input_tokens", "output_tokens"]),
        UsageFormat::OpenAi => ("usage", ["prompt_tokens", "completion_tokens"]),
        UsageFormat::Bedrock => ("usage", ["inputTokens", "outputTokens"]),
        UsageFormat::Gemini => (
            "usageMetadata",
            ["promptTokenCount", "candidatesTokenCount"],
        ),
    };
    let [input, output] = names.map(|name| counts.last()?[place][name].as_u64());
    if let Some((input, output)) = input.zip(output) {
        let least = input.saturating_add(output);
        assert!(matches!(all[1], Some((usage, true)) if usage.total() >= least));
    }
    (reports[1] != UsageReport::Nothing).then_some(())
}

/// Adds a message for each usage object that stands where providers put them.
fn keep_usage(value: &Value, kept: &mut Vec<Value>) {
    for item in value.as_array().into_iter().flatten() {
        keep_usage(item, kept);
    }
    let mut is_other_event = false;
    for (key, member) in value.as_object().into_iter().flatten() {
        match key.as_str() {
            "type" if member.is_string() => {
                is_other_event = member != "message" && member != "message_delta";
            }
            "usage" | "usageMetadata" if is_other_event => {}
            "usage"
            | "usageMetadata"
            | "tool_usage"
            | "predictions"
            | "amazon-bedrock-invocationMetrics" => {
                kept.push(json!({ key: member }));
            }
            "message" | "response" => {
                let inner = json!({ "usage": member["usage"], "tool_usage": member["tool_usage"] });
                kept.push(json!({ key: inner }));
            }
            _ => {}
        }
    }
}

fn call(meter: Meter, input: &[u8]) -> Option<()> {
    let (target, headers, sent) = request(input)?;
    let body = BufferedBody::new(&headers, sent, 1 << 16);
    let CallCost::Metered(call) = usage::call(meter, &target, &body).ok()? else {
        return None;
    };
    assert!(usage::needs_body(meter, &target));
    let mut value = json::read(str::from_utf8(body.content().unwrap()).unwrap())?;
    let names_model = matches!(meter, Anthropic | OpenAi);
    assert!(!names_model || value["model"] == call.model);
    let path = &model::served(target.path())[0];
    if path.ends_with("/completions") && meter == OpenAi {
        let count = |key: &str| value[key].as_u64().unwrap_or(0);
        let most = count("max_tokens").saturating_mul(count("n").max(1));
        assert!(call.bound(0).usage().output >= most);
        if value["stream"] == true {
            value["stream_options"]["include_usage"] = true.into();
        }
    }
    let passed_on = call.rewritten.as_deref().unwrap_or(body.content().unwrap());
    assert_eq!(json::read(str::from_utf8(passed_on).unwrap()), Some(value));
    Some(())
}
