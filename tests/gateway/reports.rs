//! `audit report`, `audit show` and `learn`, on a real gateway's log and on damaged ones.

use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn line(time: &str, event: &str, fields: Value) -> String {
    let mut record = json!({ "v": 1, "time": format!("2020-03-{time}Z"), "event": event });
    let Value::Object(fields) = fields else {
        panic!("fields are an object");
    };
    record.as_object_mut().unwrap().extend(fields);
    format!("{record}\n")
}

fn asked(time: &str, id: &str, sandbox: &str, more: Value) -> String {
    let mut fields = json!({
        "id": id, "sandbox": sandbox, "sandbox_id": format!("id-{sandbox}"), "role": "coder",
        "service": "llm", "method": "POST", "scheme": "https", "host": "a.test", "port": 443,
        "path": "/v1/chat", "verdict": "allow",
    });
    for (name, value) in more.as_object().unwrap() {
        fields[name] = value.clone();
    }
    line(time, "request", fields)
}

fn sample() -> String {
    let end = |id, spend| json!({ "id": id, "status": 200, "bytes_down": 7, "tokens": 100, "spend": spend });
    let refused =
        json!({ "verdict": "deny", "code": "no_rule", "service": null, "host": "b.test" });
    let decision = json!({ "action": "approved", "operator": "on-call", "sandbox": "one" });
    [
        line(
            "01T08:00:00",
            "checkpoint",
            json!({ "count": "of another type" }),
        ),
        asked("01T09:00:00", "a", "one", json!({ "secret": "key" })),
        asked("02T09:00:00", "b", "two", json!({ "secret": "key" })),
        line("02T09:00:01", "response", end("b", 0.2)),
        line("02T09:00:02", "response", end("a", 0.1)),
        asked("03T09:00:00", "c", "two", refused),
        line(
            "03T09:00:01",
            "refusals",
            json!({ "client": "id-two", "count": 40 }),
        ),
        line("03T09:00:02", "approval", decision),
    ]
    .concat()
}

#[track_caller]
fn json_of(setup: &Setup, args: &str) -> Value {
    let stdout = setup
        .run(&format!("audit {args} --json"))
        .assert_exit(0)
        .stdout;
    serde_json::from_str(&stdout).expect(&stdout)
}

#[test]
fn a_real_log_is_summed_listed_and_learned_from() {
    let origin = Origin::ok();
    let mut gateway = Gateway::start(&api(origin.address, "allow: [POST /items/*]"));
    let mut client = gateway.client("a.test", Http::H1);
    client.send(post("/items/17", "hello")).assert_ok();
    client.send(get("/no")).assert_refused(403, "no_rule");
    gateway.stop();
    let setup = &gateway.setup;

    let report = json_of(setup, "report audit.jsonl");
    assert_fields(
        &report["total"],
        json!({ "allowed": 1, "refused": 1, "bytes_up": 5 }),
    );
    assert_fields(
        &report["secrets"][0],
        json!({ "secret": "key", "service": "api", "requests": 1 }),
    );
    let list = json_of(setup, "show audit.jsonl");
    assert_fields(
        &list[0],
        json!({ "path": "/items/17", "status": 200, "error": null }),
    );
    assert_fields(
        &list[1],
        json!({ "path": "/no", "status": null, "code": "no_rule" }),
    );

    let draft = setup.run("learn audit.jsonl").assert_exit(0).stdout;
    assert_has(&draft, "\"POST /items/*\" # REVIEW");
    assert_lacks(&draft, "/no");
    setup.write("learned.yaml", &draft);
    setup
        .run("check --strict --policy learned.yaml")
        .assert_exit(0);
    let again = setup.run("learn audit.jsonl --policy learned.yaml");
    assert_has(&again.assert_exit(0).stdout, "nothing to add");
}

#[test]
fn the_report_has_spend_counted_refusals_and_who_decided() {
    let setup = Setup::without_policy().file("log", &sample());
    let report = json_of(&setup, "report log log");
    let total = json!({ "requests": 43, "allowed": 2, "refused": 41, "tokens": 200, "spend": 0.3 });
    assert_fields(&report["total"], total);
    assert_fields(
        &report["sandboxes"][0],
        json!({ "sandbox": "two", "refused": 41, "spend": 0.2 }),
    );
    assert_fields(
        &report["refusals"][0],
        json!({ "code": "(not listed)", "refused": 40 }),
    );
    assert_fields(
        &report["approvals"][0],
        json!({ "action": "approved", "operator": "on-call" }),
    );
    assert_eq!(report["skipped_lines"], 0);
    for format in ["table", "csv"] {
        let text = setup.run(&format!("audit report log --format {format}"));
        assert_has(&text.assert_exit(0).stdout, "on-call");
    }
}

#[test]
fn filters_choose_requests_and_their_responses_follow() {
    let setup = Setup::without_policy().file("log", &sample());
    for (filter, expected) in [
        ("--sandbox two", "bc"),
        ("--sandbox id-one", "a"),
        ("--service llm", "ab"),
        ("--verdict deny", "c"),
        ("--host B.test", "c"),
        ("--host *.test --role coder", "abc"),
        ("--since 2020-03-02 --until 2020-03-02", "b"),
        ("--until 2020-03-02T10:00:00+01:00", "a"),
        ("--since 2h", ""),
    ] {
        let list = json_of(&setup, &format!("show log {filter}"));
        let ids = list
            .as_array()
            .unwrap()
            .iter()
            .map(|r| r["id"].as_str().unwrap());
        assert_eq!(ids.collect::<String>(), expected, "{filter}");
    }
    assert_eq!(
        json_of(&setup, "report log --until 2020-03-01")["total"]["spend"],
        0.1
    );
    assert_eq!(
        json_of(&setup, "report log --sandbox two")["total"]["refused"],
        41
    );
    for wrong in ["--since 01/02/2020", "--since 1h --until 2h", "missing"] {
        setup.run(&format!("audit show log {wrong}")).assert_exit(2);
    }
}

#[test]
fn the_state_folder_is_read_with_its_rotated_logs_and_runs() {
    let setup = Setup::without_policy();
    assert_has(&setup.run("audit report").assert_exit(2).stderr, "state");
    std::fs::create_dir_all(setup.path("state/runs")).unwrap();
    for name in [
        "audit.jsonl",
        "audit.jsonl.1",
        "audit-20200301.jsonl",
        "runs/a.jsonl",
        "audit.jsonl.bak",
    ] {
        let record = asked("01T09:00:00", name, "one", json!({}));
        std::fs::write(setup.path("state").join(name), record).unwrap();
    }
    assert_eq!(json_of(&setup, "report")["total"]["requests"], 4);
}

#[test]
fn damage_is_reported_and_the_rest_is_read() {
    let long = "x".repeat(MIB);
    let damaged = format!("hello\n{long}\n{{\"v\":2}}\n{}{{\"v\":1,\"ev", sample());
    let setup = Setup::without_policy()
        .file("clean", &sample())
        .file(
            "windows",
            &format!("\u{feff}{}\r\n", sample().replace('\n', "\r\n")),
        )
        .file("damaged", &damaged)
        .file("foreign", "version: 1\n");
    for command in ["audit report", "audit show", "learn"] {
        let run = |file| setup.run(&format!("{command} {file}"));
        let [clean, windows, damaged] =
            ["clean", "windows", "damaged"].map(|f| run(f).assert_exit(0));
        let note = match command {
            "audit report" => "4 lines could not be read, and are in no total.\n",
            _ => "",
        };
        assert_eq!(windows.stdout, clean.stdout);
        assert_eq!(damaged.stdout, format!("{note}{}", clean.stdout));
        assert_eq!(windows.stderr, "");
        assert_has(&damaged.stderr, "damaged:2: skipped, as it is too long");
        assert_has(&damaged.stderr, "damaged:12: skipped, as it is cut short");
        assert_has(&run("foreign").assert_exit(2).stderr, "no audit record");
    }
}

#[test]
fn an_agents_text_stays_text() {
    let hostile = json!({ "method": "=1+1", "path": "/\x1b[2J\u{9b}\u{202e}\n\",;@SUM(1)", "host": "-a\x1b" });
    let log = asked("01T09:00:00", "a", "+one", hostile.clone());
    let setup = Setup::without_policy().file("log", &log);
    for command in ["report", "show"] {
        for format in ["table", "json", "csv"] {
            let text = setup.run(&format!("audit {command} log --format {format}"));
            let text = text.assert_exit(0).stdout;
            assert!(
                text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
                "{text:?}"
            );
        }
        let text = setup
            .run(&format!("audit {command} log --format csv"))
            .stdout;
        for row in csv::Reader::from_reader(text.as_bytes()).records() {
            for cell in row.unwrap().iter().flat_map(|cell| cell.split(';')) {
                assert!(!cell.starts_with(['=', '+', '-', '@']), "{cell}");
            }
        }
    }
    assert_fields(&json_of(&setup, "show log")[0], hostile);
}

#[test]
fn a_flood_of_hosts_is_capped_and_a_closed_pipe_is_no_error() {
    let refused = |n| json!({ "verdict": "deny", "code": "no_rule", "host": format!("h{n}.test") });
    let log: String = (0..10_005)
        .map(|n| asked("01T09:00:00", "a", "one", refused(n)))
        .collect();
    let setup = Setup::without_policy().file("log", &log);
    let report = json_of(&setup, "report log");
    assert_eq!(report["capped"], json!(["refusals"]));
    assert_eq!(report["total"]["refused"], 10_005);
    assert_fields(
        &report["refusals"][10_000],
        json!({ "host": "(others)", "refused": 5 }),
    );

    let mut show = Command::new(env!("CARGO_BIN_EXE_keystile"))
        .args(["audit", "show", "-"])
        .env_clear()
        .stdin(std::fs::File::open(setup.path("log")).unwrap())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut start = [0; 4];
    show.stdout.take().unwrap().read_exact(&mut start).unwrap();
    let end = show.wait_with_output().unwrap();
    assert_eq!(
        (&start, end.status.code(), text(&end.stderr)),
        (b"TIME", Some(0), String::new())
    );
}
