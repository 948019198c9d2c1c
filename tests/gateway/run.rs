//! What `run` does without bubblewrap. Isolation is tested in `tests/e2e/test_run.py`.

use crate::support::*;

const EMPTY: &str = "version: 1\n";

fn with_script(policy: &str, script: &str) -> Setup {
    (Setup::new(policy).file("script", script)).env("PATH", "/usr/local/bin:/usr/bin:/bin")
}

fn unconfined(flags: &str) -> String {
    format!("run --no-isolation {flags} sh script").replace("  ", " ")
}

#[test]
fn without_bubblewrap_it_says_so_and_runs_nothing() {
    let setup = with_script(EMPTY, "echo ran").env("PATH", "/nowhere");
    let run = setup.run("run -- /bin/sh script").assert_exit(2);
    assert_has(&run.stderr, "bubblewrap");
    assert_has(&run.stderr, "--no-isolation");
    assert_eq!(run.stdout, "");
}

#[test]
fn no_isolation_sets_the_variables_and_says_that_it_does_no_more() {
    let origin = Origin::ok();
    let policy = api(
        origin.address,
        "placeholder: { env: API_KEY }\nallow: [GET /**]",
    );
    let script = "curl -fsS -o /dev/null https://a.test/x; echo $API_KEY $A $B $C; exit 7";
    let setup = with_script(&policy, script).env("A", "a").env("C", "c");
    let run = setup.run(&unconfined("--name job --env A --env B=b"));
    let run = run.assert_exit(7);
    assert_eq!(run.stdout, "keystile-placeholder a b\n");
    assert_has(&run.stderr, "no isolation");
    assert_has(&run.stderr, "1 allowed, 0 refused");
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
    assert_has(&setup.read("audit.jsonl"), r#""sandbox":"job""#);
}

#[test]
fn the_rules_in_the_summary_allow_what_was_refused_and_no_more() {
    let origin = Origin::ok();
    let policy = api(origin.address, "deny: [ANY /admin]\nallow:\n  - GET /ok");
    let script = r#"
        for url in 'a.test/**' 'a.test/{a,b}"' a.test/admin b.test/x a.test:8443/ c.test:8443/; do
            curl -gs -o /dev/null "https://$url"
        done
        curl -s -o /dev/null -X ANY https://a.test/any
        curl -s -o /dev/null -X 'GET|PUT' https://a.test/two
        curl -s -o /dev/null http://a.test/plain"#;
    let setup = with_script(&policy, script);
    let summary = setup.run(&unconfined("")).assert_exit(0).stderr;
    assert_has(&summary, "0 allowed, 9 refused");
    assert_has(&summary, "GET a.test/admin  denied api.deny[0]");

    let (_, rules) = summary.split_once("with a preset):\n").expect(&summary);
    setup.write("keystile.yaml", &format!("{policy}{rules}"));
    for (request, status) in [
        ("GET https://a.test/**", 0),
        ("GET https://a.test/%7Ba,b%7D%22", 0),
        ("GET https://b.test/x", 0),
        ("GET http://a.test/plain", 0),
        ("GET https://a.test/a", 1),
        ("GET https://a.test/any", 1),
        ("PUT https://a.test/two", 1),
    ] {
        setup.run(&format!("explain {request}")).assert_exit(status);
    }
    assert_has(rules, "hosts: [\"c.test:8443\"]\n    tunnel: true");
    assert_lacks(rules, "a.test:8443");
}

#[test]
fn a_role_and_its_parameters_confine_the_command() {
    let origin = Origin::ok();
    let roles = "roles:\n  ci: { services: [api], params: [repo] }\n  idle: { services: [] }\n";
    let policy = api(origin.address, "allow: [\"GET /${repo}\"]") + roles;
    let setup = with_script(&policy, "curl -s https://a.test/mine https://a.test/other");
    (setup.run(&unconfined("--role ci --param repo=mine"))).assert_exit(0);
    assert_eq!(origin.targets(), ["/mine"]);
    for (flags, words) in [("", "one of: ci, idle"), ("--role ci", "`repo`")] {
        assert_has(&setup.run(&unconfined(flags)).assert_exit(2).stderr, words);
    }
}

#[test]
fn a_timeout_and_a_signal_show_in_the_status() {
    (with_script(EMPTY, "sleep 600").run(&unconfined("--timeout 100ms"))).assert_exit(124);
    (with_script(EMPTY, "kill -TERM $$").run(&unconfined(""))).assert_exit(143);
}

#[test]
fn flags_that_cannot_be_honoured_stop_the_run() {
    let policy = api(Origin::ok().address, ALLOW_ALL)
        .replace("secrets:\n", "secrets:\n  other: { file: other }\n");
    let setup = (with_script(&policy, "echo ran").file("other", "filed-Zk81mQ4xTb7w\n"))
        .env("COPY", SECRET)
        .env("AUTH", &bearer(SECRET));
    for (flags, words) in [
        ("--env API_KEY", "one of the policy's secrets"),
        ("--env COPY", "one of the policy's secrets"),
        ("--env AUTH", "one of the policy's secrets"),
        (
            "--env DB=x:filed-Zk81mQ4xTb7w@db",
            "one of the policy's secrets",
        ),
        ("--env UNSET", "not set"),
        ("--env HTTPS_PROXY=x", "points the command at the gateway"),
        ("--audit-log -", "the command's alone"),
        ("--memory 1GiB", "cannot enforce"),
        ("--memory 512", "the least is 16MiB"),
        ("--role ci", "no `roles`"),
    ] {
        let run = setup.run(&unconfined(flags)).assert_exit(2);
        assert_has(&run.stderr, words);
        assert_lacks(&run.stderr, SECRET_CORE);
        assert_eq!(run.stdout, "");
    }
}
