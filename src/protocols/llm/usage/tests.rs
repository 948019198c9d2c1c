//! Tests of bounding and reading the cost of a model call.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use proptest::prelude::*;

use super::Meter::{Anthropic, Bedrock, Gemini, OpenAi, Vertex};
use super::*;
use crate::protocols::BufferedBody;
use crate::protocols::testing::{JSON, gzip, headers, rows, seeded, target};

const CHAT: &str = "POST /v1/chat/completions";
const EVENTS: &str = "text/event-stream; charset=utf-8";
const AMAZON: &str = "application/vnd.amazon.eventstream";

fn classify(meter: Meter, request: &str, text: &str) -> Option<CallCost> {
    let headers = headers(&[JSON]);
    let body = BufferedBody::new(&headers, text.as_bytes(), 0);
    call(meter, &target(request), &body).ok()
}

fn metered(meter: Meter, request: &str, members: &str) -> Box<Metered> {
    assert!(needs_body(meter, &target(request)));
    match classify(meter, request, &format!(r#"{{"model":"m",{members}}}"#)) {
        Some(CallCost::Metered(metered)) => metered,
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_known_calls_are_free_or_metered() {
    let claude = "POST /v1/publishers/anthropic/models/count-tokens:rawPredict";
    for (meter, request) in [
        (Anthropic, "POST /v1/messages/count_tokens?beta=true"),
        (OpenAi, "GET /v1/models/ft:a"),
        (Gemini, "POST /v1beta/models/m:countTokens"),
        (Bedrock, "POST /model/a%2Fb%3A0/count-tokens"),
        (Vertex, "GET /storage/v1/b/x/o/a%2Fb:c?alt=media"),
        (Vertex, claude),
        (Gemini, "POST /v1beta/interactions/a/cancel"),
        (Gemini, "GET /v1beta/interactions/a?stream=true"),
    ] {
        assert_eq!(classify(meter, request, ""), Some(CallCost::Free));
    }
    let imagen = "POST /v1/publishers/google/models/imagen-4.0:predict";
    let masked = "POST /v1/models/m:generateContent?fields=candidates";
    for (meter, request) in [
        (Anthropic, "POST /v1/messages/batches"),
        (Anthropic, "POST /v1/messages%3F/messages/count_tokens"),
        (OpenAi, "POST /v1/images/generations"),
        (Bedrock, "POST /model/amazon.nova-canvas-v1%3A0/invoke"),
        (Bedrock, "POST /async-invoke"),
        (Vertex, imagen),
        (OpenAi, "POST /v1/responses"),
        (Gemini, "GET /v1/models/m:generateContent"),
        (Gemini, masked),
        (Gemini, "POST /v1beta/interactions"),
    ] {
        let call = classify(meter, request, r#"{"model":"m","background":true}"#);
        assert!(matches!(call, Some(CallCost::Unmeterable(_))), "{request}");
    }
    for members in [
        r#""n":"9""#,
        r#""max_tokens":-1"#,
        r#""stream":1"#,
        r#""N":9"#,
    ] {
        let text = format!(r#"{{"model":"m",{members}}}"#);
        assert_eq!(classify(OpenAi, CHAT, &text), None);
    }
}

#[test]
fn output_is_bounded_for_all_answers() {
    let table = r#"
        anthropic /v1/messages "max_tokens":5 5
        openai /v1/chat/completions "max_tokens":1,"max_completion_tokens":5,"n":3 15
        openai /v1/chat/completions "max_tokens":null,"n":2 200
        openai /v1/completions "max_tokens":5,"prompt":["a","b"] 10
        openai /v1/responses "max_output_tokens":0 100
        openai /v1/embeddings "input":"a" 0
        bedrock /model/%6d/converse "inferenceConfig":{"maxTokens":5} 5
        bedrock /model/m/invoke "max_gen_len":5 5
        vertex /v1/publishers/anthropic/models/m:rawPredict "max_tokens":5 5
        gemini /v1beta/interactions "generation_config":{"max_output_tokens":5} 5
        gemini /v1/models/m:streamGenerateContent?alt=sse "generation_config":{"maxOutputTokens":5,"candidate_count":2} 10"#;
    for [meter, path, members, most] in rows(table) {
        let meter = serde_json::from_value(meter.into()).unwrap();
        let call = metered(meter, &format!("POST {path}"), members);
        let bound = call.bound(100).usage();
        assert_eq!((&*call.model, bound.output), ("m", most.parse().unwrap()));
        let length = members.len() + r#"{"model":"m",}"#.len();
        assert_eq!(bound.input, length as u64);
    }
}

#[test]
fn an_interaction_reserves_for_its_history_and_media() {
    let request = "POST /v1beta/interactions";
    let input = |members: &str| {
        metered(Gemini, request, members)
            .bound(1_000_000)
            .usage()
            .input
    };
    assert!(input(r#""previous_interaction_id":"a""#) > 1_000_000);
    assert!(input(r#""continuation_token":"a""#) > 1_000_000);
    let file = |kind: &str, media_type: &str| {
        let data = "A".repeat(600_000);
        input(&format!(
            r#""input":[{{"type":"{kind}","mime_type":"{media_type}","data":"{data}"}}]"#
        ))
    };
    assert!((5000..5200).contains(&file("image", "image/png")));
    assert!((600_000..600_200).contains(&file("document", "text/csv")));

    let speech = metered(
        Gemini,
        request,
        r#""response_format":{"type":"audio","mime_type":"audio/wav"}"#,
    );
    assert!(speech.features.audio_output && !speech.features.audio_input);
    let prefixed = classify(Gemini, request, r#"{"model":"models/m"}"#);
    assert!(matches!(prefixed, Some(CallCost::Metered(call)) if call.model == "m"));
    let agent = classify(Gemini, request, r#"{"model":"m","agent":"a"}"#);
    assert!(matches!(agent, Some(CallCost::Unmeterable(_))));
}

#[test]
fn input_from_elsewhere_is_noticed() {
    let function = r#""tools":[{"type":"function"}],"input":"an \"image\"""#;
    for (members, open) in [
        (r#""previous_response_\u0069d":"a""#, true),
        (r#""tools":[{"type":"web_search"}]"#, true),
        (function, false),
    ] {
        let bound = metered(OpenAi, "POST /v1/responses", members).bound(1_000_000);
        assert_eq!(bound.usage().input > 1_000_000, open, "{members}");
    }
}

#[test]
fn an_image_or_document_reserves_a_bounded_amount_and_text_cannot_pass_for_one() {
    let data = "A".repeat(600_000);
    let table = r#"
        5000 {"source":{"type":"base64","media_type":"image/png","data":"@"}}
        32000 {"source":{"type":"base64","media_type":"application/pdf","data":"@"}}
        5000 {"image_url":{"url":"data:image/png;base64,@"}}
        32000 {"file":{"file_data":"data:application/pdf;base64,@"}}
        5000 {"inlineData":{"mimeType":"image/png","data":"@"}}
        5000 {"image":{"format":"png","source":{"bytes":"@"}}}
        600000 {"text":"data:image/png;base64,@"}
        600000 {"source":{"type":"text","media_type":"text/plain","data":"@"}}
        600000 {"inlineData":{"mimeType":"text/plain","data":"@"}}
        600000 {"type":"tool_use","input":{"image_url":"data:image/png;base64,@"}}"#;
    for [least, block] in rows(table) {
        let members = format!(r#""messages":[{{"content":[{block}]}}]"#).replace('@', &data);
        let call = metered(Bedrock, "POST /model/m/invoke", &members);
        let input = call.bound(32_000).usage().input;
        let least: u64 = least.parse().unwrap();
        assert!((least..least + 200).contains(&input), "{input} for {block}");
    }
}

#[test]
fn what_the_gateway_asked_for_is_hidden_however_the_stream_is_split() {
    let long = format!("data: {{\"text\":\"{}\"}}\n\n", "x".repeat(300_000));
    let unasked = "data: {\"choices\":[{}],\"usage\":{}}\n\n: alive\n\n";
    let stream = |null: &str, usage: &str| {
        format!("data: {{\"choices\":[]{null},\"a\":1}}\n\n{long}{unasked}{usage}data: [DONE]\n\n")
    };
    for end in ["\n", "\r\n", "\r"] {
        let usage = "data: {\"choices\":[],\"usage\":{}}\n\n";
        let sent = stream(",\"usage\":null", usage).replace('\n', end);
        for size in [1, 7, 1 << 20] {
            let (mut hide, mut got) = (HideUsage::default(), Vec::new());
            let chunks = sent.as_bytes().chunks(size);
            chunks.for_each(|chunk| hide.push(chunk, &mut got));
            let expected = stream("", "").replace('\n', end);
            assert!(got == expected.as_bytes(), "{end:?} {size}");
        }
    }
}

#[test]
fn a_chat_stream_is_asked_for_its_usage() {
    let asked = r#""stream":true,"stream_options":{"include_usage":true}"#;
    for options in [
        "",
        r#","stream_options":null"#,
        r#","stream_options":{"include_usage":false}"#,
    ] {
        let call = metered(OpenAi, CHAT, &format!(r#""stream":true{options}"#));
        let expected = format!(r#"{{"model":"m",{asked}}}"#);
        assert_eq!(call.rewritten, Some(expected.into()));
    }
    for members in [asked, r#""stream":false"#] {
        assert_eq!(metered(OpenAi, CHAT, members).rewritten, None);
    }
}

/// The report's input, output and cache reads, and whether it is final.
fn counts(report: UsageReport) -> Option<([u64; 3], bool)> {
    let (usage, is_final) = match report {
        UsageReport::Final(bill) => (bill.usage(), true),
        UsageReport::Partial(bill) => (bill.usage(), false),
        UsageReport::Nothing => return None,
    };
    Some(([usage.input, usage.output, usage.cache_read], is_final))
}

/// Bedrock's messages, a line each. Nothing here reads their checksums.
fn amazon_events(lines: &str) -> Vec<u8> {
    let message = |payload: &str| {
        let lengths = [payload.len() as u32 + 19, 3].map(u32::to_be_bytes);
        let lengths = lengths.concat();
        [&lengths, &b"crc1{\"}"[..], payload.as_bytes(), b"crc2"].concat()
    };
    lines.lines().flat_map(message).collect()
}

/// Each comes to 10, 7 and 4, and says whether it is final even if the body's end is not seen.
fn responses() -> Vec<(UsageFormat, &'static str, String, bool)> {
    use UsageFormat::{Anthropic, Bedrock, Gemini, OpenAi};
    let chunk = |event: &str| {
        let bytes = STANDARD.encode(event);
        format!("{{\"bytes\":\"{bytes}\",\"p\":\"ab\"}}\n")
    };
    let converse = r#"{"usage":{"inputTokens":10,"outputTokens":7,"cacheReadInputTokens":4}}"#;
    let metrics = r#"{"amazon-bedrock-invocationMetrics":{"inputTokenCount":10,"outputTokenCount":7,"cacheReadInputTokenCount":4}}"#;
    let decoy = r#""text":"\\\"usage\":{","input":{"usage":{"input_tokens":1,"output_tokens":1,"prompt_tokens":1}}"#;
    let first = r#""usage":{"input_tokens":10,"cache_read_input_tokens":4,"output_tokens":1}"#;
    let chat = r#""usage":{"prompt_tokens":14,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":4}}"#;
    let responses = r#""usage":{"input_tokens":14,"output_tokens":7,"input_tokens_details":{"cached_tokens":4}}"#;
    let early = r#"{"usageMetadata":{"promptTokenCount":12}}"#;
    let gemini = r#"{"usageMetadata":{"promptTokenCount":12,"cachedContentTokenCount":4,"toolUsePromptTokenCount":2,"candidatesTokenCount":3,"thoughtsTokenCount":4}}"#;
    let delta = r#"{"usage":{"input_tokens":null,"output_tokens":7}}"#;
    let message = format!("{{{},{decoy}}}", first.replace(":1}", ":7}"));
    let message_events = format!(
        "event: a\ndata: {{\"message\":{{{first}}}}}\n\ndata:{delta}\n\ndata: {{{decoy}}}\n\n"
    );
    let chat_events = format!("data: {{\"usage\":null}}\n\ndata: {{{chat}}}\n\ndata: [DONE]\n\n");
    let response_events =
        format!(": \"{{\r\ndata: {{\"response\":\r\ndata: {{{decoy},{responses}}}}}\r\n\r\n");
    let gemini_events = format!("data: {early}\r\n\r\ndata: {gemini}\r\n\r\n");
    let interaction = r#"{"usage":{"total_input_tokens":12,"total_cached_tokens":4,"total_tool_use_tokens":2,"total_output_tokens":3,"total_thought_tokens":4,"total_tokens":21}}"#;
    let created = r#"{"interaction":{"usage":{"total_input_tokens":0}}}"#;
    let interaction_events =
        format!("data: {created}\n\ndata: {{\"interaction\":{interaction}}}\n\n");
    let invoke_metrics = chunk(&format!("{{{decoy}}}")) + &chunk(metrics);
    let invoke_events = chunk(&format!("{{\"message\":{{{first}}}}}")) + &chunk(delta);
    vec![
        (Anthropic, JSON.1, message, true),
        (Anthropic, EVENTS, message_events, true),
        (OpenAi, JSON.1, format!("{{{decoy},\n{chat}}}"), true),
        (OpenAi, EVENTS, chat_events, true),
        (OpenAi, EVENTS, response_events, true),
        (Gemini, JSON.1, interaction.into(), true),
        (Gemini, EVENTS, interaction_events, true),
        (Gemini, EVENTS, gemini_events, false),
        (Gemini, JSON.1, format!("[{early},\n{gemini}]"), false),
        (Bedrock, JSON.1, converse.into(), true),
        (Bedrock, AMAZON, format!("{{{decoy}}}\n{converse}"), true),
        (Bedrock, AMAZON, invoke_metrics, true),
        (Bedrock, AMAZON, invoke_events, true),
    ]
}

#[test]
fn a_stream_that_fails_is_not_final() {
    let headers = headers(&[("content-type", EVENTS)]);
    let mut reader = UsageReader::new(UsageFormat::Anthropic, &headers);
    assert_eq!(reader.report(true), UsageReport::Nothing);
    reader.push(b"data: {\"message\":{\"usage\":{\"input_tokens\":3,\"output_tokens\":1}}}\n\n");
    reader.push(b"data: {\"type\":\"new_event\",\"usage\":{\"output_tokens\":9}}\n\n");
    reader.push(b"event: error\ndata: {}\n\n");
    assert_eq!(counts(reader.report(true)), Some(([3, 1, 0], false)));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn usage_is_read_however_the_response_is_split(
        (format, media_type, text, closed) in prop::sample::select(responses()),
        size in 1..64_usize,
        zipped: bool,
    ) {
        let bytes = if media_type == AMAZON { amazon_events(&text) } else { text.into() };
        let (coding, bytes) = if zipped { ("gzip", gzip(&bytes)) } else { ("identity", bytes) };
        let headers = headers(&[("content-type", media_type), ("content-encoding", coding)]);
        let mut reader = UsageReader::new(format, &headers);
        bytes.chunks(size).for_each(|chunk| reader.push(chunk));
        prop_assert_eq!(counts(reader.report(true)), Some(([10, 7, 4], true)));
        prop_assert_eq!(counts(reader.report(false)), Some(([10, 7, 4], closed)));
    }
}
