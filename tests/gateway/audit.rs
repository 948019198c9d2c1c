//! Nothing leaves unrecorded, and a sandbox cannot flood the log or the metrics.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_request_is_on_record_before_the_origin_is_dialled() {
    let origin = RawOrigin::start();
    let keys = "allow: [{ name: send, request: POST /v1/* }]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    let _exchange = client.start(post("/v1/x?q=1", "hello"));
    let _connection = origin.accept();
    let record = &gateway.events("request")[0];
    let expected = json!({
        "service": "api", "method": "POST", "host": "a.test", "port": 443, "path": "/v1/x",
        "verdict": "allow", "rule": "api.send", "code": null, "secret": "key",
    });
    assert_fields(record, expected);
    assert_has(record["client"].as_str().unwrap(), "127.0.0.1");
    for field in ["id", "sandbox", "sandbox_id", "role"] {
        assert!(record.get(field).is_some(), "no {field} in {record}");
    }
}

#[test]
fn the_log_tells_a_whole_run_in_order() {
    let origin = Origin::ok();
    let policy = api(origin.address, "allow: [POST /ok]");
    let mut gateway = Gateway::start(&policy);
    let mut client = gateway.client("a.test", Http::H1);
    client.send(post("/ok", "hello")).assert_ok();
    let response = gateway.event("response", 0);
    client.send(get("/no")).assert_refused(403, "no_rule");
    gateway.stop();

    let records = gateway.audit();
    let is_checkpoint = |record: &Value| record["event"] == "checkpoint";
    assert_fields(&records[0], json!({ "reason": "start" }));
    assert_fields(records.last().unwrap(), json!({ "reason": "stop" }));
    let plain: Vec<_> = records.iter().filter(|r| !is_checkpoint(r)).collect();
    let events: Vec<_> = plain.iter().map(|record| &record["event"]).collect();
    assert_eq!(
        events,
        ["start", "policy", "request", "response", "request", "stop"]
    );
    let first = records[0]["seq"].as_u64().unwrap();
    for (seq, record) in (first..).zip(&records) {
        let instance = records[0]["instance"].as_str().unwrap();
        assert_fields(record, json!({ "v": 1, "seq": seq, "instance": instance }));
        humantime::parse_rfc3339(record["time"].as_str().unwrap()).unwrap();
    }
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, policy.as_bytes());
    assert_eq!(plain[1]["sha256"], hex::encode(digest));
    let expected = json!({
        "id": plain[2]["id"], "status": 200, "bytes_up": 5, "bytes_down": 2, "masked": 0,
        "code": null,
    });
    assert_fields(&response, expected);
    assert!(response["duration_ms"].is_number());
    assert_fields(
        plain[4],
        json!({ "verdict": "deny", "code": "no_rule", "secret": null }),
    );
    assert_ne!(plain[2]["id"], plain[4]["id"]);
}

#[test]
fn a_restart_appends_even_after_a_torn_line() {
    let origin = Origin::ok();
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let mut gateway = setup.file("audit.jsonl", "{\"v\":1,\"ti").start();
    gateway.get("/first").assert_ok();
    gateway.restart();
    gateway.get("/second").assert_ok();
    gateway.stop();
    let log = gateway.setup.read("audit.jsonl");
    assert_eq!(log.lines().next(), Some("{\"v\":1,\"ti"));
    let records = log
        .lines()
        .skip(1)
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let paths: Vec<_> = records
        .filter_map(|record| record.get("path").cloned())
        .collect();
    assert_eq!(paths, ["/first", "/second"]);
}

#[test]
fn values_stay_out_of_the_log_and_paths_are_masked_and_truncated() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [POST /ok/**]"));
    let mut client = gateway.client("a.test", Http::H1);
    for prefix in ["/ok", "/no", "/ok/.."] {
        let call = post(
            &format!("{prefix}/{SECRET}/x?q=private-query"),
            "private-body",
        );
        let mut client = gateway.client("a.test", Http::H2);
        client.send(call.header("x-note", "private-header"));
    }
    gateway
        .client("b.test", Http::H1)
        .send(get(&format!("/{SECRET}")));
    client.send(get(&format!("/{}", "x".repeat(30_000))));
    gateway.event("request", 4);
    for output in [gateway.setup.read("audit.jsonl"), gateway.stderr()] {
        assert_lacks(&output, "private-");
        assert_lacks(&output, SECRET_CORE);
        assert!(output.lines().all(|line| line.len() < 10_000));
    }
}

#[test]
fn a_flood_of_refusals_is_counted_and_grows_neither_log_nor_metrics() {
    const FLOOD: u64 = 10_000;
    let origin = Origin::ok();
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let mut gateway = setup.flags("--log-level info").start();
    let mut raw = gateway.raw();
    let mut refuse = |n| {
        let host = format!("h{n}.b.test");
        let reply = raw.ask(&format!("M{n} http://{host}/{n}"), &host);
        reply.assert_refused(403, "no_rule");
    };
    refuse(0);
    let series = || gateway.admin_get("/metrics").text().lines().count();
    let before = series();
    (1..FLOOD).for_each(refuse);
    assert_eq!(series(), before);
    let labels = ["verdict=\"deny\"", "code=\"no_rule\""];
    assert_eq!(gateway.metric("keystile_requests_total", &labels), FLOOD);

    gateway.get("/allowed").assert_ok();
    gateway.stop();
    let mut listed = gateway.events("request");
    assert_eq!(listed.pop().unwrap()["path"], "/allowed");
    let summaries = gateway.events("refusals");
    let counted: u64 = summaries.iter().map(|s| s["count"].as_u64().unwrap()).sum();
    assert!(listed.len() >= 200 && counted > 0);
    assert_eq!(listed.len() as u64 + counted, FLOOD);
    assert!(gateway.stderr().lines().count() < listed.len() + 100);
}

#[test]
fn a_dead_audit_sink_refuses_requests_and_fails_readiness() {
    let origin = Origin::ok();
    let db = service("db", "db.test:5432", origin.address, "tunnel: true");
    let setup = Setup::new(&(api(origin.address, ALLOW_ALL) + &db));
    let mut gateway = setup.flags("--audit-log -").start();
    gateway.get("/recorded").assert_ok();
    let mut lines = BufReader::new(gateway.take_stdout()).lines();
    assert!(lines.any(|line| line.unwrap().contains("\"response\"")));
    drop(lines);

    // A child that another test is starting may hold the pipe open for a moment.
    wait_until("the pipe is seen to be closed", || {
        gateway.get("/").status != 200
    });
    let before = (origin.seen().len(), origin.connections());
    gateway.get("/").assert_refused(503, "audit_unavailable");
    let reply = gateway.raw().ask("CONNECT db.test:5432", "db.test:5432");
    reply.assert_refused(503, "audit_unavailable");
    assert_eq!((origin.seen().len(), origin.connections()), before);
    assert_eq!(gateway.admin_get("/readyz").status, 503);
    gateway.admin_get("/healthz").assert_ok();
}

#[test]
fn a_log_that_cannot_be_opened_stops_the_start() {
    let setup = Setup::new("version: 1\n");
    let refused = setup
        .run("serve --audit-log keystile.yaml/log")
        .assert_exit(2);
    assert_has(&refused.stderr, "keystile.yaml/log");
}

#[test]
fn requests_are_counted_by_service_verdict_and_code() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [GET /ok]\ndeny: [GET /no]"));
    for path in ["/ok", "/ok", "/no"] {
        gateway.get(path);
    }
    let count = |label| {
        gateway.metric(
            "keystile_requests_total",
            &["service=\"api\"", "role=", label],
        )
    };
    wait_until("both calls are counted", || count("verdict=\"allow\"") == 2);
    assert_eq!(
        (count("verdict=\"deny\""), count("code=\"denied\"")),
        (1, 1)
    );
    assert_lacks(&gateway.admin_get("/metrics").text(), SECRET_CORE);
}

#[test]
fn verify_names_the_first_line_that_was_tampered_with() {
    let origin = Origin::ok();
    let mut gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    gateway.get("/first").assert_ok();
    gateway.restart();
    gateway.get("/second").assert_ok();
    gateway.stop();
    let log = gateway.setup.read("audit.jsonl");
    let copy = tempfile::NamedTempFile::new().unwrap();
    let verify = |text: &str, status| {
        std::fs::write(copy.path(), text).unwrap();
        let command = format!("audit verify {}", copy.path().display());
        gateway.setup.run(&command).assert_exit(status).stdout
    };
    assert_has(&verify(&log, 0), "1 chain(s)");
    verify(&format!("\u{feff}{}", log.replace('\n', "\r\n")), 0);
    assert_has(&verify(log.split_at(log.len() - 20).0, 0), "cut short");

    let lines: Vec<_> = log.lines().collect();
    let at = lines.iter().position(|l| l.contains("/first")).unwrap();
    let (mut removed, mut moved, mut doubled) = (lines.clone(), lines.clone(), lines.clone());
    removed.remove(at);
    moved.swap(at, at + 1);
    doubled.insert(at, lines[at - 1]);
    let edits = [removed, moved, doubled].map(|lines| lines.join("\n"));
    for text in edits.iter().chain([&log.replace("/first", "/other")]) {
        assert_has(&verify(text, 1), &format!(":{}: record", at + 1));
    }
    assert_has(&verify(&lines[1..].join("\n"), 1), "head was removed");
    assert_has(
        &verify(&log.replacen('\n', &format!("\n{}\x0c\n", lines[at]), 1), 1),
        ":2: ",
    );

    // The hash needs no key, so anybody can add a record that chains.
    let last: serde_json::Value = serde_json::from_str(lines[lines.len() - 1]).unwrap();
    let (instance, seq) = (&last["instance"], last["seq"].as_u64().unwrap() + 1);
    let forged = format!(
        r#"{{"v":1,"instance":{instance},"seq":{seq},"time":{},"event":"request""#,
        last["time"]
    );
    let hashed = [
        hex::decode(last["hash"].as_str().unwrap()).unwrap(),
        forged.clone().into(),
    ]
    .concat();
    let hash = hex::encode(aws_lc_rs::digest::digest(
        &aws_lc_rs::digest::SHA256,
        &hashed,
    ));
    assert_has(
        &verify(&format!("{log}{forged},\"hash\":\"{hash}\"}}\n"), 1),
        "follows the shutdown",
    );
}

#[test]
fn a_deleted_log_that_cannot_be_made_again_refuses_requests() {
    let origin = Origin::ok();
    let setup = Setup::new(&api(origin.address, ALLOW_ALL)).file("logs/audit.jsonl", "");
    let gateway = setup.env("KEYSTILE_AUDIT_LOG", "logs/audit.jsonl").start();
    std::fs::remove_dir_all(gateway.setup.path("logs")).unwrap();
    wait_until("requests are refused", || gateway.get("/x").status == 503);
    std::fs::create_dir(gateway.setup.path("logs")).unwrap();
    wait_until("requests are served", || {
        gateway.get("/again").status == 200
    });
    assert_has(&gateway.setup.read("logs/audit.jsonl"), "/again");
}
