//! A new policy reaches open connections and streams; a broken one reaches nothing.

use crate::support::*;

#[test]
fn a_changed_file_is_taken_without_a_signal() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [GET /old]"));
    let edited = api(origin.address, "allow: [GET /new]").replace('\n', "\r\n");
    gateway
        .setup
        .write("keystile.yaml", &format!("\u{feff}{edited}"));
    wait_until("the new rule applies", || gateway.get("/new").status == 200);
    gateway.get("/old").assert_refused(403, "no_rule");
    assert_ne!(
        gateway.event("policy", 0)["sha256"],
        gateway.event("policy", 1)["sha256"]
    );
}

#[test]
fn a_removed_rule_ends_its_streams_and_spares_the_others() {
    for (http, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, "allow: [GET /stays, GET /goes]"));
        let mut clients = [(); 4].map(|()| gateway.client("a.test", http));
        let [idle, waiting, first, second] = &mut clients;
        let exchange = idle.start(get("/goes"));
        origin.next_request().ok();
        exchange.reply().assert_ok();
        let (unanswered, call) = (waiting.start(get("/goes")), origin.next_request());
        let open = |client: &mut Client, path| {
            let exchange = client.start(get(path));
            (origin.next_request().stream(&[]), exchange.stream())
        };
        let (mut goes, mut stays) = (open(first, "/goes"), open(second, "/stays"));

        gateway.reload(&api(origin.address, "allow: [GET /stays]"));
        idle.send(get("/goes")).assert_refused(403, "no_rule");
        unanswered.reply().assert_refused(403, "no_rule");
        call.wait_for_hang_up();
        goes.1.assert_breaks();
        goes.0.wait_for_hang_up();
        stays.0.send("still here\n");
        stays.1.receive("still here\n");
    }
}

#[test]
fn a_removed_rule_ends_an_upload_under_way() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let (upload, _exchange) = client.upload(request("PUT", "/"), None);
    upload.send("start");
    let mut call = origin.next_request();
    gateway.reload("version: 1\n");
    call.body.assert_breaks();
}

#[test]
fn a_stream_that_depends_on_a_header_or_query_survives_a_reload() {
    let origin = Origin::scripted(Http::H1);
    let keys = "allow: [{ request: GET /s, query: { a: b }, headers: { X-Team: blue } }]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/s?a=b").header("x-team", "blue"));
    let (events, mut reply) = (origin.next_request().stream(&[]), exchange.stream());
    gateway.reload(&(api(origin.address, keys) + "block: [b.test]\n"));
    events.send("still here\n");
    reply.receive("still here\n");
}

#[test]
fn a_broken_or_missing_file_leaves_the_last_good_policy_and_says_so() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [GET /ok]"));
    let stale = || gateway.metric("keystile_policy_stale", &[]) == 1;
    assert!(!stale());
    gateway
        .setup
        .write("keystile.yaml", &api(origin.address, "alow: [GET /**]"));
    wait_until("the policy is stale", stale);
    wait_until("the cause is logged", || gateway.stderr().contains("alow"));
    assert!(gateway.metric("keystile_policy_reloads_total", &["result=\"error\""]) >= 1);
    gateway.get("/ok").assert_ok();
    gateway.get("/other").assert_refused(403, "no_rule");
    gateway.admin_get("/readyz").assert_ok();

    gateway
        .setup
        .write("keystile.yaml", &api(origin.address, "allow: [GET /ok]"));
    wait_until("undoing the edit clears the flag", || !stale());

    std::fs::remove_file(gateway.setup.path("keystile.yaml")).unwrap();
    wait_until("the policy is stale again", stale);
    gateway.get("/ok").assert_ok();
}

#[test]
fn an_emergency_block_applies_even_though_it_fails_the_policys_tests() {
    let origin = Origin::ok();
    let tests = "tests: [{ request: GET https://a.test/ok, expect: allow }]\n";
    let policy = api(origin.address, ALLOW_ALL) + tests;
    let gateway = Gateway::start(&policy);
    gateway.reload(&(policy + "block: [a.test]\n"));
    gateway.get("/ok").assert_refused(403, "blocked");
}

#[test]
fn a_file_that_is_still_being_written_is_not_taken() {
    use std::io::Write;
    use std::time::{Duration, Instant};

    let origin = Origin::ok();
    // A writer that the machine held up for long proves nothing, and starts over.
    wait_until("the file is written without a long pause", || {
        let gateway = Gateway::start(&api(origin.address, "allow: [GET /ok]"));
        let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
        let mut file = std::fs::File::create(gateway.setup.path("keystile.yaml")).unwrap();
        let mut pieces = vec![api(origin.address, ALLOW_ALL)];
        pieces.extend(vec!["# more to come\n".to_owned(); 30]);
        pieces.push("    deny: [ANY /admin]\n".into());
        for piece in pieces {
            let began = Instant::now();
            file.write_all(piece.as_bytes()).unwrap();
            longest = longest.max(std::mem::replace(&mut last, began).elapsed());
            std::thread::sleep(Duration::from_millis(100));
        }
        if longest > Duration::from_millis(450) {
            return false;
        }
        wait_until("the whole file applies", || {
            gateway.get("/admin").header("keystile-refusal") == ["denied"]
        });
        gateway.event("policy", 1);
        assert_eq!(gateway.events("policy").len(), 2);
        assert_eq!(origin.connections(), 0);
        true
    });
}

#[test]
fn a_policy_that_lets_out_what_its_own_test_forbids_is_not_served() {
    let origin = Origin::ok();
    let policy = |rules: &str, expect: &str| {
        let test = format!("tests: [{{ request: GET https://a.test/admin, expect: {expect} }}]\n");
        api(origin.address, rules) + &test
    };
    let asks = "ask: [GET /admin]";
    for (rules, expect) in [(ALLOW_ALL, "deny"), (ALLOW_ALL, "ask"), (asks, "deny")] {
        let refused = Setup::new(&policy(rules, expect)).run("serve");
        assert_has(&refused.assert_exit(2).stderr, &format!("expects {expect}"));
    }

    // Stricter than its test is only a warning.
    let gateway = Gateway::start(&policy("allow: [GET /ok]", "ask"));
    (gateway.setup).write("keystile.yaml", &policy(ALLOW_ALL, "ask"));
    wait_until("the policy is stale", || {
        gateway.metric("keystile_policy_stale", &[]) == 1
    });
    assert_has(&gateway.stderr(), "expects ask and gets allow by api.allow");
    gateway.get("/admin").assert_refused(403, "no_rule");
}
