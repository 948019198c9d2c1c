use proptest::prelude::*;

use super::super::Body;
use super::super::testing::{JSON, gzip, headers, seeded, target};
use super::Meter::{Anthropic, Gemini, OpenAi};
use super::*;

const CHAT: &str = "POST /v1/chat/completions";
const EVENTS: &str = "text/event-stream; charset=utf-8";
const USAGE: Usage = Usage {
    input: 10,
    output: 7,
    cache_read: 4,
    cache_write: 0,
};

fn sort(meter: Meter, request: &str, text: &str) -> Option<Call> {
    call(
        meter,
        &target(request),
        &Body::new(&headers(&[JSON]), text.as_bytes(), 0),
    )
    .ok()
}

fn metered(meter: Meter, request: &str, members: &str) -> call::Metered {
    assert!(needs_body(meter, &target(request)));
    match sort(meter, request, &format!(r#"{{"model":"m",{members}}}"#)) {
        Some(Call::Metered(metered)) => metered,
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_known_calls_are_free_or_metered() {
    for (meter, request) in [
        (Anthropic, "POST /v1/messages/count_tokens?beta=true"),
        (OpenAi, "GET /v1/models/ft:a"),
        (Gemini, "POST /v1beta/models/m:countTokens"),
    ] {
        assert_eq!(sort(meter, request, ""), Some(Call::Free));
    }
    for (meter, request) in [
        (Anthropic, "POST /v1/messages/batches"),
        (Anthropic, "POST /v1/messages%3F/messages/count_tokens"),
        (OpenAi, "POST /v1/images/generations"),
        (OpenAi, "POST /v1/responses"),
        (Gemini, "GET /v1/models/m:generateContent"),
        (
            Gemini,
            "POST /v1/models/m:generateContent?fields=candidates",
        ),
    ] {
        let call = sort(meter, request, r#"{"model":"m","background":true}"#);
        assert!(matches!(call, Some(Call::Unmeterable(_))), "{request}");
    }
    for members in [
        r#""n":"9""#,
        r#""max_tokens":-1"#,
        r#""stream":1"#,
        r#""N":9"#,
    ] {
        assert_eq!(
            sort(OpenAi, CHAT, &format!(r#"{{"model":"m",{members}}}"#)),
            None
        );
    }
}

#[test]
fn output_is_bounded_for_all_answers() {
    let generate = "POST /v1/models/m:streamGenerateContent?alt=sse";
    for (meter, request, members, most) in [
        (Anthropic, "POST /v1/messages", r#""max_tokens":5"#, 5),
        (
            OpenAi,
            CHAT,
            r#""max_tokens":1,"max_completion_tokens":5,"n":3"#,
            15,
        ),
        (OpenAi, CHAT, r#""max_tokens":null,"n":2"#, 200),
        (
            OpenAi,
            "POST /v1/completions",
            r#""max_tokens":5,"prompt":["a","b"]"#,
            10,
        ),
        (
            OpenAi,
            "POST /v1/responses",
            r#""max_output_tokens":0"#,
            100,
        ),
        (OpenAi, "POST /v1/embeddings", r#""input":"a""#, 0),
        (
            Gemini,
            generate,
            r#""generation_config":{"maxOutputTokens":5,"candidate_count":2}"#,
            10,
        ),
    ] {
        let call = metered(meter, request, members);
        assert_eq!(
            (&*call.model, call.max_output(100), call.open_input),
            ("m", most, false)
        );
        assert!(call.max_input > members.len() as u64);
    }
}

#[test]
fn input_from_elsewhere_is_noticed() {
    for (members, open) in [
        (r#""previous_response_\u0069d":"a""#, true),
        (r#""tools":[{"type":"web_search"}]"#, true),
        (
            r#""tools":[{"type":"function"}],"input":"an \"image\"""#,
            false,
        ),
    ] {
        assert_eq!(
            metered(OpenAi, "POST /v1/responses", members).open_input,
            open
        );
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
        assert_eq!(
            call.rewritten,
            Some(format!(r#"{{"model":"m",{asked}}}"#).into())
        );
    }
    for members in [asked, r#""stream":false"#] {
        assert_eq!(metered(OpenAi, CHAT, members).rewritten, None);
    }
}

/// Each comes to [`USAGE`], and says whether it is final even if the body's end is not seen.
fn replies() -> Vec<(Meter, &'static str, String, bool)> {
    let decoy = r#""text":"\\\"usage\":{","input":{"usage":{"input_tokens":1,"output_tokens":1,"prompt_tokens":1}}"#;
    let first = r#""usage":{"input_tokens":10,"cache_read_input_tokens":4,"output_tokens":1}"#;
    let chat = r#""usage":{"prompt_tokens":14,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":4}}"#;
    let responses = r#""usage":{"input_tokens":14,"output_tokens":7,"input_tokens_details":{"cached_tokens":4}}"#;
    let early = r#"{"usageMetadata":{"promptTokenCount":12}}"#;
    let gemini = r#"{"usageMetadata":{"promptTokenCount":12,"cachedContentTokenCount":4,"toolUsePromptTokenCount":2,"candidatesTokenCount":3,"thoughtsTokenCount":4}}"#;
    let delta = r#"{"usage":{"input_tokens":null,"output_tokens":7}}"#;
    vec![
        (
            Anthropic,
            JSON.1,
            format!("{{{},{decoy}}}", first.replace(":1}", ":7}")),
            true,
        ),
        (
            Anthropic,
            EVENTS,
            format!(
                "event: a\ndata: {{\"message\":{{{first}}}}}\n\ndata:{delta}\n\ndata: {{{decoy}}}\n\n"
            ),
            true,
        ),
        (OpenAi, JSON.1, format!("{{{decoy},\n{chat}}}"), true),
        (
            OpenAi,
            EVENTS,
            format!("data: {{\"usage\":null}}\n\ndata: {{{chat}}}\n\ndata: [DONE]\n\n"),
            true,
        ),
        (
            OpenAi,
            EVENTS,
            format!(": \"{{\r\ndata: {{\"response\":\r\ndata: {{{decoy},{responses}}}}}\r\n\r\n"),
            true,
        ),
        (
            Gemini,
            EVENTS,
            format!("data: {early}\r\n\r\ndata: {gemini}\r\n\r\n"),
            false,
        ),
        (Gemini, JSON.1, format!("[{early},\n{gemini}]"), false),
    ]
}

#[test]
fn a_stream_that_fails_is_not_final() {
    let mut reader = UsageReader::new(Anthropic, &headers(&[("content-type", EVENTS)]));
    assert_eq!(reader.report(true), Report::Nothing);
    reader.push(b"data: {\"message\":{\"usage\":{\"input_tokens\":3,\"output_tokens\":1}}}\n\n");
    reader.push(b"event: error\ndata: {}\n\n");
    assert!(matches!(reader.report(true), Report::Partial(usage) if usage.total() == 4));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn usage_is_read_however_the_reply_is_cut(
        (meter, media_type, text, closed) in prop::sample::select(replies()),
        size in 1..64_usize,
        zipped: bool,
    ) {
        let (coding, bytes) = if zipped { ("gzip", gzip(text.as_bytes())) } else { ("identity", text.into()) };
        let headers = headers(&[("content-type", media_type), ("content-encoding", coding)]);
        let mut reader = UsageReader::new(meter, &headers);
        bytes.chunks(size).for_each(|chunk| reader.push(chunk));
        prop_assert_eq!(reader.report(true), Report::Final(USAGE));
        let cut = if closed { Report::Final(USAGE) } else { Report::Partial(USAGE) };
        prop_assert_eq!(reader.report(false), cut);
    }
}
