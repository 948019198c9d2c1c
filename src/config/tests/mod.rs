//! Tests that load whole policies.

mod agents;
mod as_written;
mod credentials;
mod hosts;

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
fn an_error_shows_position_line_and_fix() {
    assert_eq!(
        error(&service("alow: [GET /x]")),
        "p.yaml:4:5: unknown key `alow`; did you mean `allow`?\n \
         4 |     alow: [GET /x]\n   |     ^"
    );
}

#[test]
#[rustfmt::skip]
fn mistakes_in_a_service() {
    for (keys, column, words) in [
        ("ask: { request: GET /x, auth: inject }", 35, "needs a `secret`"),
        ("allow: GET\u{a0}/x", 12, "no-break"),
        ("upstream: { client_cert: c.pem }", 30, "give both"),
        ("allow: [GET /a, /b]", 21, "a method and a path"),
        ("allow: { request: GET /, json: { a: 1 } }", 38, "JSON Pointer"),
        ("allow: { request: GET /, json: { /a: { min: 2, max: 1 } } }", 42, "above `max`"),
        ("allow: { request: GET /, json: { /a: 1 }, mcp: {} }", 52, "at most one of"),
        ("allow: { request: GET /, git: { push: main } }", 43, "in full"),
        ("allow: { request: GET /, graphql: {} }", 39, "give `operation`"),
        ("deny: { request: GET /, mcp: {} }", 34, "matches nothing"),
        ("deny: { request: GET /, after: b }", 36, "no such service"),
        ("deny: { request: GET /, limits: { requests: 1 } }", 37, "no `limits`"),
        ("max_body: 2GiB", 15, "to 1GiB"),
        ("allow: GET x", 12, "must start with `/`"),
        ("allow: GET, POST /x", 12, "join methods with `|`"),
        ("allow: GET /x?a=1", 12, "`query:`"),
        ("allow: GET /a/../b", 12, "can never match"),
        ("allow: GET /${Repo}", 12, "starts with a letter"),
        ("allow: GET /{id}", 12, "for any value write `*`"),
        ("allow: GET /{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}{a,b}", 12, "at most 256"),
        ("allow: [{ request: GET /, jsn: 1 }]", 31, "unknown key `jsn`"),
        ("allow: { request: GET / x }", 23, "without spaces"),
        ("allow: { request: GET /, unless: { query: { a: b } } }", 38, "belongs on a deny rule"),
        ("allow: { request: GET /, auth: inject }", 36, "needs a `secret`"),
        ("allow: { request: GET /, headers: { TE: x } }", 41, "ends at the gateway"),
        ("deny: { request: GET /, unless: {} }", 37, "excuse every request"),
        ("deny: [{ name: x, request: GET / }, { name: x, request: PUT / }]", 49, "already has"),
        ("also_allow: GET /", 17, "adds to a `preset`"),
        ("preset: antropic", 13, "did you mean `anthropic`?"),
        ("secret: kk", 13, "did you mean `k`?"),
        ("inject: bearer", 13, "needs a `secret`"),
        ("inject: header", 13, "a value of its own"),
        ("cookies: [true]", 14, "`true` or `false`"),
        ("allow: { name: x }", 12, "`request` is missing"),
        ("deny: { request: GET /, message: No, not this }", 42, "needs quotes"),
        ("auth: kep", 11, "did you mean `keep`?"),
        ("cookies: maybe", 14, "`true` or `false`"),
        ("timeouts: { idle: 10 }", 23, "with its unit"),
        ("upstream: { networks: 10.1.2.3/8 }", 27, "`10.0.0.0/8`"),
        ("upstream: { address: a.test }", 26, "`HOST:PORT`"),
        ("upstream: { ca_file: p.yaml }", 26, "no `BEGIN CERTIFICATE`"),
    ] {
        let error = error(&service(keys));
        assert!(error.starts_with(&format!("p.yaml:4:{column}: ")) && error.contains(words), "{error}");
    }
}

#[test]
#[rustfmt::skip]
fn mistakes_elsewhere() {
    let with_secret = |keys| format!("secrets: {{ k: {{ env: K }} }}\nservices: {{ a: {{ secret: k, {keys} }} }}");
    let tunnel = |a, b| format!("services: {{ a: {{ hosts: '{a}' }}, t: {{ hosts: '{b}', tunnel: true }} }}");
    for (policy, words) in [
        ("version: 2".to_owned(), "`version: 1`"),
        ("version: '1.10'".into(), "a whole number"),
        ("version:\u{a0}1\nblock: a".into(), "p.yaml:1:9: this is a no-break space"),
        ("services:\n\u{a0}\u{a0}a: {}".into(), "p.yaml:2:1: this is a no-break space"),
        ("```yaml\nversion: 1\n```".into(), "p.yaml:1:1: this is a Markdown fence"),
        ("# a:\u{a0}b\nblok: a".into(), "did you mean `block`?"),
        ("roles: {}".into(), "`roles` is empty"),
        ("unmatched: allow".into(), "`deny`, `ask`, `observe`"),
        ("roles:".into(), "`roles` is empty"),
        ("approvals: { webhook: { url: 'https://h.test' } }".into(), "a name from `secrets`"),
        ("block: a.test:443".into(), "a host alone"),
        ("block: [*.a.test]".into(), "in quotes"),
        ("block: a\nblock: b".into(), "p.yaml:2:1: the key `block` is repeated"),
        ("services: { a: { hosts: a }, a: { hosts: b } }".into(), "repeated"),
        ("block: a\n---\nblock: b".into(), "one YAML document"),
        ("services: { a: { preset: pypi } }".into(), "add `hosts:`"),
        ("services: { a: { hosts: a.*.test } }".into(), "in its first label"),
        ("services: { a: { hosts: a.test/v1 } }".into(), "has no path"),
        ("services: { a: { hosts: a, tunnel: true, deny: GET / } }".into(), "no `deny`"),
        ("secrets: { k: { env: K, file: f } }".into(), "one source"),
        ("secrets: { k: { env: K, ttl: 1m } }".into(), "has a `ttl`"),
        ("tests: { request: GET a.test/x, expect: deny }".into(), "must start with https://"),
        (with_secret("hosts: '**'"), "cannot have a secret"),
        (with_secret("hosts: a, inject: { sigv4: { service: s3, region: r } }"), "source is `aws`"),
        (with_secret("hosts: a, inject: { path: { segment: 0 } }"), "counted from 1"),
        (with_secret("hosts: a, allow: { request: ANY /, git: }"), "expected keys and values"),
        (with_secret("hosts: a, allow: { request: ANY /, git: {} }"), "matches nothing"),
        (with_secret("hosts: a, allow: { request: ANY /, json: }"), "name a place"),
        (with_secret("hosts: http://a.test"), "insecure_http"),
        (with_secret("hosts: a, inject: { header: Content-Length }"), "frames the message"),
        (tunnel("a.test", "A.test:443"), "overlaps"),
        (tunnel("a.b.test", "**.test"), "overlaps"),
        (tunnel("**.test", "*.b.test"), "overlaps"),
        (tunnel("http://a.test", "a.test:80"), "overlaps"),
        (tunnel("**", "**"), "overlaps"),
    ] {
        let error = error(&policy);
        assert!(error.contains(words), "{error}");
    }
    load(&tunnel("*.test", "*.b.test"));
    load(&tunnel("**", "b.test"));
}

#[test]
#[rustfmt::skip]
fn mistakes_in_roles() {
    let services = "secrets: { k: { env: K } }\nservices: { api: { hosts: a, allow: 'GET /${repo}' } }";
    assert!(error(services).contains("only a role's `params` can fill"));
    let jwt = |keys| format!("r: {{ params: p, identify: {{ jwt: {{ audience: a, {keys} }} }} }}");
    for (roles, words) in [
        ("r: { services: apo }".to_owned(), "did you mean `api`?"),
        ("r: { services: api }".into(), "add `repo` to this role's `params`"),
        ("r: { params: Repo }".into(), "starts with a letter"),
        ("r: { identify: { token: k, network: 10.0.0.0/8 } }".into(), "one of `token`"),
        ("r: { identify: { token: kk } }".into(), "did you mean `k`?"),
        ("r: { identify: { token: k } }, s: { identify: { token: k } }".into(), "also identifies `r`"),
        (jwt("issuer: 'https://i.test'"), "`subject` is missing"),
        (jwt("issuer: 'https://i.test', subject: s"), "which claim fills `p`"),
        (jwt("issuer: 'http://i.test', subject: s, params: { p: c }"), "`https://` URL"),
        ("r: {}, s: {} }\ntests: { request: GET https://a/, expect: deny".into(), "several roles"),
        ("r: { params: p } }\ntests: { request: GET https://a/, expect: deny".into(), "needs the parameter `p`"),
    ] {
        let error = error(&format!("{services}\nroles: {{ {roles} }}"));
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn an_error_never_repeats_a_pasted_secret() {
    let anywhere = [
        "secrets:\n  db: X",
        "secrets:\n  db:\n    value: X",
        "secrets:\n  db:\n    X",
        "secrets:\n  db: { X }",
        "secrets:\n  db: \"X",
        "secrets:\n  db: [X]",
        "secrts: { db: X }",
        "{\"secrets\":{\"db\":\"X\"}}",
        "{\n \"secrets\": {\n  \"db\": \"X\"\n }\n}",
        "vault:\n  token: X",
        "vault:\n  address: https://u:X@v.test",
        "services:\n  a:\n    hosts: a\n    secret: X",
        "services:\n  a:\n    inject: X",
        "services:\n  a:\n    inject: { bearer: X }",
        "services:\n  a:\n    hosts: u:X@a.test",
        "X",
        "DB=X",
    ];
    let token = "ghp_0123456789abcdefghijABCDEFGHIJ";
    let only_tokens = ["secrets:\n  db: { env: X }", "version: X", "X: 1"];
    let cases = anywhere.iter().flat_map(|p| [(p, "hunter2"), (p, token)]);
    for (policy, secret) in cases.chain(only_tokens.iter().map(|p| (p, token))) {
        let error = error(&policy.replace('X', secret));
        assert!(!error.contains(secret), "{error}");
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
fn keys_replace_a_presets_own_but_its_denials_stay() {
    let rule = |keys: &str, request: &str| {
        let config = load(&format!(
            "services:\n  a:\n    preset: anthropic\n    {keys}"
        ));
        let request = request.replace(' ', " https://api.anthropic.com/v1/");
        deciding_rule(&config, &request)
    };
    assert_eq!(rule("also_allow: GET /**", "POST messages"), "a.messages");
    assert_eq!(rule("also_allow: GET /**", "GET files"), "a.also_allow[0]");
    assert_eq!(rule("allow: GET /**", "POST messages"), "none");
    assert_eq!(rule("allow:", "POST messages"), "none");
    assert_eq!(rule("hosts: a.test", "POST messages"), "none");
    assert_eq!(rule("deny: ANY /**", "POST messages"), "a.deny[0]");
    assert_eq!(rule("deny: []", "GET organizations"), "a.no-administration");
}

#[test]
fn every_preset_loads() {
    for Preset { name, yaml } in PRESETS {
        assert!(yaml.starts_with("# "), "{name}");
        let config = load(&service(&format!("preset: {name}\n    secret: k")));
        assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    }
}

#[test]
fn the_preset_flag_takes_the_secret_from_the_placeholders_variable() {
    let config = load_with("", &["github-api", "github-git", "github-api"]).unwrap();
    let sources: Vec<_> = config.secrets.secrets.values().map(|s| &s.source).collect();
    assert_eq!(sources, [&secrets::SourceSpec::Env("GITHUB_TOKEN".into())]);
    let decision = judge(&config, "GET https://api.github.com/user").0.unwrap();
    let permit = decision.permit();
    assert_eq!(permit.auth(), Auth::Inject);
    assert!(load_with("", &["pypi"]).err().unwrap().contains("no hosts"));
    let clash = load_with("services: { openai: { hosts: a } }", &["openai"]);
    assert!(clash.err().unwrap().contains("already has a service"));
}

#[test]
fn the_hugging_face_token_goes_to_the_hub_alone() {
    let config = load_with("", &["huggingface", "huggingface-downloads"]).unwrap();
    let auth = |host: &str| {
        let request = format!("GET https://{host}/acme/model/resolve/main/x");
        judge(&config, &request).0.unwrap().permit().auth()
    };
    assert_eq!(auth("huggingface.co"), Auth::Inject);
    for host in ["cdn-lfs.hf.co", "us.aws.cdn.hf.co", "a.xethub.hf.co"] {
        assert_eq!(auth(host), Auth::None);
    }
}

#[test]
fn the_s3_preset_opens_no_session() {
    let config = load("services: { s3: { preset: aws-s3, hosts: s3.test } }");
    let rule = |url| deciding_rule(&config, url);
    assert_eq!(rule("GET https://s3.test/?list-type=2"), "s3.read");
    assert_eq!(rule("GET https://s3.test/?session"), "s3.no-sessions");
}

#[test]
fn risky_policies_load_with_a_warning() {
    for (keys, words) in [
        ("hosts: a, allow: GTE /x", "did you mean `GET`?"),
        ("hosts: a, secret: k, allow: ANY /**", "write to every path"),
        ("hosts: a, allow: POST /**", "a stranger's key"),
        ("hosts: '*.a', secret: k", "every host that this covers"),
        ("hosts: '**', allow: GET /", "to any host"),
        ("hosts: 'a:80'", "HTTPS on port 80"),
        ("hosts: a, upstream: { networks: 0.0.0.0/0 }", "metadata"),
        ("hosts: a, limits: { tokens: 1 }", "without a `meter`"),
        (
            "preset: openai, limits: { spend: 1 }",
            "until there are `prices`",
        ),
        (
            "preset: github-graphql, secret: k, also_allow: GET /repos/acme/**",
            "narrow the secret",
        ),
        ("preset: openai", "no `secret`"),
        ("hosts: a", "no service uses this secret"),
    ] {
        let policy = format!("secrets: {{ k: {{ env: K }} }}\nservices: {{ a: {{ {keys} }} }}");
        let warnings = load(&policy).warnings;
        assert!(
            warnings.iter().any(|w| w.to_string().contains(words)),
            "{warnings:?}"
        );
    }
}

#[test]
fn graphql_beside_paths_is_no_risk_with_a_narrowed_secret_or_another_role() {
    let warns = |secret: &str, roles: &str| {
        let config = load(&format!(
            "secrets: {{ k: {{ env: K }}, gh: {secret} }}
services:
  rest: {{ preset: github-api, secret: gh, allow: GET /repos/acme/app/** }}
  graph: {{ preset: github-graphql, secret: gh }}\n{roles}"
        ));
        (config.warnings.iter()).any(|warning| warning.to_string().contains("GraphQL"))
    };
    let app =
        "{ github_app: { app_id: 1, installation_id: 2, private_key: k, repositories: app } }";
    assert!(warns("{ env: G }", ""));
    assert!(!warns(app, ""));
    assert!(!warns(
        "{ env: G }",
        "roles: { a: { services: rest }, b: { services: graph } }"
    ));
    let presets = load_with("", &["github-api", "github-graphql"]).unwrap();
    assert!(presets.warnings.is_empty(), "{:?}", presets.warnings);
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
