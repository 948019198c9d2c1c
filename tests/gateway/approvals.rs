//! A request under an `ask` rule goes out once, and only after a person has said yes to it.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str =
    "allow: [ANY /**]\nask: [{ name: pay, request: POST /pay, message: Money moves }]";

fn policy(origin: &Origin, approvals: &str) -> String {
    api(origin.address, RULES) + &format!("approvals: {{ {approvals} }}\n")
}

/// Runs `keystile approvals ...`, which finds the gateway by its state folder alone.
fn approvals(gateway: &Gateway, args: &str) -> CommandOutput {
    gateway
        .setup
        .run_without("KEYSTILE_ADMIN", &format!("approvals {args}"))
}

fn waiting(gateway: &Gateway) -> Vec<Value> {
    serde_json::from_str(&approvals(gateway, "list --json").assert_exit(0).stdout).unwrap()
}

fn first_waiting(gateway: &Gateway) -> String {
    wait_until("a request waits", || !waiting(gateway).is_empty());
    waiting(gateway)[0]["id"].as_str().unwrap().into()
}

fn pay(gateway: &Gateway, body: &str) -> Reply {
    gateway.client("a.test", Http::H1).send(post("/pay", body))
}

#[track_caller]
fn pending_id(reply: &Reply) -> String {
    let error = reply.assert_refused(403, "approval_pending").error();
    error["approval_id"].as_str().unwrap().into()
}

fn actions(gateway: &Gateway) -> Vec<Value> {
    gateway
        .events("approval")
        .iter()
        .map(|event| event["action"].clone())
        .collect()
}

#[test]
fn a_held_request_is_shown_and_completes_when_approved() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, ""));
    let body = format!("{{\"amount\":5,\"note\":\"\u{202e}{SECRET}\"}}");
    let mut client = gateway.client("a.test", Http::H2);
    let held = client.start(post("/pay?to=bob", &body).header("content-type", "application/json"));
    let id = first_waiting(&gateway);
    let shown = approvals(&gateway, &format!("show {id}"))
        .assert_exit(0)
        .stdout;
    for text in [
        "anonymous",
        "api.pay",
        "Money moves",
        "https://a.test/pay?to=bob",
        "\"amount\": 5",
        "\\u{202e}",
    ] {
        assert_has(&shown, text);
    }
    assert_lacks(&shown, SECRET_CORE);
    assert_eq!(origin.connections(), 0);

    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    held.reply().assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
    assert_fields(
        &gateway.event("request", 0),
        json!({ "verdict": "ask", "approval": id, "code": null }),
    );
    assert_eq!(actions(&gateway), ["requested", "approved", "used"]);
    assert_eq!(gateway.event("approval", 1)["operator"], "admin");
    assert_lacks(&gateway.setup.read("audit.jsonl"), "bob");
    approvals(&gateway, &format!("approve {id}")).assert_exit(1);
}

#[test]
fn an_agent_cannot_fill_or_steer_the_approvers_terminal() {
    let origin = Origin::ok();
    let policy = api(origin.address, "ask: [POST /**]") + "approvals: { hold: 1ms }\n";
    let gateway = Gateway::start(&policy);
    let target = format!("/pay/{}?q={}", "x".repeat(2000), "y".repeat(60_000));
    let mut client = gateway.client("a.test", Http::H1);
    let id = pending_id(&client.send(post(&target, "\u{9b}2J\u{202e}")));
    let run = |args: &str| approvals(&gateway, args).assert_exit(0).stdout;

    let shown = run(&format!("show {id}"));
    let (theirs, ours) = shown.split_once("\nid ").unwrap();
    assert_has(theirs, &format!("  | https://a.test{target}"));
    for text in [ours, &run("list")] {
        assert_has(text, "https://a.test/pay/xxx");
        assert_has(text, "more bytes)");
        assert!(text.len() < 1000, "{}", text.len());
    }
    let json = run(&format!("show {id} --json"));
    assert!(json.is_ascii());
    assert_has(&json, "\\u009b2J\\u202e");
}

#[test]
fn watch_ends_on_a_wrong_token() {
    let gateway = Gateway::start(&policy(&Origin::ok(), ""));
    gateway.setup.write("wrong", "not-the-token");
    let watch = approvals(&gateway, "watch --admin-token-file wrong").assert_exit(2);
    assert_has(&watch.stderr, "token");
}

#[test]
fn an_approval_survives_a_restart_and_covers_only_the_identical_retry_once() {
    let origin = Origin::ok();
    let mut gateway = Gateway::start(&policy(&origin, "hold: 1ms"));
    let id = pending_id(&pay(&gateway, "amount=5"));
    assert_eq!(pending_id(&pay(&gateway, "amount=5")), id);
    gateway.restart();
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    assert_ne!(pending_id(&pay(&gateway, "amount=500")), id);
    let with = |name, value| {
        gateway
            .client("a.test", Http::H1)
            .send(post("/pay", "amount=5").header(name, value))
    };
    assert_ne!(pending_id(&with("x-account", "other")), id);
    assert_eq!(origin.connections(), 0);
    with("idempotency-key", "second-try").assert_ok();
    assert_ne!(pending_id(&pay(&gateway, "amount=5")), id);
    assert_eq!(origin.targets(), ["/pay"]);
}

#[test]
fn of_copies_that_race_for_an_approval_one_goes_out() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, "hold: 1ms"));
    let id = pending_id(&pay(&gateway, "x"));
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    let mut client = gateway.client("a.test", Http::H2);
    let copies: Vec<_> = (0..30).map(|_| client.start(post("/pay", "x"))).collect();
    let statuses: Vec<_> = copies.into_iter().map(|copy| copy.reply().status).collect();
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 1);
    assert_eq!((origin.seen().len(), waiting(&gateway).len()), (1, 1));
}

#[test]
fn a_rejection_reaches_the_agent_and_its_retry() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, ""));
    let mut client = gateway.client("a.test", Http::H1);
    let held = client.start(post("/pay", "x"));
    let id = first_waiting(&gateway);
    approvals(&gateway, &format!("reject {id} --reason too-much")).assert_exit(0);
    for reply in [held.reply(), pay(&gateway, "x")] {
        assert_has(
            &reply.assert_refused(403, "approval_rejected").text(),
            "too-much",
        );
    }
    assert_fields(
        &gateway.event("request", 0),
        json!({ "verdict": "ask", "rule": "api.pay" }),
    );
    assert_eq!(origin.connections(), 0);
}

#[test]
fn no_answer_is_a_rejection() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, "hold: 2s, expire: 2s"));
    let mut reply = pay(&gateway, "x");
    if reply.header("keystile-refusal") == ["approval_pending"] {
        reply = pay(&gateway, "x");
    }
    assert_has(
        &reply.assert_refused(403, "approval_rejected").text(),
        "nobody answered",
    );
    assert_eq!(gateway.event("approval", 1)["action"], "expired");
    assert_eq!(origin.connections(), 0);
}

#[test]
fn nothing_is_sent_for_a_client_that_has_left() {
    for http in [Http::H1, Http::H2] {
        let origin = Origin::ok();
        let gateway = Gateway::start(&policy(&origin, ""));
        let mut client = gateway.client("a.test", http);
        let held = client.start(post("/pay", "x"));
        let id = first_waiting(&gateway);
        client.hang_up(Some(held));
        wait_until("the client is gone", || {
            gateway.metric("keystile_connections", &[]) == 0
        });
        approvals(&gateway, &format!("approve {id}")).assert_exit(0);
        // The approval is still there for the retry, so the first request did not use it.
        pay(&gateway, "x").assert_ok();
        assert_eq!(origin.seen().len(), 1);
    }
}

#[test]
fn the_policy_is_judged_again_after_the_wait() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, ""));
    let mut client = gateway.client("a.test", Http::H1);
    let held = client.start(post("/pay", "x"));
    let id = first_waiting(&gateway);
    gateway.reload(&(policy(&origin, "") + "block: [a.test]\n"));
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    held.reply().assert_refused(403, "blocked");
    assert_eq!(origin.connections(), 0);
}

#[test]
fn a_grant_covers_its_rule_and_no_other() {
    let origin = Origin::ok();
    let rules = |first, second| {
        api(
            origin.address,
            &format!("ask: [POST {first}, POST {second}]"),
        ) + "approvals: { hold: 1ms }\n"
    };
    let gateway = Gateway::start(&rules("/pay", "/wipe"));
    let id = pending_id(&pay(&gateway, "1"));
    approvals(&gateway, &format!("approve {id} --for soon")).assert_exit(2);
    approvals(&gateway, &format!("approve {id} --for 15m")).assert_exit(0);
    pay(&gateway, "2").assert_ok();
    pay(&gateway, "3").assert_ok();
    let wipe = || gateway.client("a.test", Http::H1).send(post("/wipe", ""));
    pending_id(&wipe());
    // The rule asks about this spelling only out of doubt, which the grant does not settle.
    pending_id(&gateway.client("a.test", Http::H1).send(post("/PAY", "4")));
    // Now the other rule is `ask[0]`.
    gateway.reload(&rules("/wipe", "/pay"));
    pending_id(&wipe());
    assert_eq!(origin.targets(), ["/pay", "/pay"]);
}

#[test]
fn a_sandbox_cannot_flood_the_queue_or_answer_itself() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, "hold: 1ms"));
    let ids: Vec<_> = (0..20)
        .map(|n| pending_id(&pay(&gateway, &n.to_string())))
        .collect();
    pay(&gateway, "one more").assert_refused(503, "overloaded");
    let approve = format!("POST /v1/approvals/{}/approve", ids[0]);
    assert_eq!(
        RawConnection::connect(gateway.admin)
            .ask(&approve, &gateway.admin.to_string())
            .status,
        401
    );
    gateway.get("/other").assert_ok();
    wait_until("the gauge is right", || {
        gateway.metric("keystile_approvals_waiting", &[]) == 20
    });
}

#[test]
fn a_drain_tells_held_clients_to_retry() {
    let origin = Origin::ok();
    let mut gateway = Gateway::start(&policy(&origin, "hold: 5m"));
    let mut client = gateway.client("a.test", Http::H1);
    let held = client.start(post("/pay", "x"));
    let id = first_waiting(&gateway);
    gateway.stop();
    assert_eq!(pending_id(&held.reply()), id);
}

fn announced(format: &str) -> (String, Vec<String>) {
    let (sender, heard) = std::sync::mpsc::channel();
    let hook = Origin::plain(move |mut call| {
        let signature = call
            .seen
            .header("keystile-signature")
            .into_iter()
            .map(String::from)
            .collect();
        sender.send((text(&call.body.rest()), signature)).unwrap();
        call.ok();
    });
    let origin = Origin::ok();
    let policy = api(origin.address, "ask: [POST /**]").replace(
        "secrets:\n",
        "secrets:\n  url: { env: HOOK }\n  signer: { env: SIGNER }\n",
    ) + &format!(
        "approvals: {{ hold: 1ms, webhook: {{ url: url, secret: signer, format: {format} }} }}\n"
    );
    let gateway = Setup::new(&policy)
        .env("HOOK", &format!("http://{}/hook", hook.address))
        .env("SIGNER", "signing-key")
        .start();
    pending_id(
        &gateway
            .client("a.test", Http::H1)
            .send(post("/*hi*/@channel?private=1", "private")),
    );
    heard.recv_timeout(TEST_TIMEOUT).unwrap()
}

#[test]
fn the_webhook_is_signed_and_has_no_query_or_body() {
    use aws_lc_rs::hmac;
    let (body, signature) = announced("plain");
    let (time, tag) = signature[0]
        .strip_prefix("t=")
        .unwrap()
        .split_once(",v1=")
        .unwrap();
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"signing-key");
    hmac::verify(
        &key,
        format!("{time}.{body}").as_bytes(),
        &hex::decode(tag).unwrap(),
    )
    .unwrap();
    let expected = json!({ "event": "approval_requested", "url": "https://a.test/*hi*/@channel" });
    assert_fields(&serde_json::from_str(&body).unwrap(), expected);
    assert_lacks(&body, "private");
}

#[test]
fn slack_gets_the_agents_words_as_plain_text_only() {
    let message: Value = serde_json::from_str(&announced("slack").0).unwrap();
    assert_lacks(&message["text"].to_string(), "channel");
    let blocks = message["blocks"].as_array().unwrap().iter();
    let quoting: Vec<_> = blocks
        .filter(|block| block.to_string().contains("@channel"))
        .collect();
    assert_eq!(quoting.len(), 1);
    assert_eq!(quoting[0]["text"]["type"], "plain_text");
}

#[test]
fn a_retry_cannot_shed_an_approved_header() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, "hold: 1ms"));
    let send = |request| gateway.client("a.test", Http::H1).send(request);
    let dry_run = || post("/pay", "x").header("x-dry-run", "true");
    let id = pending_id(&send(dry_run()));
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    assert_ne!(
        pending_id(&send(dry_run().header("connection", "x-dry-run"))),
        id
    );
    assert_eq!(origin.connections(), 0);
}

#[test]
fn an_approval_is_not_spent_on_a_request_that_could_not_be_sent() {
    let origin = Origin::ok();
    let policy =
        api_with_source("{ file: key }", origin.address, RULES) + "approvals: { hold: 1ms }\n";
    let gateway = Gateway::start(&policy);
    let id = pending_id(&pay(&gateway, "x"));
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);
    pay(&gateway, "x").assert_refused(503, "secret_unavailable");
    gateway.setup.write("key", SECRET);
    wait_until("the retry goes through", || {
        pay(&gateway, "x").status == 200
    });
    assert_eq!(origin.seen().len(), 1);
}

#[test]
fn copies_past_the_cap_are_not_kept_waiting() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, "hold: 5m"));
    let mut client = gateway.client("a.test", Http::H2);
    let _copies: Vec<_> = (0..51).map(|_| client.start(post("/pay", "x"))).collect();
    assert_eq!(gateway.event("request", 0)["code"], "approval_pending");
}

#[test]
fn a_held_request_whose_client_leaves_has_a_record() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&policy(&origin, ""));
    let mut client = gateway.client("a.test", Http::H1);
    let held = client.start(post("/pay", "1"));
    let id = first_waiting(&gateway);
    client.hang_up(Some(held));
    assert_fields(
        &gateway.event("request", 0),
        json!({ "verdict": "ask", "code": "client_closed", "approval": id, "rule": "api.pay" }),
    );
}

#[test]
fn an_approval_outlasts_a_closed_port_and_a_client_that_leaves_during_the_dial() {
    let (origin, mute) = (Origin::ok(), RawOrigin::start());
    #[expect(clippy::disallowed_methods, reason = "the test's own port")]
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = { closed }.local_addr().unwrap();
    let at = |address| api(address, RULES) + "approvals: { hold: 1ms }\n";
    let gateway = Gateway::start(&at(closed));
    let id = pending_id(&pay(&gateway, "1"));
    approvals(&gateway, &format!("approve {id}")).assert_exit(0);

    pay(&gateway, "1").assert_refused(502, "upstream_failed");

    gateway.reload(&at(mute.address));
    let mut client = gateway.client("a.test", Http::H1);
    let dialling = client.start(post("/pay", "1"));
    let _handshake = mute.accept();
    client.hang_up(Some(dialling));
    let returned = || {
        actions(&gateway)
            .iter()
            .filter(|a| *a == "returned")
            .count()
    };
    wait_until("the approval is back", || returned() == 2);

    gateway.reload(&at(origin.address));
    pay(&gateway, "1").assert_ok();
    assert_ne!(pending_id(&pay(&gateway, "1")), id);
    assert_eq!(origin.targets(), ["/pay"]);
}
