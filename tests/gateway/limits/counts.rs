//! Requests, concurrency, uploads and refusals.

use serde_json::json;

use super::*;

/// How many of `tries` requests are let through.
fn admitted(gateway: &Gateway, path: &str, tries: usize) -> usize {
    let mut client = gateway.client("a.test", Http::H1);
    let replies = (0..tries).map(|_| client.send(get(path)).status);
    replies.filter(|status| *status == 200).count()
}

#[test]
fn a_spent_budget_says_stop_and_reaches_no_origin() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&limited(&origin, "{ requests: 2, scope: all }"));
    assert_eq!(admitted(&gateway, "/", 2), 2);
    let reply = gateway.get("/");
    reply.assert_refused(429, "budget_spent");
    assert_eq!(reply.header("x-should-retry"), ["false"]);
    assert_has(&reply.text(), "2 requests (service api, all sandboxes)");
    assert_eq!(origin.seen().len(), 2);
    let expected = json!({ "verdict": "deny", "code": "budget_spent" });
    assert_fields(&gateway.event("request", 2), expected);
    let labels = ["on=\"service api\"", "limit=\"requests\""];
    assert_eq!(gateway.metric("keystile_limit_reached_total", &labels), 1);
    wait_until("the metric shows the budget used up", || {
        gateway.metric("keystile_limit_used_ratio", &labels) == 1
    });
}

#[test]
fn a_rate_says_how_long_to_wait_and_renews() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&limited(&origin, "{ requests: 1, per: 1h }"));
    gateway.get("/").assert_ok();
    let reply = gateway.get("/");
    reply.assert_refused(429, "rate_limited");
    let wait: u64 = reply.header("retry-after")[0].parse().unwrap();
    assert!((3000..=3600).contains(&wait), "{wait}");

    gateway.reload(&limited(&origin, "{ requests: 1, per: 500ms }"));
    wait_until("the limit is met", || gateway.get("/").status == 429);
    wait_until("the limit renews", || gateway.get("/").status == 200);
}

#[test]
fn every_matching_limit_applies_and_a_refusal_costs_nothing() {
    let origin = Origin::ok();
    let rules = "allow:\n  - GET /**\n  - { request: GET /rare, limits: { requests: 1 } }";
    let gateway = Gateway::start(&with_role(&origin, rules, "{ requests: 4, per: 1h }"));
    assert_eq!(admitted(&gateway, "/rare", 5), 1);
    assert_eq!(admitted(&gateway, "/common", 5), 3);
}

#[test]
fn no_reload_restart_or_crash_refunds_budget() {
    let origin = Origin::ok();
    let policy = |before: &str, amount: u32| {
        let rule = format!("{{ request: GET /a, limits: {{ requests: {amount} }} }}");
        api(origin.address, &format!("allow: [{before}{rule}]"))
    };
    let mut gateway = Gateway::start(&policy("", 3));
    assert_eq!(admitted(&gateway, "/a", 9), 3);
    gateway.reload(&policy("GET /b, ", 10));
    assert_eq!(admitted(&gateway, "/a", 2), 2);
    gateway.restart();
    assert_eq!(admitted(&gateway, "/a", 2), 2);
    assert_eq!(admitted(&crash(&mut gateway), "/a", 9), 3);
}

#[test]
fn a_busy_gateway_releases_its_reservations_when_it_stops() {
    let origin = Origin::ok();
    let mut gateway = Gateway::start(&with_role(&origin, ALLOW_ALL, "{ requests: 1000000 }"));
    assert_eq!(admitted(&gateway, "/", 300), 300);
    gateway.restart();
    let expected = json!({ "limit": "requests", "used": 300, "max": 1_000_000 });
    assert_fields(&report(&gateway, "sandbox list")[0]["limits"][0], expected);
}

#[test]
fn two_gateways_on_one_state_folder_admit_exactly_the_limit() {
    let origin = Origin::ok();
    let first = Gateway::start(&limited(&origin, "{ requests: 300 }"));
    let second = beside(&first);
    std::thread::scope(|scope| {
        for gateway in [&first, &second].repeat(4) {
            scope.spawn(move || admitted(gateway, "/", 60));
        }
    });
    assert_eq!(origin.seen().len(), 300);
}

#[test]
fn a_slot_is_held_until_its_exchange_ends_however_it_ends() {
    let origin = Origin::scripted(Http::H1);
    let mut gateway = Gateway::start(&limited(&origin, "{ concurrent: 1 }"));
    let occupy = |gateway: &Gateway| {
        let mut client = gateway.client("a.test", Http::H1);
        let exchange = client.start(get("/"));
        let (writer, reader) = (origin.next_request().stream(&[]), exchange.stream());
        gateway.get("/").assert_refused(429, "rate_limited");
        (client, writer, reader)
    };
    let (_client, writer, mut reader) = occupy(&gateway);
    drop(writer);
    reader.assert_ends();

    let (client, _writer, _reader) = occupy(&gateway);
    client.hang_up(None);
    gateway.event("response", 1);

    let _open = occupy(&gateway);
    occupy(&crash(&mut gateway));
}

#[test]
fn an_upload_is_refused_whole_or_aborted_at_the_limit() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&limited(&origin, "{ upload: 1KB }"));
    let client = || gateway.client("a.test", Http::H2);
    let send = |size: usize| client().send(post("/", &"x".repeat(size)));
    send(600).assert_ok();
    let reply = send(401);
    assert_has(
        &reply.assert_refused(429, "budget_spent").text(),
        "400B left",
    );
    assert_eq!(origin.seen().len(), 1);
    send(400).assert_ok();
    gateway.get("/").assert_ok();

    let origin = Origin::scripted(Http::H1);
    gateway.reload(&limited(&origin, "{ upload: 1010B }"));
    let mut client = client();
    let (writer, exchange) = client.upload(request("POST", "/"), None);
    writer.send("ten bytes!");
    let mut call = origin.next_request();
    call.body.receive("ten bytes!");
    writer.send("x");
    call.body.assert_breaks();
    exchange.reply().assert_refused(429, "budget_spent");
}

#[test]
fn a_tunnel_counts_as_a_request_and_as_an_upload() {
    let origin = RawOrigin::start();
    let keys = "tunnel: true\nlimits: [{ requests: 1 }, { upload: 5B }]";
    let db = service("db", "db.test:5432", origin.address, keys);
    let gateway = Gateway::start(&format!("version: 1\nservices:\n{db}"));
    let (mut client, mut server) = (gateway.tunnel("db.test:5432"), origin.accept());
    client.send("query");
    assert_eq!(server.take(5), b"query");
    client.send("more");
    assert_eq!(server.rest(), "");
    let expected = json!({ "bytes_up": 5, "code": "budget_spent" });
    assert_fields(&gateway.event("response", 0), expected);
    let reply = gateway.raw().ask("CONNECT db.test:5432", "db.test:5432");
    reply.assert_refused(429, "budget_spent");
}

#[test]
fn broken_rules_suspend_a_sandbox_until_its_limit_is_raised() {
    let origin = Origin::ok();
    let keys = "allow: [GET /ok, { request: GET /never, limits: { requests: 0 } }]\ndeny: ANY /no";
    let policy = |amount| with_role(&origin, keys, &format!("{{ refusals: {amount}, per: 1h }}"));
    let mut gateway = Gateway::start(&policy(2));
    assert_eq!(admitted(&gateway, "/never", 5), 0);
    gateway.get("/no").assert_refused(403, "denied");
    let mut client = gateway.client("a.test", Http::H1);
    client.send(get("/ok")).assert_ok();
    client.send(get("/other")).assert_refused(403, "no_rule");
    (client.send(get("/ok"))).assert_refused(403, "sandbox_suspended");
    let events = gateway.events("sandbox");
    let suspensions = events.iter().filter(|e| e["action"] == "suspended");
    assert_eq!(suspensions.count(), 1);

    gateway.restart();
    gateway.get("/ok").assert_refused(403, "sandbox_suspended");
    gateway.reload(&policy(3));
    gateway.get("/ok").assert_ok();
}

#[test]
fn sandboxes_have_their_own_counts_and_may_be_given_lower_limits() {
    let origin = Origin::ok();
    let api = api(origin.address, ALLOW_ALL);
    let limits = "[{ requests: 3 }, { requests: 6, scope: all }]";
    let policy = format!("{api}roles:\n  agent: {{ services: api, limits: {limits} }}\n");
    let gateway = Gateway::start(&policy);
    let admitted = |flags: &str| {
        let sandbox = report(&gateway, &format!("sandbox create --role agent {flags}"));
        let login = base64(&format!("x:{}", sandbox["token"].as_str().unwrap()));
        let mut raw = gateway.raw();
        raw.send(format!(
            "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\nProxy-Authorization: Basic {login}\r\n\r\n"
        ));
        raw.reply().assert_ok();
        let mut raw = raw.tls(gateway.trust(), "a.test").unwrap();
        (0..9)
            .take_while(|_| raw.ask("GET /", "a.test").status == 200)
            .count()
    };
    assert_eq!(admitted("--name a --limit requests=1"), 1);
    assert_eq!(admitted("--name b"), 3);
    assert_eq!(admitted("--name c"), 2);

    let run = |args: &str| (gateway.setup).run(&format!("{args} --admin {}", gateway.admin));
    let raised = run("sandbox create --role agent --limit requests=4").assert_exit(2);
    assert_has(&raised.stderr, "can only lower");
    let table = run("sandbox list").assert_exit(0).stdout;
    for used in [
        "requests 1/1",
        "requests 3/3",
        "requests 2/3",
        "requests 6/6 (shared)",
    ] {
        assert_has(&table, used);
    }
}

#[test]
fn a_limit_that_cannot_work_is_an_error_in_the_policy() {
    let origin = Origin::ok();
    for (limits, words) in [
        ("{ requests: 1, upload: 1MB }", "exactly one of"),
        ("{ per: 1m }", "exactly one of"),
        ("{ requests: -1 }", "a whole number"),
        ("{ upload: 5M }", "expected a size"),
        ("{ requests: 1, per: 60 }", "with its unit"),
        ("{ concurrent: 1, per: 1m }", "has no period"),
        ("{ refusals: 1 }", "belongs on a role"),
        ("{ requests: 1, ceiling: 5 }", "goes with `tokens`"),
        ("[{ requests: 1 }, { requests: 2 }]", "already a limit"),
    ] {
        let checked = Setup::new(&limited(&origin, limits)).run("check");
        assert_has(&checked.assert_exit(2).stderr, words);
    }
}
