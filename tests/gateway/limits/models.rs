//! Tokens and money: reserved before a call, and settled by the provider's report.

use std::io::Write;

use serde_json::json;

use super::*;

const CALL: &str = r#"{"model":"m-1","max_tokens":500,"messages":[]}"#;
const RESERVED: usize = CALL.len() + 500;
const ANSWER: &str = r#"{"type":"message","usage":{"input_tokens":10,"output_tokens":20,"cache_read_input_tokens":100,"cache_creation_input_tokens":1000}}"#;
const JSON: (&str, &str) = ("content-type", "application/json");
const EVENTS: (&str, &str) = ("content-type", "text/event-stream");

fn metered(origin: &Origin, meter: &str, limits: &str) -> Gateway {
    let policy = with_role(origin, &format!("{ALLOW_ALL}\nmeter: {meter}"), limits);
    let price = "{ input: 3, output: 15, cache_read: 0.3, cache_write: 3.75 }";
    Gateway::start(&format!("{policy}prices:\n  m-*: {price}\n"))
}

fn client(gateway: &Gateway) -> Client {
    gateway.client("a.test", Http::H1)
}

fn ask(gateway: &Gateway, path: &str, body: &str) -> Reply {
    client(gateway).send(post(path, body).header(JSON.0, JSON.1))
}

fn used(gateway: &Gateway) -> Value {
    report(gateway, "sandbox list")[0]["limits"][0]["used"].clone()
}

#[test]
fn a_compressed_report_is_charged_to_the_token_and_at_each_price() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(ANSWER.as_bytes()).unwrap();
    let answer = gzip.finish().unwrap();
    let origin = Origin::start(Http::H1, move |call| {
        call.reply(200, &[JSON, ("content-encoding", "gzip")], &answer);
    });
    for limits in ["{ spend: 1 }", "[]"] {
        let gateway = metered(&origin, "anthropic", limits);
        ask(&gateway, "/v1/messages", CALL).assert_ok();
        let expected = json!({ "tokens": 1130, "spend": 0.00411 });
        assert_fields(&gateway.event("response", 0), expected);
        let labels = ["role=\"agent\"", "kind=\"cache_read\""];
        assert_eq!(gateway.metric("keystile_tokens_total", &labels), 100);
        let listed = (limits != "[]").then_some(0.00411);
        assert_eq!(used(&gateway), json!(listed));
    }
}

#[test]
fn a_call_in_flight_holds_its_reservation_and_a_crash_keeps_it() {
    let origin = Origin::scripted(Http::H1);
    let mut gateway = metered(&origin, "anthropic", "{ tokens: 1000 }");
    let mut first = client(&gateway);
    let _waiting = first.start(post("/v1/messages", CALL).header(JSON.0, JSON.1));
    let _call = origin.next_request();
    ask(&gateway, "/v1/messages", CALL).assert_refused(429, "rate_limited");

    let gateway = crash(&mut gateway);
    let reply = ask(&gateway, "/v1/messages", CALL);
    let left = format!("has {} left", 1000 - RESERVED);
    assert_has(&reply.assert_refused(429, "budget_spent").text(), &left);
}

#[test]
fn silence_and_an_abort_cost_the_reservation_and_an_error_nothing() {
    let origin = Origin::scripted(Http::H1);
    let gateway = metered(&origin, "anthropic", "{ tokens: 100000 }");
    let start = || {
        let mut client = client(&gateway);
        let exchange = client.start(post("/v1/messages", CALL).header(JSON.0, JSON.1));
        (client, exchange, origin.next_request())
    };
    let cases = [(200, RESERVED), (529, 0), (400, 0), (504, RESERVED)];
    for (index, (status, tokens)) in cases.into_iter().enumerate() {
        let (_client, exchange, call) = start();
        call.reply(status, &[JSON], "{}");
        assert_eq!(exchange.reply().status, status);
        assert_eq!(gateway.event("response", index)["tokens"], tokens);
    }

    let (client, exchange, mut call) = start();
    let (writer, mut reader) = (call.stream(&[EVENTS]), exchange.stream());
    let event =
        "data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":7}}}\n\n";
    writer.send(event);
    reader.receive(event);
    client.hang_up(None);
    assert_eq!(gateway.event("response", 4)["tokens"], RESERVED);
    assert_eq!(used(&gateway), 3 * RESERVED);
}

#[test]
fn a_call_that_never_left_costs_nothing() {
    let origin = Origin::signed_by(&Authority::root("A stranger"));
    let gateway = metered(&origin, "anthropic", "{ tokens: 1000 }");
    ask(&gateway, "/v1/messages", CALL).assert_refused(502, "upstream_untrusted");
    gateway.event("response", 0);
    assert_eq!(used(&gateway), 0);
}

#[test]
fn what_cannot_be_metered_or_priced_is_refused_and_free_requests_pass() {
    let origin = Origin::ok();
    let gateway = metered(&origin, "anthropic", "{ spend: 1 }");
    let unpriced = ask(&gateway, "/v1/messages", &CALL.replace("m-1", "new"));
    assert_has(
        &unpriced.assert_refused(403, "denied").text(),
        "no price for `new`",
    );
    ask(&gateway, "/v1/messages/batches", "{}").assert_refused(403, "denied");
    ask(&gateway, "/v1/messages", "{").assert_refused(400, "unreadable_body");
    gateway.get("/v1/models").assert_ok();
    assert_eq!(origin.targets(), ["/v1/models"]);
}

#[test]
fn an_openai_stream_is_asked_for_usage_and_reserves_the_ceiling() {
    let origin = Origin::scripted(Http::H1);
    let gateway = metered(&origin, "openai", "{ tokens: 5000, ceiling: 4000 }");
    let body = r#"{"model":"m-1","stream":true}"#;
    let mut client = client(&gateway);
    let exchange = client.start(post("/v1/chat/completions", body).header(JSON.0, JSON.1));
    let mut call = origin.next_request();
    let sent: Value = serde_json::from_slice(&call.body.rest()).unwrap();
    let options = json!({ "include_usage": true });
    let expected = json!({ "model": "m-1", "stream": true, "stream_options": options });
    assert_eq!(sent, expected);
    assert_eq!(used(&gateway), 4000 + body.len());
    let usage = json!({ "choices": [], "usage": { "prompt_tokens": 8, "completion_tokens": 9 } });
    let chunk = |usage| format!("data: {{\"choices\":[{{}}]{usage}}}\n\n");
    let stream = format!(
        "{}data: {usage}\n\ndata: [DONE]\n\n",
        chunk(r#","usage":null"#)
    );
    call.reply(200, &[EVENTS], stream);
    assert_eq!(
        exchange.reply().assert_ok().text(),
        chunk("") + "data: [DONE]\n\n"
    );
    assert_eq!(used(&gateway), 17);
}

#[test]
fn a_client_that_asks_for_usage_itself_gets_it() {
    let stream = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":8}}\n\ndata: [DONE]\n\n";
    let origin = Origin::start(Http::H1, move |call| call.reply(200, &[EVENTS], stream));
    let gateway = metered(&origin, "openai", "{ tokens: 50000 }");
    let body = r#"{"model":"m-1","stream":true,"stream_options":{"include_usage":true}}"#;
    assert_eq!(
        ask(&gateway, "/v1/chat/completions", body)
            .assert_ok()
            .text(),
        stream
    );
    assert_eq!(used(&gateway), 8);
}

#[test]
fn a_screenshot_fits_a_budget_that_is_smaller_than_its_bytes() {
    let origin = Origin::start(Http::H1, |mut call| {
        call.body.rest();
        call.reply(200, &[JSON], ANSWER);
    });
    let gateway = metered(&origin, "anthropic", "{ tokens: 500000 }");
    let source =
        json!({ "type": "base64", "media_type": "image/png", "data": "A".repeat(800_000) });
    let message = json!({ "role": "user", "content": [{ "type": "image", "source": source }] });
    let call = json!({ "model": "m-1", "max_tokens": 500, "messages": [message] });
    ask(&gateway, "/v1/messages", &call.to_string()).assert_ok();
    assert_eq!(used(&gateway), 1130);
}
