//! The commands other than `serve`, with their exit statuses: 0 yes, 1 no, 2 could not.

use serde_json::Value;

use crate::support::*;

const POLICY: &str = "version: 1
secrets:
  key: { env: API_KEY }
services:
  api:
    hosts: [a.test]
    secret: key
    inject: bearer
    placeholder: { env: API_KEY }
    allow:
      - GET /v1/**
      - { request: POST /v1/x, headers: { X-Team: blue } }
    deny:
      - { name: no-admin, request: ANY /v1/admin/** }
tests:
  - { request: GET https://a.test/v1/x, expect: allow }
  - { request: GET https://a.test/v1/admin, expect: deny }
";

#[track_caller]
fn json(output: &str) -> Value {
    serde_json::from_str(output).expect(output)
}

#[test]
fn demo_shows_a_call_a_refusal_and_a_masked_echo_and_leaves_nothing() {
    let setup = Setup::without_policy();
    let demo = setup.run("demo").assert_exit(0);
    for words in ["200", "403", "mask", "audit"] {
        assert_has(&demo.stdout.to_lowercase(), words);
    }
    assert!(!setup.path("state").exists() && !setup.path("keystile.yaml").exists());
}

#[test]
fn a_preset_says_that_it_leaves_the_policy_file_unread() {
    let check = |setup: Setup| setup.run("check --preset openai").assert_exit(0).stderr;
    assert_has(&check(Setup::new(POLICY)), "keystile.yaml is not read");
    assert_lacks(&check(Setup::without_policy()), "keystile.yaml");
}

#[test]
fn a_placeholder_is_never_taken_for_the_secret() {
    let setup = Setup::new(POLICY).env("API_KEY", "keystile-placeholder");
    let check = setup.run("check --live").assert_exit(1);
    assert_has(&check.stdout, "$API_KEY holds the placeholder");
    let gateway = setup.start();
    gateway
        .get("/v1/x")
        .assert_refused(503, "secret_unavailable");
}

#[test]
fn under_roles_a_sandbox_gets_its_own_login_and_no_other() {
    let policy = format!("{POLICY}roles:\n  ci: {{ services: [api], params: [repo, pr] }}\n");
    let policy = policy.replace("expect:", "params: { repo: a, pr: b }, expect:");
    let setup = Setup::new(&policy)
        .env("KEYSTILE_JSON", "0")
        .env("KEYSTILE_PARAM", "repo=a,pr=b");
    let hint = |url| setup.run(&format!("env --advertise {url}")).stderr;
    assert_has(&hint("gateway:3128"), "must log in");
    assert_eq!(hint("ci:token@gateway:3128"), "");
    (setup.run("explain GET https://a.test/v1/x")).assert_exit(0);

    let gateway = setup
        .flags("--advertise http://user:static@gateway:3128")
        .start();
    let create = format!(
        "sandbox create --role ci --format docker --admin {}",
        gateway.admin
    );
    let variables = gateway.setup.run(&create).assert_exit(0).stdout;
    assert_has(&variables, "HTTPS_PROXY=http://sandbox:kst_");
    assert_lacks(&variables, "static");
    let both = gateway.setup.run(&format!("{create} --json"));
    assert_has(&both.assert_exit(2).stderr, "KEYSTILE_JSON");
}

#[test]
fn init_writes_a_policy_that_passes_check_and_never_overwrites_one() {
    for init in ["init", "init --preset anthropic --preset github-api"] {
        let setup = Setup::without_policy();
        setup.run(init).assert_exit(0);
        setup.run("check").assert_exit(0);
        let written = setup.read("keystile.yaml");
        setup.run("init --preset openai").assert_exit(2);
        assert_eq!(setup.read("keystile.yaml"), written);
    }
    let misspelt = Setup::without_policy().run("init --preset antropic");
    assert_has(&misspelt.assert_exit(2).stderr, "anthropic");
}

#[test]
fn check_runs_the_policys_tests_without_secret_or_network() {
    let setup = Setup::new(&POLICY.replace("env: API_KEY", "env: NOT_SET"));
    setup.run("check").assert_exit(0);
    assert!(json(&setup.run("check --json").assert_exit(0).stdout).is_object());

    setup.write(
        "keystile.yaml",
        &POLICY.replace("expect: deny", "expect: allow"),
    );
    let failed = setup.run("check").assert_exit(1);
    assert_has(&(failed.stdout + &failed.stderr), "/v1/admin");
    assert!(setup.dns.queries().is_empty());
}

#[test]
fn a_wrong_policy_gives_its_location_and_the_likely_fix() {
    let setup = Setup::new(&POLICY.replace("allow:", "alow:"));
    for command in ["check", "serve", "env", "explain GET https://a.test/"] {
        let stderr = setup.run(command).assert_exit(2).stderr;
        assert_has(&stderr, "keystile.yaml:10:5");
        assert_has(&stderr, "allow");
    }
}

#[test]
fn unsafe_unbuilt_or_repeated_settings_are_errors() {
    let setup = Setup::without_policy();
    assert_has(&setup.run("check").assert_exit(2).stderr, "keystile.yaml");
    for (from, to) in [
        ("version: 1", "version: 2"),
        ("    deny:", "    allow:"),
        ("secret: key", "secret: other"),
        ("[a.test]", "['**']"),
        ("inject: bearer", "inject: bearer\n    tunnel: true"),
        (
            "inject: bearer",
            "inject: bearer\n    upstream: { verify: false }",
        ),
        ("{ env: API_KEY }\nservices", &format!("{SECRET}\nservices")),
        ("tests:", &format!("#{}\ntests:", " ".repeat(8 * MIB))),
    ] {
        setup.write("keystile.yaml", &POLICY.replace(from, to));
        let stderr = setup.run("check").assert_exit(2).stderr;
        assert_has(&stderr, "keystile.yaml");
        assert_lacks(&stderr, SECRET_CORE);
    }
}

#[test]
fn explain_names_the_verdict_the_rule_and_its_line() {
    let setup = Setup::new(POLICY);
    let allowed = setup
        .run("explain GET https://a.test/v1/x")
        .assert_exit(0)
        .stdout;
    for words in ["api.allow[0]", "keystile.yaml:11", "key"] {
        assert_has(&allowed, words);
    }
    assert_lacks(&allowed, SECRET_CORE);
    let denied = setup
        .run("explain GET https://a.test/v1/%41dmin --json")
        .assert_exit(1);
    let expected = serde_json::json!({ "verdict": "deny", "rule": "api.no-admin" });
    assert_fields(&json(&denied.stdout), expected);

    setup
        .run("explain POST https://a.test/v1/x -H X-Team:blue")
        .assert_exit(0);
    setup.run("explain POST https://a.test/v1/x").assert_exit(1);
    setup
        .run("explain GET https://a.test/v1/../x")
        .assert_exit(1);
    setup.run("explain GET").assert_exit(2);
}

#[test]
fn env_sets_up_every_toolchain_and_holds_no_secret() {
    let setup = Setup::new(POLICY);
    setup.run("ca init").assert_exit(0);
    let flags = "--advertise http://gateway.test:3128 --bundle-path /etc/bundle.pem";
    let print = |format| {
        setup
            .run(&format!("env {flags} --format {format}"))
            .assert_exit(0)
            .stdout
    };
    let variables = json(&print("json"));
    for name in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
        assert_eq!(variables[name], "http://gateway.test:3128", "{name}");
    }
    for name in [
        "SSL_CERT_FILE",
        "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "NODE_EXTRA_CA_CERTS",
    ] {
        assert_eq!(variables[name], "/etc/bundle.pem", "{name}");
    }
    assert_eq!(variables["NODE_USE_ENV_PROXY"], "1");
    let java = variables["JAVA_TOOL_OPTIONS"].as_str().unwrap();
    assert_has(java, "-Dhttps.proxyHost=gateway.test");
    assert_has(java, "-Djavax.net.ssl.trustStore=");

    let placeholder = variables["API_KEY"].as_str().unwrap();
    for format in ["shell", "docker", "json"] {
        let output = print(format);
        assert_has(&output, placeholder);
        assert_lacks(&output, SECRET_CORE);
    }
}

#[test]
fn ca_init_keeps_an_existing_ca_and_show_prints_no_key() {
    let setup = Setup::without_policy();
    setup.run("ca show").assert_exit(2);
    setup.run("ca init").assert_exit(0);
    let pem = setup.read("state/ca.pem");
    setup.run("ca init");
    assert_eq!(setup.read("state/ca.pem"), pem);
    assert_lacks(&setup.run("ca show").assert_exit(0).stdout, "PRIVATE KEY");
    json(&setup.run("ca show --json").assert_exit(0).stdout);
}

#[test]
fn schema_completions_and_help_describe_the_product() {
    let setup = Setup::without_policy();
    let schema = json(&setup.run("schema").assert_exit(0).stdout);
    assert!(schema["properties"]["services"].is_object());
    assert_eq!(schema["additionalProperties"], false);
    assert_has(
        &setup.run("completions bash").assert_exit(0).stdout,
        "--audit-log",
    );
    assert_has(
        &setup.run("serve --help").assert_exit(0).stdout,
        "KEYSTILE_LISTEN",
    );
    setup.run("no-such-command").assert_exit(2);
}

const WITH_ROLES: &str = "secrets:
  key: { env: API_KEY }
services:
  api:
    hosts: [a.test]
    secret: key
    placeholder: { env: API_KEY }
    allow: ['POST /repos/${repo}/**']
    ask: { request: POST /repos/*/pay, unless: { form: { amount: { max: 10 } } } }
    deny: { request: ANY /**, after: other }
  other: { hosts: [c.test], allow: [GET /**] }
roles:
  coder: { services: [api, other], params: [repo] }
  reader: { services: [other] }
";

#[test]
fn explain_takes_a_role_its_parameters_a_body_and_a_past() {
    let setup = Setup::new(WITH_ROLES).file("body", "amount=11");
    let explain = |flags| {
        setup.run(&format!(
            "explain POST https://a.test/repos/app/pay {flags}"
        ))
    };
    for (flags, status, verdict) in [
        (
            "--role coder --param repo=app --data amount=10 --json",
            0,
            "allow",
        ),
        (
            "--role coder --param repo=app --data @body --json",
            1,
            "ask",
        ),
        (
            "--role coder --param repo=web --data amount=10 --json",
            1,
            "deny",
        ),
        (
            "--role coder --param repo=app --data amount=1 --after other --json",
            1,
            "deny",
        ),
        ("--role reader --json", 1, "deny"),
    ] {
        assert_eq!(
            json(&explain(flags).assert_exit(status).stdout)["verdict"],
            verdict,
            "{flags}"
        );
    }
    for (flags, words) in [
        ("--json", "several roles"),
        ("--role codr", "did you mean `coder`?"),
        ("--role coder", "needs the parameter `repo`"),
        ("--role reader --after othr", "did you mean `other`?"),
    ] {
        assert_has(&explain(flags).assert_exit(2).stderr, words);
    }
}

#[test]
fn env_gives_a_role_only_its_own_placeholders() {
    let setup = Setup::new(WITH_ROLES);
    assert_has(
        &setup
            .run("env --listen 127.0.0.1:3128 --role coder")
            .assert_exit(0)
            .stdout,
        "API_KEY",
    );
    assert_lacks(
        &setup
            .run("env --listen 127.0.0.1:3128 --role reader")
            .assert_exit(0)
            .stdout,
        "API_KEY",
    );
    setup
        .run("env --listen 127.0.0.1:3128 --role nobody")
        .assert_exit(2);
}

#[test]
fn check_live_reports_each_secrets_state_and_never_its_value() {
    let live = Setup::new(POLICY).run("check --live --json").assert_exit(0);
    assert_fields(
        &json(&live.stdout)["live"][0],
        serde_json::json!({ "name": "key", "state": "ok" }),
    );
    assert_lacks(&(live.stdout + &live.stderr), SECRET_CORE);
    let unset = Setup::new(&POLICY.replace("key: { env: API_KEY", "key: { env: NOT_SET"));
    assert_has(&unset.run("check --live").assert_exit(1).stdout, "NOT_SET");
}
