//! Secrets that are made from others, and fields where the gateway itself needs a secret.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::engine::{Engine, password};
use super::*;

const HOUR: u64 = 3600;

/// An authorization server that trades a subject token for `for-SUBJECT`.
struct Exchange {
    origin: Origin,
    log: Arc<Mutex<ExchangeLog>>,
}

#[derive(Default)]
struct ExchangeLog {
    is_down: bool,
    /// Each token that was revoked, and which of Vault's leases were revoked by then.
    revocations: Vec<(String, Vec<bool>)>,
}

impl Exchange {
    fn start(vault: &Engine) -> Self {
        let log = Arc::new(Mutex::new(ExchangeLog::default()));
        let (shared, revoked) = (log.clone(), vault.revocation_watch());
        let origin = Origin::plain(move |mut call| {
            let body = call.body.rest();
            let field = |name: &str| {
                let found = form_urlencoded::parse(&body).find(|(key, _)| key == name);
                found.unwrap().1.into_owned()
            };
            if call.seen.target == "/revoke" {
                (shared.lock().revocations).push((field("token"), revoked()));
                return call.reply(200, &[], "{}");
            }
            let token = format!("for-{}", field("subject_token"));
            let status = if shared.lock().is_down { 503 } else { 200 };
            let reply = json!({ "access_token": token, "expires_in": HOUR });
            call.reply(status, &[], reply.to_string());
        });
        Self { origin, log }
    }

    fn gateway(&self, subject: &str, rest: &str, origin: &Origin, vault: &Engine) -> Gateway {
        let url = format!("http://{}", self.origin.address);
        let source = format!(
            "{{ oauth2: {{ token_url: '{url}/token', revocation_url: '{url}/revoke', \
             token_exchange: {{ subject_token: subject.password }} }} }}"
        );
        let secrets = format!("secrets:\n  subject: {subject}\n");
        let policy = policy(&source, origin).replace("secrets:\n", &secrets);
        Gateway::start(&(policy + &vault.block() + rest))
    }
}

fn token(lease: usize) -> String {
    format!("for-{}", password(lease))
}

#[test]
fn what_is_made_from_a_sandboxs_lease_is_its_own_and_is_revoked_first() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let exchange = Exchange::start(&vault);
    let subject = "{ vault: { path: 'db/creds/${team}', fields: [password] }, per: sandbox }";
    let mut gateway = exchange.gateway(subject, ROLES, &origin, &vault);
    for (lease, team) in ["a", "b"].into_iter().enumerate() {
        let login = create(&gateway, &format!("--name {team} --param team={team}"));
        assert_lacks(&get_as(&gateway, &login).assert_ok().text(), SECRET_CORE);
        assert_eq!(sent(&origin), token(lease));
        assert_eq!(vault.state().leases[lease].path, format!("db/creds/{team}"));
    }

    sandbox(&gateway, "revoke a");
    wait_until("its lease is revoked", || vault.revoked() == [true, false]);
    gateway.stop();

    assert_eq!(vault.revoked(), [true, true]);
    let expected = [
        (token(0), vec![false, false]),
        (token(1), vec![true, false]),
    ];
    assert_eq!(exchange.log.lock().revocations, expected);
    assert_lacks(&gateway.stderr(), "cannot");
}

#[test]
fn a_derived_value_is_replaced_with_its_source_and_never_outlives_it() {
    let (origin, vault) = (echo(), Engine::start(3, HOUR));
    let exchange = Exchange::start(&vault);
    let subject = "{ vault: { path: db/creds/reader, fields: [password] } }";
    let gateway = exchange.gateway(subject, "", &origin, &vault);
    wait_until("a token for a later lease is sent", || {
        gateway.get("/").assert_ok();
        sent(&origin) != token(0)
    });

    // The token's own lifetime is an hour.
    exchange.log.lock().is_down = true;
    wait_until("it is no longer sent", || gateway.get("/").status == 503);
    let last = sent(&origin);
    wait_until("it is revoked", || {
        (exchange.log.lock().revocations.iter()).any(|(token, _)| *token == last)
    });

    exchange.log.lock().is_down = false;
    wait_until("a new one is sent", || gateway.get("/").status == 200);
    assert_ne!(sent(&origin), last);
}

#[test]
fn a_field_can_be_a_roles_token_or_the_login_to_vault() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let source = "{ vault: { path: db/creds/reader, field: password } }";
    let both = "secrets:\n  both: { command: [cat, both.json], fields: [Login, secret.id] }\n";
    let roles = "roles:\n  agent: { services: [api], identify: { token: both.Login } }\n";
    let block = vault.block().replace("base", "both.secret.id");
    let policy = policy(source, &origin).replace("secrets:\n", both) + &block + roles;
    let login = "the-token-of-the-role-agent";
    let output = json!({ "Login": login, "secret.id": SECRET }).to_string();
    let setup = Setup::new(&policy).env("PATH", "/usr/bin:/bin");
    let gateway = setup.file("both.json", &output).start();

    get_as(&gateway, login).assert_ok();
    assert_eq!(sent(&origin), password(0));
}
