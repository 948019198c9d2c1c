//! Tests that load whole policies.

mod agents;
mod as_written;
mod credentials;
mod hosts;
mod mistakes;
mod presets;
mod warnings;

use std::time::Duration;

use super::settings::PolicySyntax;
use super::*;
use crate::common::spanned::Map;
use crate::policy::{Auth, Caller, Decision, Inject};
use crate::protocols::BufferedBody;
use crate::secrets;

fn load_with(policy: impl AsRef<[u8]>, presets: &[&str]) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("p.yaml");
    std::fs::write(&file, policy).unwrap();
    let source = PolicySource {
        presets: presets.iter().map(|name| name.to_string()).collect(),
        ..PolicySource::of_file(file)
    };
    let folder = format!("{}/", folder.path().display());
    (source.load()).map_err(|error| error.to_string().replace(&folder, ""))
}

fn load(policy: &str) -> Config {
    load_with(policy, &[]).unwrap_or_else(|error| panic!("{error}"))
}

fn error(policy: &str) -> String {
    load_with(policy, &[]).err().expect(policy)
}

/// A policy whose service `a` has these keys on line 4, from column 5.
fn service(keys: &str) -> String {
    format!("secrets: {{ k: {{ env: K }} }}\nservices:\n  a:\n    {keys}\n    hosts: a.test\n")
}

fn judge(config: &Config, request: &str) -> DryRunOutcome {
    let (method, url) = request.split_once(' ').unwrap();
    let dry_run = DryRun::parse(method, url, Default::default(), Vec::new()).unwrap();
    let sandbox = DryRunSandbox::new(&config.policy, None, Default::default(), &[]).unwrap();
    dry_run.judge(&config.policy, &sandbox)
}

fn deciding_rule(config: &Config, request: &str) -> String {
    judge(config, request).rule().unwrap_or("none").to_owned()
}

#[test]
fn the_published_schema_is_current() {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    let schema = generator.into_root_schema_for::<PolicySyntax>();
    let current = format!("{:#}\n", schema.as_value());
    if !SCHEMA.lines().eq(current.lines()) {
        let (_, path) = tempfile::NamedTempFile::new().unwrap().keep().unwrap();
        std::fs::write(&path, current).unwrap();
        panic!("run `cp {} docs/keystile.schema.json`", path.display());
    }
}

#[test]
fn an_empty_policy_refuses_everything() {
    for policy in ["", "# nothing\n", "---\n", "{}", "version: 1\nservices:\n"] {
        let outcome = judge(&load(policy), "GET https://a.test/");
        assert_eq!(outcome.verdict(), Verdict::Deny);
    }
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let clean = "services:\n  a:\n    hosts: [a.test]\n    allow:\n      - GET /x\n";
    let json = "{\n\t\"services\":{\"a\":{\"hosts\":[\"a.test\"],\"allow\":[\"GET \\/x\"]}}}";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        clean.trim().as_bytes(),
        json.as_bytes(),
        windows.as_bytes(),
        &utf16,
    ] {
        let config = load_with(bytes, &[]).unwrap();
        assert_eq!(deciding_rule(&config, "GET https://a.test/x"), "a.allow[0]");
        assert_eq!(config.sha256, hex::encode(super::inputs::sha256(bytes)));
    }
    assert!(load_with(b"# \xe9", &[]).err().unwrap().contains("UTF-8"));
}

#[test]
fn size_and_aliases_are_bounded() {
    assert!(error(&"#".repeat((8 << 20) + 1)).contains("limit of 8"));
    let bomb = format!("block: [&a {}{}]", "a".repeat(100_000), ", *a".repeat(1000));
    assert!(error(&bomb).contains("aliases"));
    let shared =
        load("services:\n  a: &a { hosts: a.test, allow: GET /x }\n  b: { <<: *a, hosts: b.test }");
    assert_eq!(deciding_rule(&shared, "GET https://b.test/x"), "b.allow[0]");
}

#[test]
fn text_keeps_its_spelling_where_yaml_sees_another_type() {
    for spelled in [
        "1.10",
        "007",
        "0x1F",
        "1_000",
        "+1",
        "-0",
        "1e3",
        "12e4567",
        ".inf",
        "True",
        "no",
        "123456789012345678901234567890",
    ] {
        let text = format!("# \u{e9}\r\n- &a {spelled} # one\r\n- *a\r\n- '{spelled}'");
        assert_eq!(yaml::parse::<Vec<String>>(&text).unwrap(), [spelled; 3]);
        let map: Map<String> = yaml::parse(&format!("{{ {spelled}: {spelled} }}")).unwrap();
        assert_eq!((&**map.0[0].0, &*map.0[0].1), (spelled, spelled));
    }
    let typed: serde_json::Value = yaml::parse("[1, '1', true, 'true', no, ~, '~']").unwrap();
    assert_eq!(typed.to_string(), r#"[1,"1",true,"true","no",null,"~"]"#);
}

#[test]
fn settings_reach_the_compiled_service() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let root = rcgen::generate_simple_self_signed(["ca.test".into()]).unwrap();
    std::fs::write(path("ca.pem"), format!("\u{feff}{}", root.cert.pem())).unwrap();
    let policy = "
secrets: { f: { file: key }, v: { vault: { path: kv/a, field: b }, ttl: 5m } }
vault: { address: 'https://v.test:8200', token_file: token }
services:
  a:
    hosts: a.test
    secret: f
    inject: { header: X-API-KEY }
    placeholder: { env: A_KEY }
    strip: { headers: X-Other, query: key }
    upstream: { address: '[::1]:8443', networks: 10.0.0.1, ca_file: ca.pem }
    timeouts: { connect: 500ms }";
    std::fs::write(path("p.yaml"), policy).unwrap();
    let (file, presets) = (Some(path("p.yaml")), Vec::new());
    let config = PolicySource {
        file,
        presets,
        ..PolicySource::default()
    }
    .load()
    .unwrap();

    let service = &config.policy.services()[0];
    let inject = &service.injections()[0].inject;
    assert!(matches!(inject, Inject::Header { spelling, .. } if &**spelling == "X-API-KEY"));
    assert_eq!(service.placeholders[0].value, "keystile-placeholder");
    assert_eq!(service.strip.headers, ["x-other"]);
    assert_eq!(service.upstream.roots, [root.cert.der().clone()]);
    assert_eq!(service.upstream.networks, ["10.0.0.1/32".parse().unwrap()]);
    assert_eq!(
        service.upstream.timeouts.connect,
        Duration::from_millis(500)
    );
    let secrets = &config.secrets;
    assert_eq!(
        secrets.secrets["f"].source,
        secrets::SourceSpec::File(path("key"))
    );
    assert_eq!(secrets.secrets["v"].ttl, Some(Duration::from_secs(300)));
    assert_eq!(secrets.vault.token_file, Some(path("token")));
    let read: Vec<_> = config.files.iter().map(|(file, _)| file.clone()).collect();
    assert_eq!(read, [path("p.yaml"), path("ca.pem")]);
}

#[test]
fn aws_keys_get_a_placeholder_each_and_a_region() {
    let config = load(
        "secrets: { k: { env: K }, aws: { aws: { access_key_id: k, secret_access_key: k } } }
services:
  s3: { preset: aws-s3, hosts: s3.test, secret: aws, inject: { sigv4: { service: s3, region: r1 } } }",
    );
    assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    let all = config.policy.placeholders("anonymous");
    let values: Vec<_> = all.iter().map(|p| &*p.value).collect();
    assert_eq!(
        values,
        ["KEYSTILEPLACEHOLDER0", "keystile-placeholder", "r1"]
    );
}

#[test]
fn a_per_sandbox_secret_needs_its_roles_params_and_identifies_nobody() {
    let start = "secrets: { v: { vault: { path: 'kv/${team}', field: f }, per: sandbox } }
services: { a: { hosts: a, secret: v } }\nroles:\n  r: ";
    assert!(error(&format!("{start}{{ services: a }}")).contains("add `team`"));
    assert!(error(&format!("{start}{{ identify: {{ token: v }} }}")).contains("one plain value"));
    load(&format!("{start}{{ services: a, params: team }}"));
}

#[test]
#[rustfmt::skip]
fn an_ask_is_exact_only_if_an_allow_would_match() {
    let config = load(
        "services:
  a:
    hosts: a.test
    allow: { request: ANY /r.git/**, git: { push: refs/heads/agent } }
    ask:
      - POST /pay
      - { request: POST /credit, json: { /amount: { min: 1, max: 9 } } }
      - { request: POST /mcp, mcp: { tools: send } }
      - { request: ANY /r.git/**, git: { push: refs/heads/main } }",
    );
    let call = |tool| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}"}}}}"#);
    for (path, data, plain) in [
        ("/pay", "", true),
        ("/PAY", "", false),
        ("/pay/", "", false),
        ("/credit", r#"{"amount":5}"#, true),
        ("/credit", r#"{"amount":"many"}"#, false),
        ("/credit", "{}", false),
        ("/mcp", &call("send"), true),
        ("/mcp", &call("SEND"), false),
        ("/r.git/git-receive-pack", "push refs/heads/main, push refs/heads/agent", true),
    ] {
        let url = format!("https://a.test{path}");
        let Ok(DryRun::Request(target, headers, data)) = DryRun::parse("POST", &url, Default::default(), data.into()) else {
            panic!("{path}");
        };
        let caller = Caller::anonymous();
        let body = BufferedBody::new(&headers, &data, data.len());
        let Ok(Decision::Ask(ask)) = config.policy.judge(caller, &target, &headers, Some(&body)) else {
            panic!("{path} is not asked about");
        };
        assert_eq!(ask.is_plain(), plain, "{path} {}", String::from_utf8_lossy(&data));
    }
}

#[test]
fn a_test_checks_verdict_and_rule() {
    let config = load(
        "unmatched: observe
services:
  a: { hosts: a.test, allow: { request: GET /x, headers: { X-V: 2 } } }
  db: { hosts: 'db.test:5432', tunnel: true }
tests:
  - { request: get https://a.test/x, headers: { X-V: 2 }, expect: allow, rule: 'a.allow[0]' }
  - { request: GET https://a.test/../x, expect: deny }
  - { request: GET https://b.test/, expect: observe }
  - { request: 'CONNECT db.test:5432', expect: allow }
  - { request: GET https://b.test/, expect: allow }
  - { request: GET https://a.test/x, expect: deny, rule: a.other }",
    );
    let passes = |test: &TestCase| test.accepts(&test.dry_run.judge(&config.policy, &test.sandbox));
    let results: Vec<_> = config.tests.iter().map(passes).collect();
    assert_eq!(results, [true, true, true, true, false, false]);
}
