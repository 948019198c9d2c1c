//! `keystile diff`, and the rules that `check` finds can never apply.

use serde_json::{Value, json};

use crate::support::{Setup, assert_fields, assert_has};

const OLD: &str = "
secrets: { key: { env: KEY } }
services:
  api: { hosts: a.test, secret: key, allow: [GET /v1/**], deny: [GET /v1/keys] }
";

fn with(new: &str) -> Setup {
    Setup::new(new).file("old.yaml", OLD).file("new.yaml", new)
}

#[test]
fn renaming_and_splitting_is_no_change() {
    let new = OLD.replace("api:", "other:").replace("key:", "token:");
    let new = new.replace("secret: key", "secret: token");
    let new = new.replace("GET /v1/**", "GET /v1/*/**, GET /v1");
    let run = with(&new).run("diff old.yaml new.yaml").assert_exit(0);
    assert_has(&run.stdout, "no change");
}

#[test]
fn a_removed_deny_comes_with_a_confirmed_example() {
    let setup = with(&OLD.replace(", deny: [GET /v1/keys]", ""));
    let run = setup.run("diff old.yaml new.yaml --json").assert_exit(1);
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_fields(
        &report["changes"][0]["example"],
        json!({
            "method": "GET",
            "url": "https://a.test/v1/keys",
            "confirmed": true,
            "new": { "verdict": "allow", "rule": "api.allow[0]", "secret": "key" },
        }),
    );
    setup.run("diff new.yaml old.yaml").assert_exit(0);
}

#[test]
fn a_secret_that_keeps_its_name_but_not_its_source_widens() {
    let setup = with(&OLD.replace("env: KEY", "env: ADMIN_KEY"));
    let run = setup.run("diff old.yaml new.yaml").assert_exit(1);
    assert_has(&run.stdout, "widens: the secret has another source");
}

#[test]
fn a_policy_that_cannot_be_read_is_not_an_answer() {
    let run = with(OLD).run("diff gone.yaml new.yaml").assert_exit(2);
    assert_has(&run.stderr, "gone.yaml");
}

#[test]
fn check_names_a_rule_that_can_never_apply() {
    let setup = with(&OLD.replace("GET /v1/**", "GET /v1/keys"));
    let run = setup.run("check --policy new.yaml --strict").assert_exit(1);
    assert_has(
        &run.stdout,
        "new.yaml:4:1: the rule `api.allow[0]` can never",
    );
}

#[test]
fn whatever_widens_run_is_a_change() {
    let before =
        format!("{OLD}run: {{ home: a, read: [/r], write: [/w], env: [A=1], publish: 80 }}");
    for (from, to) in [
        ("home: a", "home: b"),
        ("/r]", "/r, /r/.env]"),
        ("/w]", "/w, /r]"),
        ("A=1", "A=2"),
        ("A=1", "A"),
        ("80", "'80:81'"),
        ("80", "80, nested: true"),
    ] {
        let setup = with(&before.replace(from, to)).file("old.yaml", &before);
        let run = setup.run("diff old.yaml new.yaml").assert_exit(1);
        assert_has(&run.stdout, "widens: `run.");
    }
    let setup = with(OLD).file("before.yaml", &before);
    setup.run("diff before.yaml new.yaml").assert_exit(0);
    let setup = with(OLD).file("before.yaml", &format!("{OLD}run: {{ read: docs }}"));
    let run = setup.run("diff before.yaml new.yaml").assert_exit(1);
    assert_has(&run.stdout, "may widen: `run.read`");
}
