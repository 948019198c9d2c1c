//! Fields, a secret's `hosts`, and the shapes of `inject`.

use super::*;
use crate::policy::BasicAuth;

const SECRETS: &str = "secrets:
  k: { env: K }
  k.old: { env: OLD }
  db: { vault: { path: database/creds/r, fields: [username, password] } }
  user: { vault: { path: database/creds/r, field: username } }
  pay: { env: PAY, hosts: [a.test, '*.pay.test', 'id.test:8443'] }
  aws: { aws: { access_key_id: k, secret_access_key: pay } }
";

fn policy(secret: &str, keys: &str) -> String {
    let hosts = if keys.contains("hosts:") {
        ""
    } else {
        ", hosts: a.test"
    };
    format!("{SECRETS}  s: {secret}\nservices:\n  a: {{ {keys}{hosts} }}\n")
}

#[track_caller]
fn assert_refused(secret: &str, keys: &str, why: &str) {
    let error = error(&policy(secret, keys));
    assert!(error.contains(why), "{secret}, {keys}: {error}");
}

fn exchange(url: &str, subject: &str) -> String {
    format!(
        "{{ oauth2: {{ token_url: '{url}', token_exchange: {{ subject_token: {subject} }} }} }}"
    )
}

#[test]
fn each_mistake_in_inject_is_named() {
    for (inject, why) in [
        ("[]", "from 1 to 16"),
        ("{}", "name a place"),
        ("{ prefix: 'Bot ' }", "goes with `header`"),
        ("{ header: Authorization, prefix: Bot }", "a space after it"),
        ("{ header: A, prefix: \"a\\r\\nB: \" }", "printable ASCII"),
        ("{ header: A, query: b }", "make `inject` a list"),
        ("{ heder: A }", "did you mean `header`"),
        ("{ basic: { secret_in: user, user: u } }", "give no other"),
        ("{ basic: { password: p } }", "`secret_in: user`"),
        ("{ basic: { user_field: username } }", "do not list"),
        ("[bearer, { basic: u }]", "the same place"),
        ("[{ header: A }, { header: a }]", "the same place"),
        ("[{ json: /a }, { json: /a/b }]", "the same place"),
        ("[{ json: /a }, { form: a }]", "not both"),
        ("[{ header: A, secret: k }]", "names its own secret"),
        ("[bearer, { header: A, secret: kk }]", "did you mean `k`"),
        ("[bearer, { header: A, secret: aws }]", "signs requests"),
        (
            "[{ form: a }, { sigv4: { service: s, region: r }, secret: aws }]",
            "signs the body",
        ),
        (
            "[bearer, { header: A, secret: user }, { header: B, secret: db.password }]",
            "fetched apart",
        ),
    ] {
        assert_refused("{ env: S }", &format!("secret: k, inject: {inject}"), why);
    }
    let unnamed = "inject: [{ header: A, secret: k }, { header: B }]";
    assert_refused("{ env: S }", unnamed, "needs a `secret`");
    let plain = "inject: { secret: k }, hosts: 'http://a.test'";
    assert_refused("{ env: S }", plain, "unencrypted");
    assert_refused(
        "{ env: S }",
        "inject: { secret: k }, hosts: '**'",
        "any host",
    );
}

#[test]
fn a_user_name_keeps_its_spelling() {
    let config = load(&policy("{ env: S }", "secret: k, inject: { basic: 0x10 }"));
    let inject = &config.policy.services()[0].injections()[0].inject;
    assert_eq!(*inject, Inject::Basic(BasicAuth::User("0x10".into())));
}

#[test]
fn a_reference_names_one_value() {
    load(&policy("{ env: S }", "secret: k.old"));
    for (secret, reference, why) in [
        ("{ env: S }", "db", "`db.username`, `db.password`"),
        ("{ env: S }", "db.Password", "no such field"),
        ("{ env: S }", "k.new", "has no `fields`"),
        ("{ env: S }\n  db.x: { env: X }", "k", "a field of `db`"),
        ("{ env: S, fields: [a] }", "k", "goes beside `command`"),
        ("{ command: [x], fields: [] }", "k", "is empty"),
        ("{ command: [x], fields: [a, a] }", "k", "listed twice"),
        ("{ vault: { path: p } }", "k", "give `field`"),
        (
            "{ vault: { path: p, field: a, fields: b } }",
            "k",
            "or else",
        ),
        (&exchange("https://a.test", "db"), "k", "name one field"),
    ] {
        assert_refused(secret, &format!("secret: {reference}"), why);
    }
}

#[test]
fn a_secret_made_from_a_sandboxs_own_is_per_sandbox_and_needs_its_parameters() {
    let own = "\n  own: { command: [x, '${team}'], per: sandbox }";
    let secret = exchange("https://id.test", "own") + own;
    assert_refused(&secret, "secret: s", "uses `${team}`");
    for (block, why) in [
        ("canaries: s", "one plain value"),
        (
            "vault: { auth: { jwt: { role: r, token: s } } }",
            "logs in once",
        ),
    ] {
        let error = error(&(policy(&secret, "secret: k") + block));
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_secret_with_hosts_goes_nowhere_else() {
    let derived = exchange("https://id.test:8443/token", "pay");
    let sign = "secret: aws, inject: { sigv4: { service: s, region: r } }";
    for keys in [
        "secret: pay, hosts: [a.test, x.pay.test, '*.pay.test']",
        "secret: pay, upstream: { address: 'id.test:8443' }",
        "secret: s",
        sign,
    ] {
        load(&policy(&derived, keys));
    }
    for (keys, host) in [
        ("secret: pay, hosts: [a.test, b.test]", "b.test"),
        ("secret: pay, hosts: 'a.test:8443'", "a.test:8443"),
        ("secret: pay, hosts: '**.pay.test'", "**.pay.test"),
        (
            "secret: pay, hosts: 'http://a.test:443', insecure_http: true",
            "http://a.test:443",
        ),
        ("secret: pay, upstream: { address: 'b.test:443' }", "b.test"),
        (
            "secret: k, inject: [bearer, { query: q, secret: pay }], hosts: b.test",
            "b.test",
        ),
        ("secret: s, hosts: b.test", "b.test"),
        (&format!("{sign}, hosts: b.test"), "b.test"),
    ] {
        assert_refused(&derived, keys, &format!("sends it to `{host}`"));
    }
    for (secret, why) in [
        (&*exchange("https://b.test/t", "pay"), "uses it at `b.test`"),
        (
            "{ oauth2: { jwt_bearer: { private_key: pay } } }",
            "does not name the server",
        ),
        (
            "{ aws_secrets_manager: { id: a, credentials: aws, region: r } }",
            "uses it at `secretsmanager.r.amazonaws.com`",
        ),
        ("{ env: S, hosts: [] }", "`hosts` is empty"),
    ] {
        assert_refused(secret, "secret: k", why);
    }
    for (block, why) in [
        (
            "vault: { address: 'https://b.test', auth: { jwt: { role: r, token: pay } } }",
            "uses it at `b.test`",
        ),
        (
            "approvals: { webhook: { url: k, secret: pay } }",
            "only for",
        ),
    ] {
        let error = error(&(policy("{ env: S }", "secret: k") + block));
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_stored_value_is_bound_to_how_it_is_used() {
    let destinations = |secrets: &str, keys: &str| {
        let config = load(&format!(
            "secrets: {{ k: {{ stored: true }}, e: {{ env: E }}, {secrets} }}\n\
             services: {{ a: {{ hosts: a.test, {keys} }} }}"
        ));
        let binding = config.secrets.bindings().next().unwrap();
        binding.destinations.clone()
    };
    let signer = "secret: s, inject: { sigv4: { service: s3, region: r } }";
    let aws = |keys| {
        destinations(
            &format!("s: {{ aws: {{ access_key_id: e, {keys} }} }}"),
            signer,
        )
    };
    let oauth2 = |keys| {
        let client = "token_url: 'https://id.test', client_id: c";
        destinations(
            &format!("s: {{ oauth2: {{ {client}, {keys} }} }}"),
            "secret: s",
        )
    };
    let json = |keys| destinations("", &format!("secret: k, {keys}"));
    for (stored_for, other) in [
        (
            aws("secret_access_key: k"),
            aws("secret_access_key: e, session_token: k"),
        ),
        (
            oauth2("client_assertion: { private_key: k }"),
            oauth2("client_secret: k"),
        ),
        (
            oauth2("jwt_bearer: { private_key: k }"),
            oauth2("refresh_token: k"),
        ),
        (
            json("inject: { json: /k }, upstream: { address: 'b.test:1' }"),
            json("inject: { json: '/k, dialled at b.test:1' }"),
        ),
    ] {
        assert!(!other.is_subset(&stored_for), "{other:?}");
    }
}
