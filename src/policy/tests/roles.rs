//! Verdicts under roles and their parameters.

use serde_json::json;

use super::*;

const SHARED: &str = "
unmatched: observe
services:
  read: { hosts: a.test, allow: GET /** }
  write: { hosts: a.test, allow: PUT /hidden/**, deny: GET /x, placeholder: { env: W } }
  hidden: { hosts: b.test, allow: GET /** }
  hidden-db: { hosts: 'db.test:5432', tunnel: true }
  web: { hosts: '**', allow: GET /** }
roles:
  reader: { services: read }
  writer: { services: [write, read, hidden, hidden-db] }
  surfer: { services: web }
  idle: {}";

#[test]
fn a_role_sees_only_its_own_services() {
    let policy = policy(SHARED);
    let table = "
        reader > GET /x => read.allow[0]
        writer > GET /x => denied
        writer > PUT /hidden/1 => write.allow[0]
        reader > PUT /hidden/1 => no_rule
        reader > GET https://b.test/ => no_rule
        reader > GET https://c.test/ => observe
        surfer > GET https://c.test/ => web.allow[0]
        surfer > GET https://b.test/ => no_rule
        idle > GET /x => no_rule
        anonymous > GET /x => no_rule
        gone > GET https://c.test/ => no_rule";
    assert_verdicts(&policy, table);
    let (host, anyone) = (Host::parse("db.test").unwrap(), Caller::anonymous());
    let admit = |role| policy.admit(Caller { role, ..anyone }, &host, 5432);
    assert!(matches!(admit("writer"), ConnectDecision::Tunnel(_)));
    for role in ["reader", "surfer", "gone"] {
        assert!(matches!(admit(role), ConnectDecision::Refuse(_)), "{role}");
    }
    let counts = ["writer", "reader", "gone"].map(|role| policy.placeholders(role).len());
    assert_eq!(counts, [1, 0, 0]);
}

#[test]
fn a_refusal_names_nothing_of_another_role() {
    let policy = policy(SHARED);
    for url in [
        "/y",
        "https://b.test/",
        "http://b.test/",
        "https://db.test/",
    ] {
        let refusal = decide(&policy, &format!("reader > PUT {url}")).unwrap_err();
        let shown = format!("{refusal:?}");
        let leaks = shown.contains("hidden") || shown.contains("write");
        assert!(!leaks, "{shown}");
    }
}

fn with_params(rules: &str) -> Policy {
    policy(&format!(
        "services: {{ a: {{ hosts: a.test, {rules} }} }}\nroles: {{ r: {{ services: a, params: p }} }}"
    ))
}

#[test]
fn a_parameter_is_literal_text_in_paths_and_values() {
    // Enough rules for the index to be used.
    let others: String = (0..20).map(|n| format!(", GET /n{n}")).collect();
    let policy = with_params(&format!(
        "allow: ['GET /r/${{p}}/{{a,b}}/**', {{ request: GET /q, query: {{ in: 'x-${{p}}' }} }}{others}]"
    ));
    let table = "
        r p=app > GET /r/app/a/1 => a.allow[0]
        r p=app > GET /r/%61pp/b => a.allow[0]
        r p=app > GET /r/apps/a => no_rule
        r p=app > GET /r/APP/a => no_rule
        r p=web > GET /r/app/a => no_rule
        r p=acme/app > GET /r/acme/app/a => a.allow[0]
        r p=acme/app > GET /r/acme%2Fapp/a => no_rule
        r p=* > GET /r/app/a => no_rule
        r p=app > GET /q?in=x-app => a.allow[1]
        r p=app > GET /q?in=x-web => no_rule
        r > GET /n1 => no_rule";
    assert_verdicts(&policy, table);
}

#[test]
fn a_parameter_in_deny_is_folded_like_the_rest() {
    let policy = with_params(
        "allow: GET /**, deny: ['ANY /u/${p}', { request: GET /q, headers: { u: '${p}' } }]",
    );
    let table = "
        r p=Al+x > GET /u/al%20X/ => denied
        r p=A/b > GET //u/a%2Fb => denied
        r p=Al > GET /q | u: x, AL => denied
        r p=Al > GET /u/bo => a.allow[0]";
    assert_verdicts(&policy, table);
}

#[test]
fn values_that_could_mean_more_than_themselves_are_refused() {
    let policy = with_params("allow: GET /");
    let check = |name: &str, value: &str| {
        let params = Params::from([(name.into(), value.into())]);
        policy.roles()[0].check_params(&params)
    };
    for value in ["app", "acme/app.js", ".github", "a+b@c.test", "bücher"] {
        assert_eq!(check("p", value), Ok(()), "{value}");
    }
    let long = "a".repeat(257);
    for value in [
        "", "*", "..", "a/../b", "/a", "a/", "a//b", "a.", "a%2f", "a;b", "a b", "a\"", "a\x01",
        "${p}", &long,
    ] {
        assert!(check("p", value).is_err(), "{value}");
    }
    assert!(check("q", "a").unwrap_err().contains("no parameter `q`"));
    assert!(policy.roles()[0].check_params(&Params::new()).is_err());
}

#[test]
fn a_jwt_rule_needs_its_subject_and_every_claim() {
    let policy = policy(
        "roles: { r: { identify: { jwt: { issuer: 'https://i.test', audience: k, subject: 'ci:*',
           claims: { groups: dev, /run/protected: true } } } } }",
    );
    let Identify::Jwt(rule) = &policy.roles()[0].identify[0] else {
        panic!("it is not a JWT rule");
    };
    let good = json!({ "sub": "ci:1", "groups": ["ops", "dev"], "run": { "protected": true } });
    assert!(rule.matches(&good));
    for (name, value) in [
        ("sub", json!("CI:1")),
        ("sub", json!(["ci:1"])),
        ("groups", json!([])),
        ("run", json!({})),
    ] {
        let mut claims = good.clone();
        claims[name] = value;
        assert!(!rule.matches(&claims), "{claims}");
    }
}

#[test]
fn other_roles_add_nothing_to_a_roles_index() {
    let service = |n| format!("  s{n}: {{ hosts: a.test, allow: GET /** }}\n");
    let role = |n| format!("  r{n}: {{ services: s{n} }}\n");
    let services: String = (0..100).map(service).collect();
    let roles: String = (0..100).map(role).collect();
    let policy = policy(&format!("services:\n{services}roles:\n{roles}"));
    let host = Host::parse("a.test").unwrap();
    let entries = policy.by_role["r99"].1.get(&host);
    let rules: Vec<_> = entries.flat_map(|l| l.services.allow.all()).collect();
    assert_eq!(rules, [&99]);
}
