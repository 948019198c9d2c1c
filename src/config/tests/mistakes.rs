//! Tests of the errors that a faulty policy gets.

use super::*;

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
