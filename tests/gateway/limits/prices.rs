//! Each call is charged by its vendor's formula. The sums are worked out beside the cases, in money
//! for a million tokens times millions of tokens.

use serde_json::json;

use super::*;

const PRICES: &str = "
prices:
  '*sonnet*': { input: 3, output: 15, cache_read: 0.3 }
  '*haiku*': { input: 1, output: 5 }
  '*opus*': { input: 5, output: 25, cache_read: 0.5 }
  gpt-6: { input: 2, output: 10, cache_read: 0.2 }
  gpt-4.1: { input: 2, output: 8, tiers: { priority: 1.75 }, search: 25 }
  gpt-audio: { input: 2.5, output: 10, audio_input: 32, audio_output: 64 }
  gpt-image-2: { input: 5, output: 10, image_input: 8, image_output: 30 }
  gemini-3-pro: { input: 2, output: 12 }
  gemini-3-flash: { input: 0.5, output: 3, cache_read: 0.05, audio_input: 1, image_output: 60 }
  '*nova*': { input: 1, output: 4, tiers: { optimized: 1.25 } }
  own: { input: 1, output: 1, cache_write_long: 7, long_context: { above: 10, input: 3, output: 2 } }
  text-embedding-005: { input: 0.1, output: 0 }
";

/// An origin that answers as it is told to, behind a budget.
struct Vendor {
    origin: Origin,
    gateway: Gateway,
    calls: usize,
}

impl Vendor {
    fn new(preset: &str) -> Self {
        let origin = Origin::scripted(Http::H1);
        let keys = format!("preset: {preset}\nlimits: {{ spend: 100 }}");
        let gateway = Gateway::start(&(api(origin.address, &keys) + PRICES));
        Self {
            origin,
            gateway,
            calls: 0,
        }
    }

    #[track_caller]
    fn charges(&mut self, path: &str, call: Value, reply: Value, spend: f64) {
        let json = [("content-type", "application/json")];
        self.charges_for(path, call, &json, reply.to_string(), spend);
    }

    #[track_caller]
    fn charges_for(
        &mut self,
        path: &str,
        call: Value,
        headers: &[(&str, &str)],
        reply: String,
        spend: f64,
    ) {
        let mut client = self.gateway.client("a.test", Http::H1);
        let exchange =
            client.start(post(path, &call.to_string()).header("content-type", "application/json"));
        let mut seen = self.origin.next_request();
        seen.body.rest();
        seen.reply(200, headers, &reply);
        assert_eq!(exchange.reply().assert_ok().text(), reply);
        assert_eq!(self.gateway.event("response", self.calls)["spend"], spend);
        self.calls += 1;
    }

    #[track_caller]
    fn refuses(&self, path: &str, call: Value, why: &str) {
        let request = post(path, &call.to_string()).header("content-type", "application/json");
        let reply = self.gateway.client("a.test", Http::H1).send(request);
        assert_has(&reply.assert_refused(403, "denied").text(), why);
    }
}

fn events(events: &[Value]) -> String {
    String::from_iter(events.iter().map(|event| format!("data: {event}\n\n")))
}

const EVENTS: [(&str, &str); 1] = [("content-type", "text/event-stream")];
const MESSAGES: &str = "/v1/messages";

/// 100,000 tokens in and 10,000 out, in the formats of Anthropic and of OpenAI's Responses API.
fn usage(more: Value) -> Value {
    let mut usage = json!({ "input_tokens": 100_000, "output_tokens": 10_000 });
    usage
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    usage
}

fn reply(more: Value) -> Value {
    json!({ "usage": usage(more) })
}

#[test]
fn anthropic_by_cache_lifetime_speed_region_and_context() {
    let mut vendor = Vendor::new("anthropic");
    let sonnet = || json!({ "model": "claude-sonnet-4-6" });
    let written = |short: u32, long: u32| {
        json!({
            "input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": short + long,
            "cache_creation": { "ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long },
        })
    };
    // 6 × 0.1, and 3.75 × 0.1
    vendor.charges(MESSAGES, sonnet(), reply(written(0, 100_000)), 0.6);
    vendor.charges(MESSAGES, sonnet(), reply(written(100_000, 0)), 0.375);
    // The last event does not say of which lifetime the later writes are: 3.75 × 0.01 + 6 × 0.09
    let call = json!({ "model": "claude-sonnet-4-6", "cache_control": { "type": "ephemeral", "ttl": "1h" } });
    let last = json!({ "usage": { "output_tokens": 0, "cache_creation_input_tokens": 100_000 } });
    let stream = events(&[json!({ "message": reply(written(10_000, 20_000)) }), last]);
    vendor.charges_for(MESSAGES, call, &EVENTS, stream, 0.5775);

    // 5 × 0.1 + 25 × 0.01 = 0.75
    let fast = || json!({ "model": "claude-opus-5", "speed": "fast" });
    vendor.charges(MESSAGES, fast(), reply(json!({})), 1.5);
    vendor.charges(
        MESSAGES,
        fast(),
        reply(json!({ "speed": "standard" })),
        0.75,
    );
    vendor.charges(
        MESSAGES,
        fast(),
        reply(json!({ "speed": "fast", "inference_geo": "us" })),
        1.65,
    );
    vendor.refuses(
        MESSAGES,
        json!({ "model": "claude-opus-5", "speed": "warp" }),
        "`warp` under `tiers`",
    );

    // Cached input counts toward the threshold: 2 × (3 × 0.1 + 0.3 × 0.15) + 1.5 × 15 × 0.01
    let long = || reply(json!({ "cache_read_input_tokens": 150_000 }));
    vendor.charges(
        MESSAGES,
        json!({ "model": "claude-sonnet-4-5" }),
        long(),
        0.915,
    );
    vendor.charges(MESSAGES, sonnet(), long(), 0.495);
    // 3 × 7 × 0.1
    vendor.charges(
        MESSAGES,
        json!({ "model": "own" }),
        reply(written(0, 100_000)),
        2.1,
    );
    // 0.45 + 3 × 0.01
    let searched = reply(json!({ "server_tool_use": { "web_search_requests": 3 } }));
    vendor.charges(MESSAGES, sonnet(), searched, 0.48);
}

#[test]
fn anthropic_by_each_model_inside_a_call() {
    let mut vendor = Vendor::new("anthropic");
    let advised = |model| json!({ "model": "claude-haiku-4-5", "tools": [{ "type": "advisor_20260301", "model": model }] });
    let step = |kind, model| usage(json!({ "type": kind, "model": model }));
    // Haiku's 0.15 twice, and Opus's 0.75
    let steps = [
        step("compaction", json!(null)),
        step("advisor_message", json!("claude-opus-5")),
        step("message", json!(null)),
    ];
    vendor.charges(
        MESSAGES,
        advised("claude-opus-5"),
        reply(json!({ "iterations": steps })),
        1.05,
    );
    vendor.refuses(MESSAGES, advised("unpriced"), "no price for `unpriced`");

    // Sonnet declines before any output, which costs its 0.30 only in some categories.
    let call = |model| json!({ "model": "claude-sonnet-5", "fallbacks": [{ "model": model }] });
    let declined =
        usage(json!({ "type": "message", "model": "claude-sonnet-5", "output_tokens": 0 }));
    for (category, spend) in [("cyber", 0.75), ("bio", 1.05)] {
        let steps = [
            declined.clone(),
            step("fallback_message", json!("claude-opus-5")),
        ];
        let mut answer = reply(json!({ "iterations": steps }));
        answer["content"] =
            json!([{ "type": "fallback", "trigger": { "type": "refusal", "category": category } }]);
        vendor.charges(MESSAGES, call("claude-opus-5"), answer, spend);
    }
    vendor.refuses(MESSAGES, call("unpriced"), "no price for `unpriced`");
    // The vendor chose a model without a price, so the policy's dearest stands in.
    let steps = [step("fallback_message", json!("unpriced"))];
    let call = json!({ "model": "claude-haiku-4-5", "fallbacks": "default" });
    vendor.charges(MESSAGES, call, reply(json!({ "iterations": steps })), 0.75);
}

#[test]
fn openai_by_tier_cache_lifetime_context_audio_and_tools() {
    let mut vendor = Vendor::new("codex");
    let path = "/v1/responses";
    // 2 × 0.1 + 10 × 0.01 = 0.30
    for (asked, served, spend) in [
        ("fast", "priority", 0.6),
        ("priority", "default", 0.3),
        ("flex", "flex", 0.15),
        ("auto", "priority", 0.6),
    ] {
        let stream = events(&[
            json!({ "response": { "service_tier": "auto", "usage": null } }),
            json!({ "response": { "usage": usage(json!({})), "service_tier": served } }),
        ]);
        vendor.charges_for(
            path,
            json!({ "model": "gpt-6", "service_tier": asked }),
            &EVENTS,
            stream,
            spend,
        );
    }
    vendor.charges(
        path,
        json!({ "model": "gpt-6", "service_tier": "flex" }),
        reply(json!({})),
        0.3,
    );
    // 1.75 × 0.28, and two searches
    let mut answer = reply(json!({}));
    answer["tool_usage"] = json!({ "web_search": { "num_requests": 2 } });
    vendor.charges(
        path,
        json!({ "model": "gpt-4.1", "service_tier": "fast" }),
        answer,
        0.54,
    );
    let search = json!({ "model": "gpt-6", "commands": { "search_query": [{}, {}] }, "settings": { "external_web_access": false } });
    vendor.charges("/v1/alpha/search", search, json!({}), 0.02);

    // 2.5 × 0.04 + 5 × 0.06 + 0.1
    let lifetimes = json!({ "ttl_30m_tokens": 40_000, "ttl_12h_tokens": 60_000 });
    let details = json!({ "cache_write_tokens": 100_000, "cache_write_tokens_details": lifetimes });
    vendor.charges(
        path,
        json!({ "model": "gpt-6" }),
        reply(json!({ "input_tokens_details": details })),
        0.5,
    );
    // 2 × 2 × 0.3 + 1.5 × 0.1, and without the surcharge 2 × 0.3 + 0.08
    let long = || reply(json!({ "input_tokens": 300_000 }));
    vendor.charges(path, json!({ "model": "gpt-6" }), long(), 1.35);
    vendor.charges(path, json!({ "model": "gpt-4.1" }), long(), 0.68);

    // 0.30 + 5 × 0.001 + 8 × 0.002 + 30 × 0.004
    let draw = |model| json!({ "model": "gpt-6", "tools": [{ "type": "image_generation", "model": model }] });
    let drawn = json!({ "input_tokens": 3000, "input_tokens_details": { "image_tokens": 2000 }, "output_tokens": 4000 });
    let mut answer = reply(json!({}));
    answer["tool_usage"] = json!({ "image_gen": drawn });
    vendor.charges(path, draw("gpt-image-2"), answer, 0.441);
    vendor.refuses(path, draw("gpt-4.1"), "no `image_output` price");

    // 2.5 × 0.001 + 32 × 0.009 + 10 × 0.001 + 64 × 0.004
    let speak = |model| json!({ "model": model, "modalities": ["text", "audio"] });
    let spoken = json!({ "usage": {
        "prompt_tokens": 10_000, "prompt_tokens_details": { "audio_tokens": 9000 },
        "completion_tokens": 5000, "completion_tokens_details": { "audio_tokens": 4000 },
    } });
    vendor.charges("/v1/chat/completions", speak("gpt-audio"), spoken, 0.5565);
    vendor.refuses(
        "/v1/chat/completions",
        speak("gpt-6"),
        "no `audio_output` price",
    );
}

#[test]
fn google_cloud_by_tier_context_modality_and_publisher() {
    let mut vendor = Vendor::new("google-cloud");
    let path = |model: &str| format!("/v1/projects/p/locations/global/publishers/{model}");
    let (pro, flash) = (
        path("google/models/gemini-3-pro:generateContent"),
        path("google/models/gemini-3-flash:generateContent"),
    );
    let counts = |prompt: u32| json!({ "usageMetadata": { "promptTokenCount": prompt, "candidatesTokenCount": 4000, "thoughtsTokenCount": 6000 } });
    // 2 × 0.2 + 12 × 0.01, and 2 × 2 × 0.25 + 1.5 × 0.12
    vendor.charges(&pro, json!({}), counts(200_000), 0.52);
    vendor.charges(&pro, json!({}), counts(250_000), 1.18);
    // 1.8 × 0.52 + 2 × 0.014
    let mut answer = counts(200_000);
    answer["usageMetadata"]["trafficType"] = "ON_DEMAND_PRIORITY".into();
    answer["candidates"] = json!([{ "groundingMetadata": { "webSearchQueries": ["a", "b"] } }]);
    vendor.charges(&pro, json!({}), answer, 0.964);

    // Fresh text and audio, cached audio, text and an image out:
    // 0.5 × 0.02 + 1 × 0.06 + 0.1 × 0.02 + 3 × 0.009 + 60 × 0.001
    let audio = json!({ "contents": [{ "parts": [{ "inlineData": { "mimeType": "audio/wav", "data": "AA" } }] }] });
    let of = |modality, tokens: u32| json!([{ "modality": modality, "tokenCount": tokens }]);
    let mut answer = counts(100_000);
    answer["usageMetadata"]["cachedContentTokenCount"] = 20_000.into();
    answer["usageMetadata"]["promptTokensDetails"] = of("AUDIO", 80_000);
    answer["usageMetadata"]["cacheTokensDetails"] = of("AUDIO", 20_000);
    answer["usageMetadata"]["candidatesTokensDetails"] = of("IMAGE", 1000);
    vendor.charges(&flash, audio.clone(), answer, 0.159);
    vendor.refuses(&pro, audio, "no `audio_input` price");

    let claude = path("anthropic/models/claude-opus-5@default:streamRawPredict");
    let stream = events(&[
        json!({ "message": reply(json!({ "output_tokens": 1 })) }),
        json!({ "usage": { "output_tokens": 10_000 } }),
    ]);
    vendor.charges_for(
        &claude,
        json!({ "max_tokens": 10_000 }),
        &EVENTS,
        stream,
        0.75,
    );
    let embedded =
        json!({ "embeddings": { "statistics": { "token_count": 50_000 }, "values": [0.1] } });
    let answer = json!({ "predictions": [embedded, embedded] });
    vendor.charges(
        &path("google/models/text-embedding-005:predict"),
        json!({}),
        answer,
        0.01,
    );
}

#[test]
fn bedrock_by_its_own_counts_and_tiers() {
    let mut vendor = Vendor::new("bedrock");
    let arn =
        "arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Ainference-profile%2Feu.anthropic.claude-opus-5";
    // 0.75 + 0.5 × 0.1 + 6.25 × 0.04 + 10 × 0.06
    let answer = json!({ "usage": {
        "inputTokens": 100_000, "outputTokens": 10_000, "cacheReadInputTokens": 100_000, "cacheWriteInputTokens": 100_000,
        "cacheDetails": [{ "ttl": "1h", "inputTokens": 60_000 }, { "ttl": "5m", "inputTokens": 40_000 }],
    } });
    vendor.charges(&format!("/model/{arn}/converse"), json!({}), answer, 1.65);
    vendor.charges(
        &format!("/model/{arn}/invoke"),
        json!({}),
        reply(json!({})),
        0.75,
    );

    // 1 × 0.1 + 4 × 0.01 = 0.14
    let nova = |action| format!("/model/amazon.nova-pro-v1%3A0/{action}");
    let headers = [
        ("x-amzn-bedrock-input-token-count", "100000"),
        ("x-amzn-bedrock-output-token-count", "10000"),
        ("x-amzn-bedrock-service-tier", "priority"),
    ];
    vendor.charges_for(&nova("invoke"), json!({}), &headers, "{}".into(), 0.245);
    let quick = || json!({ "performanceConfig": { "latency": "optimized" } });
    let answer = json!({ "usage": { "inputTokens": 100_000, "outputTokens": 10_000 } });
    vendor.charges(&nova("converse"), quick(), answer, 0.175);
    vendor.refuses(
        &format!("/model/{arn}/converse"),
        quick(),
        "`optimized` under `tiers`",
    );
}

#[test]
fn a_call_reserves_for_its_tier_and_its_advisor() {
    let origin = Origin::ok();
    let gateway = Gateway::start(
        &(api(
            origin.address,
            "preset: anthropic\nlimits: { spend: 0.4, ceiling: 1000 }",
        ) + PRICES),
    );
    let ask = |more: &str| {
        let call = format!(r#"{{"model":"claude-opus-5","max_tokens":10000{more}}}"#);
        let request = post(MESSAGES, &call).header("content-type", "application/json");
        gateway.client("a.test", Http::H1).send(request)
    };
    ask(r#","speed":"fast""#).assert_refused(429, "budget_spent");
    let advisor =
        r#"{"type":"advisor_20260301","model":"claude-opus-5","max_tokens":5000,"max_uses":2}"#;
    ask(&format!(r#","tools":[{advisor}]"#)).assert_refused(429, "budget_spent");
    ask("").assert_ok();
}

/// The `response` record of a call whose response is `stream`, and so has no final report.
fn unfinished(preset: &str, path: &str, call: &Value, stream: &[Value]) -> Value {
    let vendor = Vendor::new(preset);
    let mut client = vendor.gateway.client("a.test", Http::H1);
    let request = post(path, &call.to_string()).header("content-type", "application/json");
    let exchange = client.start(request);
    let mut seen = vendor.origin.next_request();
    seen.body.rest();
    seen.reply(200, &EVENTS, events(stream));
    exchange.reply().assert_ok();
    vendor.gateway.event("response", 0)
}

#[test]
fn text_is_reserved_for_whatever_media_stands_beside_it() {
    let text = "A".repeat(100_000);
    let image = |bytes: Value| json!({ "source": { "bytes": bytes } });
    let nested = image(json!({ "image": image(json!(text)) }));
    let call = json!({ "model": "gpt-6", "max_tokens": 1, "text": text, "image": nested });
    for (preset, path, least) in [
        ("openai", "/v1/chat/completions", 200_000),
        ("bedrock", "/model/nova/invoke", 105_000),
    ] {
        let tokens = unfinished(preset, path, &call, &[])["tokens"].as_u64();
        assert!(
            (least..least + 200).contains(&tokens.unwrap()),
            "{tokens:?}"
        );
    }
}

#[test]
fn a_document_costs_its_bytes_unless_the_input_was_reported() {
    let source =
        json!({ "type": "base64", "media_type": "application/pdf", "data": "A".repeat(500_000) });
    let call = json!({ "model": "haiku", "max_tokens": 1, "messages": [{ "content": [{ "source": source }] }] });
    let started = json!({ "message": { "usage": { "input_tokens": 900, "output_tokens": 1 } } });
    for (stream, least) in [(vec![], 500_000), (vec![started], 32_000)] {
        let tokens = unfinished("anthropic", MESSAGES, &call, &stream)["tokens"].as_u64();
        assert!(
            (least..least + 200).contains(&tokens.unwrap()),
            "{tokens:?}"
        );
    }
}

#[test]
fn searches_are_reserved_for() {
    let claude = |tool| json!({ "model": "haiku", "tools": [tool] });
    let cached = json!([{ "type": "web_search", "external_web_access": false }]);
    for (preset, path, call, fees) in [
        (
            "anthropic",
            MESSAGES,
            claude(json!({ "type": "web_search_20250305", "max_uses": 50 })),
            0.5,
        ),
        (
            "anthropic",
            MESSAGES,
            claude(json!({ "type": "web_search_20250305" })),
            0.1,
        ),
        (
            "anthropic",
            MESSAGES,
            claude(json!({ "type": "code_execution_20250825" })),
            0.0,
        ),
        (
            "openai",
            "/v1/responses",
            json!({ "model": "gpt-6", "tools": cached, "max_tool_calls": 30 }),
            0.3,
        ),
        (
            "gemini",
            "/v1/models/gemini-3-pro:generateContent",
            json!({ "tools": [{ "googleSearch": {} }] }),
            0.14,
        ),
    ] {
        // Tokens are free here, so that only the fees are left.
        let origin = Origin::ok();
        let policy = api(
            origin.address,
            &format!("preset: {preset}\nlimits: {{ spend: 1 }}"),
        );
        let gateway = Gateway::start(&(policy + "prices: { '*': { input: 0, output: 0 } }\n"));
        let request = post(path, &call.to_string()).header("content-type", "application/json");
        gateway.client("a.test", Http::H1).send(request).assert_ok();
        assert_eq!(gateway.event("response", 0)["spend"], fees, "{call}");
    }
}
