//! What must stay in a sandbox does: the leak guard, and `after` on streams that are already open.

use serde_json::json;

use crate::support::*;

const CANARY: &str = "canary-7Hq2Zx9Lw4Rt8Vb3Nm6K";

fn guarded(origin: &Origin, mode: &str) -> Gateway {
    let policy = api(origin.address, &format!("{ALLOW_ALL}\nleak_guard: {mode}")).replace(
        "secrets:\n",
        "canaries: [bait]\nsecrets:\n  bait: { env: BAIT }\n",
    );
    Setup::new(&policy).env("BAIT", CANARY).start()
}

/// Made here, so that no file holds one.
fn github_token() -> String {
    format!("ghp{}{}", '_', "aB3dE6".repeat(6))
}

#[test]
fn a_leak_in_url_header_or_body_is_refused_before_anything_leaves() {
    let origin = Origin::ok();
    let gateway = guarded(&origin, "refuse");
    let token = github_token();
    let cases = [
        (get(&format!("/x/{token}")), "github_token"),
        (get(&format!("/x?q={CANARY}")), "canary"),
        (get("/x").header("x-note", SECRET), "secret"),
        (post("/x", &base64(&format!("..{CANARY}"))), "canary"),
    ];
    for (index, (request, kind)) in cases.into_iter().enumerate() {
        gateway
            .client("a.test", Http::H1)
            .send(request)
            .assert_refused(403, "leak_detected");
        assert_fields(
            &gateway.event("leak", index),
            json!({ "kind": kind, "action": "refuse" }),
        );
        assert_fields(
            &gateway.event("request", index),
            json!({ "verdict": "deny", "code": "leak_detected" }),
        );
    }
    assert_eq!(origin.connections(), 0);
    let log = gateway.setup.read("audit.jsonl");
    assert_lacks(&log, &token);
    assert_lacks(&log, CANARY);
}

#[test]
fn the_injected_secret_and_a_stripped_key_are_no_leak() {
    let origin = Origin::ok();
    let gateway = guarded(&origin, "refuse");
    let request = post("/x", "plain words").header("authorization", &bearer(&github_token()));
    gateway.client("a.test", Http::H1).send(request).assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
    assert!(gateway.events("leak").is_empty());
}

#[test]
fn record_mode_names_the_kind_and_lets_the_request_go() {
    let origin = Origin::ok();
    let gateway = guarded(&origin, "record");
    gateway
        .client("a.test", Http::H1)
        .send(post(&format!("/{}", github_token()), CANARY))
        .assert_ok();
    assert_fields(
        &gateway.event("leak", 1),
        json!({ "kind": "canary", "action": "record", "id": gateway.event("request", 0)["id"] }),
    );
    assert_lacks(&gateway.setup.read("audit.jsonl"), &github_token());
    assert_eq!(gateway.metric("keystile_leaks_total", &[]), 2);
}

#[test]
fn a_streamed_upload_breaks_off_before_the_matching_bytes() {
    let origin = Origin::scripted(Http::H1);
    let gateway = guarded(&origin, "refuse");
    let mut client = gateway.client("a.test", Http::H2);
    let (upload, exchange) = client.upload(request("POST", "/x"), None);
    let (first, second) = CANARY.split_at(12);
    upload.send("harmless\n");
    let mut call = origin.next_request();
    call.body.receive("harmless\n");
    upload.send(first);
    upload.send(format!("{second}\n"));
    exchange.reply().assert_refused(403, "leak_detected");
    call.body.assert_breaks();
    assert_fields(
        &gateway.event("response", 0),
        json!({ "code": "leak_detected", "bytes_up": 9 }),
    );
}

#[test]
fn a_mark_stops_an_upload_that_was_opened_before_it_until_it_is_cleared() {
    let (billing, web) = (Origin::ok(), Origin::scripted(Http::H1));
    let rules = "allow: [POST /**]\ndeny: { request: ANY /**, after: api }";
    let gateway = Gateway::start(
        &(api(billing.address, ALLOW_ALL) + &service("web", "c.test", web.address, rules)),
    );
    let mut client = gateway.client("c.test", Http::H2);
    let (upload, exchange) = client.upload(request("POST", "/paste"), None);
    upload.send("before");
    let mut call = web.next_request();
    call.body.receive("before");

    gateway.get("/customers").assert_ok();
    upload.send("what it read");

    exchange.reply().assert_refused(403, "denied");
    call.body.assert_breaks();
    assert_eq!(gateway.event("mark", 0)["service"], "api");
    let marks = |args| {
        gateway
            .setup
            .run(&format!("marks {args} --admin {}", gateway.admin))
    };
    assert_has(&marks("list").assert_exit(0).stdout, "anonymous   api");
    marks("clear anonymous").assert_exit(0);
    marks("clear anonymous").assert_exit(1);
    let exchange = client.start(post("/paste", ""));
    web.next_request().ok();
    exchange.reply().assert_ok();
}

#[test]
fn a_leak_is_refused_before_a_person_is_asked() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "ask: [GET /**]\nleak_guard: refuse"));
    gateway
        .get(&format!("/{}", github_token()))
        .assert_refused(403, "leak_detected");
    assert!(gateway.events("approval").is_empty());
    assert_lacks(&gateway.setup.read("audit.jsonl"), &github_token());
}

#[test]
fn a_block_stops_a_request_whose_body_was_still_being_read() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(
        origin.address,
        "allow: { request: POST /**, json: { /a: 1 } }",
    ));
    let mut raw = gateway.raw_tls("a.test");
    raw.send("POST /x HTTP/1.1\r\nHost: a.test\r\nContent-Type: application/json\r\n");
    raw.send("Content-Length: 7\r\nExpect: 100-continue\r\n\r\n");
    assert_has(&raw.head(), "100 Continue");
    let block = format!("block add a.test --admin {}", gateway.admin);
    gateway.setup.run(&block).assert_exit(0);
    raw.send(r#"{"a":1}"#)
        .reply()
        .assert_refused(403, "blocked");
    assert_eq!(origin.connections(), 0);
}

#[test]
fn a_new_after_rule_ends_a_stream_that_it_could_not_mark() {
    let (billing, web) = (Origin::scripted(Http::H1), Origin::ok());
    let policy =
        |rules| api(billing.address, ALLOW_ALL) + &service("web", "c.test", web.address, rules);
    let gateway = Gateway::start(&policy(ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/events"));
    let mut call = billing.next_request();
    let events = call.stream(&[]);
    events.send("one\n");
    let mut stream = exchange.stream();
    stream.receive("one\n");
    gateway.reload(&policy(
        "allow: [ANY /**]\ndeny: { request: ANY /**, after: api }",
    ));
    stream.assert_breaks();
}

#[test]
fn each_leak_counts_once_as_a_refusal_however_it_is_sent() {
    let origin = RawOrigin::start();
    let keys = "allow: { request: ANY /**, websocket: true }\nleak_guard: refuse";
    let role = "services: api, identify: { network: 127.0.0.0/8 }, limits: { refusals: 4 }";
    let gateway = Gateway::start(&format!(
        "{}roles:\n  agent: {{ {role} }}\n",
        api(origin.address, keys)
    ));
    let leak = format!("{}\n", github_token());

    let small = gateway.client("a.test", Http::H1).send(post("/x", &leak));
    small.assert_refused(403, "leak_detected");
    for length in [None, Some(2 * MIB as u64)] {
        let mut client = gateway.client("a.test", Http::H2);
        let (upload, exchange) = client.upload(request("POST", "/x"), length);
        upload.send("harmless\n");
        let _connection = origin.accept_request();
        upload.send(&leak);
        exchange.reply().assert_refused(403, "leak_detected");
    }

    let mut client = gateway.raw_tls("a.test");
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    client.send(format!("GET /ws HTTP/1.1\r\nHost: a.test\r\n{upgrade}"));
    let (mut server, _) = origin.accept_request();
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}"));
    assert_eq!(client.reply().status, 101);
    client.send(
        [
            &[0x81, 0x80 | leak.len() as u8, 0, 0, 0, 0],
            leak.as_bytes(),
        ]
        .concat(),
    );
    assert_eq!(client.rest(), "");
    gateway.get("/x").assert_refused(403, "sandbox_suspended");
}
