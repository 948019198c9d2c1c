//! JWTs from an issuer that the test runs.

use std::sync::Arc;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, encode, get_current_timestamp};
use parking_lot::Mutex;

use super::*;

struct Key {
    id: &'static str,
    private: EncodingKey,
}

impl Key {
    fn new(id: &'static str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let private = EncodingKey::from_ec_der(&pair.serialize_der());
        Self { id, private }
    }

    /// A set that also has keys which must be passed over.
    fn published(&self) -> String {
        let mut jwk = Jwk::from_encoding_key(&self.private, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(self.id.into());
        let shared = json!({ "kty": "oct", "k": "c2hhcmVk" });
        json!({ "keys": [{ "kty": "unheard-of" }, shared, jwk] }).to_string()
    }

    fn sign(&self, claims: &Value) -> String {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.id.into());
        encode(&header, claims, &self.private).unwrap()
    }
}

struct Issuer {
    server: Origin,
    url: String,
    key: Key,
    published: Arc<Mutex<String>>,
}

impl Issuer {
    fn start() -> Self {
        let key = Key::new("first");
        let published = Arc::new(Mutex::new(key.published()));
        let keys = published.clone();
        let server = Origin::start(Http::H1, move |call| {
            let url = format!("https://{}", call.seen.host);
            let body = match call.seen.target.as_str() {
                "/keys" => keys.lock().clone(),
                _ => json!({ "issuer": url, "jwks_uri": format!("{url}/keys") }).to_string(),
            };
            call.reply(200, &[], body);
        });
        Self {
            url: format!("https://b.test:{}", server.address.port()),
            server,
            key,
            published,
        }
    }

    fn role(&self, keys: &str) -> String {
        format!(
            "pod: {{ services: [api, other], identify: [{{ jwt: {{ issuer: \"{}\", \
             audience: keystile, subject: \"agents:*\", ca_file: origin-ca.pem, {keys} }} }}] }}",
            self.url
        )
    }

    /// Valid claims, with `changes`. A null removes a claim.
    fn claims(&self, changes: Value) -> Value {
        let exp = get_current_timestamp() + 600;
        let mut claims =
            json!({ "iss": self.url, "aud": ["keystile"], "sub": "agents:a", "exp": exp });
        let fields = claims.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        claims
    }

    fn token(&self, changes: Value) -> String {
        self.key.sign(&self.claims(changes))
    }
}

#[test]
fn a_pod_keeps_its_sandbox_while_each_token_ends_its_own_streams() {
    let (origin, issuer) = (Origin::scripted(Http::H1), Issuer::start());
    let setup = setup(&origin, &issuer.role("token_file: reader"));
    let gateway = setup.file("reader", "discovery-token\n").start();
    let open = |uid: &str, life: u64| {
        let pod = json!({ "pod": { "uid": uid } });
        let token =
            issuer.token(json!({ "kubernetes.io": pod, "exp": get_current_timestamp() + life }));
        Stream::open(&gateway, &origin, "a.test", Some(&token))
    };
    let [mut rotated, mut neighbour, first] = [open("one", 600), open("two", 600), open("one", 8)];

    first.assert_breaks();
    rotated.assert_flows();
    let id = |index| string(&gateway.event("request", index)["sandbox_id"]);
    assert!(id(0) == id(2) && id(0) != id(1));
    assert_eq!(
        issuer.server.targets(),
        ["/.well-known/openid-configuration", "/keys"]
    );
    assert_eq!(
        issuer.server.last().header("authorization"),
        ["Bearer discovery-token"]
    );

    command(&gateway, &format!("sandbox revoke {}", id(0)), 0);
    rotated.assert_breaks();
    neighbour.assert_flows();
    let next = issuer.token(json!({ "kubernetes.io": { "pod": { "uid": "one" } } }));
    assert_login_refused(&gateway, Some(&next), "revoked");
}

#[test]
fn each_part_of_a_jwt_is_checked() {
    let (origin, issuer, stranger) = (Origin::ok(), Issuer::start(), Issuer::start());
    let gateway = setup(&origin, &issuer.role("")).start();
    let (now, claims) = (get_current_timestamp(), issuer.claims(json!({})));
    let shared = encode(
        &Header::default(),
        &claims,
        &EncodingKey::from_secret(b"shared").unwrap(),
    );
    let genuine = issuer.key.sign(&claims);
    let unsigned = format!(
        "eyJhbGciOiJub25lIn0.{}.",
        genuine.split('.').nth(1).unwrap()
    );
    for (token, why) in [
        (issuer.token(json!({ "aud": "other" })), "no role accepts"),
        (issuer.token(json!({ "aud": null })), "no role accepts"),
        (
            issuer.token(json!({ "sub": "admins:a" })),
            "no role accepts",
        ),
        (issuer.token(json!({ "exp": now - 1 })), "has expired"),
        (issuer.token(json!({ "exp": null })), "`exp` is missing"),
        (issuer.token(json!({ "nbf": now + 500 })), "not valid yet"),
        (stranger.key.sign(&claims), "not signed with"),
        (stranger.token(json!({})), "unknown"),
        (shared.unwrap(), "must be signed with RSA"),
        (unsigned, "must be signed with RSA"),
    ] {
        assert_login_refused(&gateway, Some(&token), why);
    }
    assert_eq!(report(&gateway, "sandbox list"), json!([]));
    assert_eq!(
        (origin.connections(), stranger.server.connections()),
        (0, 0)
    );
    visit(
        &gateway,
        Some(&issuer.token(json!({ "aud": "keystile", "nbf": now + 30 }))),
    );
}

#[test]
fn a_new_key_is_fetched_but_made_up_ones_cause_few_fetches() {
    let (origin, issuer) = (Origin::ok(), Issuer::start());
    let gateway = setup(&origin, &issuer.role("")).start();
    let (old, next) = (issuer.token(json!({})), Key::new("second"));
    let new = next.sign(&issuer.claims(json!({})));
    let started = std::time::Instant::now();
    for _ in 0..30 {
        assert_login_refused(&gateway, Some(&new), "not signed with");
    }
    let fetches = gateway.metric("keystile_issuer_key_fetches_total", &[]);
    assert!(fetches <= 1 + started.elapsed().as_secs() / 5, "{fetches}");

    *issuer.published.lock() = next.published();
    wait_until("the new key is taken", || is_admitted(&gateway, Some(&new)));
    assert_login_refused(&gateway, Some(&old), "not signed with");
    drop(issuer);
    visit(&gateway, Some(&new));
}

#[test]
fn an_issuer_without_keys_stops_only_its_own_sandboxes() {
    let (origin, issuer) = (Origin::ok(), Issuer::start());
    *issuer.published.lock() = "<html>".into();
    let gateway = setup(&origin, &issuer.role("")).start();
    let reply = connect(&mut gateway.raw(), "a.test", Some(&issuer.token(json!({}))));
    reply.assert_refused(502, "upstream_failed");
    assert_has(&gateway.stderr(), "the reply is not JSON");
    visit(&gateway, Some(&create(&gateway, "--role pod")));
}

#[test]
fn claims_fill_parameters_as_literal_text() {
    let (origin, issuer) = (Origin::ok(), Issuer::start());
    let role = issuer.role("jwks_file: keys.json, sandbox_claim: run, params: { repo: /ci/repo }");
    let policy = policy(
        &origin,
        &role.replace("identify:", "params: [repo], identify:"),
    );
    let setup = Setup::new(&policy.replacen("[GET /**]", "[\"GET /${repo}/**\"]", 1));
    let keys = format!("\u{feff}{}\r\n", issuer.key.published());
    let gateway = setup.file("keys.json", &keys).start();
    let token = |run: u32, repo: &str| issuer.token(json!({ "run": run, "ci": { "repo": repo } }));

    let mut raw = enter(&gateway, "a.test", Some(&token(1, "acme/app")));
    raw.ask("GET /acme/app/x", "a.test").assert_ok();
    raw.ask("GET /acme/other/x", "a.test")
        .assert_refused(403, "no_rule");
    assert_login_refused(&gateway, Some(&token(1, "acme/other")), "other parameters");
    assert_login_refused(&gateway, Some(&token(2, "**")), "may hold only");
    assert_login_refused(
        &gateway,
        Some(&issuer.token(json!({ "run": 3 }))),
        "`/ci/repo` is missing",
    );
    assert_eq!(issuer.server.connections(), 0);
}

#[test]
fn an_exchanged_token_outlives_its_jwt_but_not_its_rule_or_sandbox() {
    let (origin, issuer) = (Origin::ok(), Issuer::start());
    let mut gateway = setup(&origin, &issuer.role("")).start();
    let jwt = issuer.token(json!({ "exp": get_current_timestamp() + 8 }));
    gateway.setup.write("jwt", &format!("{jwt}\n"));
    let issued = report(
        &gateway,
        "sandbox create --jwt-file jwt --ttl 99y --state-dir none",
    );
    let token = string(&issued["token"]);
    let expires = humantime::parse_rfc3339(&string(&issued["expires_at"])).unwrap();
    let life = expires
        .duration_since(std::time::SystemTime::now())
        .unwrap();
    assert!((86_000..=86_400).contains(&life.as_secs()));

    wait_until("the JWT expires", || !is_admitted(&gateway, Some(&jwt)));
    assert_has(
        &command(&gateway, "sandbox create --jwt-file jwt", 2),
        "has expired",
    );
    gateway.restart();
    let fresh = issuer.token(json!({}));
    for password in [&token, &fresh] {
        assert_eq!(visit(&gateway, Some(password))["sandbox_id"], issued["id"]);
    }
    assert_eq!(call(&gateway, &token, "POST /v1/exchange", "").0, 401);
    assert_eq!(call(&gateway, &fresh, "GET /v1/sandboxes", "").0, 401);

    gateway.reload(&policy(
        &origin,
        &issuer.role("").replace("agents:*", "others:*"),
    ));
    assert_login_refused(&gateway, Some(&token), "no longer accepts");
    gateway.reload(&policy(&origin, &issuer.role("")));
    command(
        &gateway,
        &format!("sandbox revoke {}", string(&issued["name"])),
        0,
    );
    assert_login_refused(&gateway, Some(&token), "revoked");
    assert_eq!(call(&gateway, &fresh, "POST /v1/exchange", "").0, 401);
}

#[test]
fn of_two_clusters_with_one_issuer_name_the_removed_one_loses_its_streams_and_tokens() {
    let (origin, issuer) = (Origin::scripted(Http::H1), Issuer::start());
    let role = |clusters: &[&str]| {
        let url = &issuer.url;
        let rule = |name| {
            format!(
                "{{ jwt: {{ issuer: '{url}', audience: keystile, subject: '*', jwks_file: {name} }} }}"
            )
        };
        let rules: Vec<_> = clusters.iter().map(rule).collect();
        format!(
            "pod: {{ services: [api], identify: [{}] }}",
            rules.join(", ")
        )
    };
    let keys = [Key::new("east"), Key::new("west")];
    let setup = setup(&origin, &role(&["east", "west"]));
    let setup = (keys.iter()).fold(setup, |setup, key| setup.file(key.id, &key.published()));
    let gateway = setup.start();
    let [(mut east, east_token), (west, west_token)] = keys.map(|key| {
        let jwt = key.sign(&issuer.claims(json!({})));
        let token = string(&call(&gateway, &jwt, "POST /v1/exchange", "").1["token"]);
        (Stream::open(&gateway, &origin, "a.test", Some(&jwt)), token)
    });

    gateway.reload(&policy(&origin, &role(&["east"])));

    assert_login_refused(&gateway, Some(&west_token), "no longer accepts");
    west.assert_breaks();
    east.assert_flows();
    assert!(is_admitted(&gateway, Some(&east_token)));
}
