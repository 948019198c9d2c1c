//! The life of a lease, with Vault as its source.

use serde_json::json;

use super::engine::{Engine, password};
use super::*;

const HOUR: u64 = 3600;
const SHARED: &str = "{ vault: { path: db/creds/reader, field: password } }";
const OWN: &str = "{ vault: { path: 'db/creds/${team}', data: { name: 'for-${team}', n: 1 }, \
                   field: password }, per: sandbox }";

fn start(source: &str, origin: &Origin, vault: &Engine) -> Gateway {
    let roles = if source == OWN { ROLES } else { "" };
    Gateway::start(&(policy(source, origin) + &vault.block() + roles))
}

#[test]
fn a_lease_is_minted_once_when_first_needed_and_revoked_at_shutdown() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let mut gateway = start(SHARED, &origin, &vault);
    assert!(vault.state().leases.is_empty());

    let mut client = gateway.client("a.test", Http::H2);
    let exchanges: Vec<_> = (0..50).map(|_| client.start(get("/"))).collect();
    for exchange in exchanges {
        assert_lacks(&exchange.reply().assert_ok().text(), SECRET_CORE);
    }
    assert_eq!(sent(&origin), password(0));
    let issued = lease_event(&gateway, "issued");
    assert_fields(
        &issued,
        json!({ "lease_id": "db/creds/reader/0", "sandbox": null }),
    );
    let metric = |name: &str| gateway.metric(&format!("keystile_{name}"), &["secret=\"key\""]);
    assert_eq!(metric("secret_uses_total"), 50);
    assert_eq!([metric("secret_fetches_total"), metric("leases")], [1, 1]);
    assert!((HOUR / 2..HOUR).contains(&metric("lease_life_seconds")));

    drop(client);
    gateway.stop();
    assert_eq!(vault.revoked(), [true]);
    assert_eq!(vault.state().tokens, [false]);
    lease_event(&gateway, "revoked");
}

#[test]
fn a_renewable_lease_is_renewed_and_any_other_is_replaced() {
    let (origin, vault) = (echo(), Engine::start(3, HOUR));
    vault.state().renewable = true;
    let gateway = start(SHARED, &origin, &vault);
    wait_until("the lease has outlived its first term", || {
        gateway.get("/").assert_ok();
        vault.state().leases[0].renewals >= 2
    });
    assert_eq!(sent(&origin), password(0));

    let vault = Engine::start(3, HOUR);
    let gateway = start(SHARED, &origin, &vault);
    wait_until("the third lease is in use", || {
        assert_lacks(&gateway.get("/").assert_ok().text(), SECRET_CORE);
        sent(&origin) == password(2)
    });
    lease_event(&gateway, "expired");
}

#[test]
fn a_lease_is_replaced_before_the_token_that_made_it_ends() {
    let (origin, vault) = (echo(), Engine::start(HOUR, 4));
    vault.state().renewable = true;
    let mut gateway = start(SHARED, &origin, &vault);
    gateway.get("/").assert_ok();
    wait_until("another lease is in use", || {
        gateway.get("/").assert_ok();
        sent(&origin) != password(0)
    });
    let state = vault.state();
    assert!(state.leases[1].token > state.leases[0].token);
    drop(state);

    gateway.stop();
    assert!(!vault.revoked().contains(&false));
    assert_lacks(&gateway.stderr(), "may be left");
}

#[test]
fn a_dead_token_brings_a_login_and_a_denied_path_does_not() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let gateway = start(OWN, &origin, &vault);
    let denied = create(&gateway, "--param team=forbidden");
    get_as(&gateway, &denied).assert_refused(503, "secret_unavailable");
    assert_has(&gateway.stderr(), "its policy does not allow");
    assert_eq!(vault.state().tokens, [true]);

    vault.state().tokens[0] = false;
    get_as(&gateway, &create(&gateway, "--param team=a")).assert_ok();
    assert_eq!(vault.state().leases[0].token, 1);
}

#[test]
fn each_sandbox_has_its_own_lease_until_it_ends() {
    // It gives away the first sandbox's value to whoever asks.
    let origin = Origin::start(Http::H1, |call| call.reply(200, &[], password(0)));
    let vault = Engine::start(HOUR, HOUR);
    let gateway = start(OWN, &origin, &vault);
    let first = create(&gateway, "--name first --param team=a");
    let second = create(&gateway, "--name second --param team=b:c");
    for (token, n) in [(&first, 0), (&second, 1), (&first, 0)] {
        assert_lacks(&get_as(&gateway, token).assert_ok().text(), SECRET_CORE);
        assert_eq!(sent(&origin), password(n));
    }
    assert_eq!(vault.state().leases[1].path, "db/creds/b%3Ac");
    assert_eq!(
        vault.state().leases[1].data,
        json!({ "name": "for-b:c", "n": 1 })
    );

    sandbox(&gateway, "revoke first");
    assert_eq!(lease_event(&gateway, "revoked")["sandbox"], "first");
    assert_eq!(vault.revoked(), [true, false]);

    get_as(&gateway, &create(&gateway, "--ttl 8s --param team=c")).assert_ok();
    wait_until("the expired sandbox's lease is revoked", || {
        vault.revoked() == [true, false, true]
    });
}

#[test]
fn a_parameter_cannot_reach_another_path() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let gateway = start(OWN, &origin, &vault);
    let token = create(&gateway, "--param team=a/admin");
    get_as(&gateway, &token).assert_refused(503, "secret_unavailable");
    assert_has(&gateway.stderr(), "without a slash");
    assert!(vault.state().leases.is_empty());
}

#[test]
fn a_revocation_is_retried_until_vault_is_back() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let gateway = start(OWN, &origin, &vault);
    get_as(&gateway, &create(&gateway, "--name one --param team=a")).assert_ok();
    vault.state().sealed = true;
    sandbox(&gateway, "revoke one");
    lease_event(&gateway, "revoke_failed");
    vault.state().sealed = false;
    lease_event(&gateway, "revoked");
    assert_eq!(vault.revoked(), [true]);
}

#[test]
fn a_reload_keeps_an_unchanged_lease_and_revokes_a_changed_one() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let gateway = start(SHARED, &origin, &vault);
    let text = gateway.setup.read("keystile.yaml");
    gateway.get("/").assert_ok();
    gateway.reload(&format!("{text}# edited\n"));
    gateway.get("/").assert_ok();
    assert_eq!(vault.revoked(), [false]);

    gateway.reload(&text.replace("reader", "writer"));
    gateway.get("/").assert_ok();
    wait_until("the old lease is revoked", || {
        vault.revoked() == [true, false]
    });
    assert_eq!(vault.state().tokens, [true]);
}

#[test]
fn a_start_revokes_what_a_crash_left_but_nothing_of_a_running_gateway() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let mut crashed = start(SHARED, &origin, &vault);
    let state = crashed.setup.path("state");
    let text = crashed.setup.read("keystile.yaml");
    let beside = || {
        let setup = Setup::new(&text);
        std::os::unix::fs::symlink(&state, setup.path("state")).unwrap();
        setup.start()
    };
    crashed.get("/").assert_ok();
    let running = beside();
    running.get("/").assert_ok();
    crashed.signal(Signal::KILL);
    assert_eq!(crashed.exit_status(), None);
    for file in std::fs::read_dir(&state).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap_or_default();
        assert_lacks(&String::from_utf8_lossy(&bytes), SECRET_CORE);
    }

    let _next = beside();
    wait_until("the lease and the token are revoked", || {
        vault.revoked()[0] && !vault.state().tokens[0]
    });
    assert_eq!(vault.revoked(), [true, false]);
    assert!(vault.state().tokens[1]);
}

#[test]
fn a_rejected_lease_is_replaced_and_revoked_and_nothing_is_replayed() {
    let origin = Origin::start(Http::H1, |call| {
        let dead = call.seen.header("authorization") == [bearer(&password(0))];
        call.reply(if dead { 401 } else { 200 }, &[], "");
    });
    let vault = Engine::start(HOUR, HOUR);
    let gateway = start(SHARED, &origin, &vault);
    let (mut client, mut posts) = (gateway.client("a.test", Http::H1), 0);
    wait_until("a new lease is in use", || {
        posts += 1;
        client.send(post("/charge", "1")).status == 200
    });
    assert_eq!(origin.seen().len(), posts);
    wait_until("the old one is revoked", || {
        vault.revoked() == [true, false]
    });
}

#[test]
fn a_lease_without_the_field_is_revoked() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let mut gateway = start(&SHARED.replace("password", "pasword"), &origin, &vault);
    gateway.get("/").assert_refused(503, "secret_unavailable");
    assert_has(&gateway.stderr(), "no field `pasword`");
    gateway.stop();
    assert!(vault.revoked()[0] && !vault.revoked().contains(&false));
}

#[test]
fn a_standby_is_followed_with_the_namespace() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let active = vault.origin.address;
    let standby = Origin::plain(move |call| {
        let location = format!("http://{active}{}", call.seen.target);
        call.reply(307, &[("location", &location)], "");
    });
    let block = (vault.block()).replace(&active.to_string(), &standby.address.to_string());
    let setup = Setup::new(&(policy(SHARED, &origin) + &block));
    let gateway = setup.env("BAO_NAMESPACE", "team/a").start();
    gateway.get("/").assert_ok();
    for seen in vault.origin.seen() {
        assert_eq!(seen.header("x-vault-namespace"), ["team/a"]);
    }
}

#[test]
fn a_redirect_never_takes_a_token_off_tls() {
    let (origin, plain) = (echo(), RawOrigin::start());
    let location = format!("http://{}/v1/x", plain.address);
    let standby = Origin::start(Http::H1, move |call| {
        call.reply(307, &[("location", &location)], "");
    });
    let port = standby.address.port();
    let block = format!("vault: {{ address: 'https://a.test:{port}', ca_file: origin-ca.pem }}\n");
    let setup = Setup::new(&(policy(SHARED, &origin) + &block));
    let gateway = setup.env("VAULT_TOKEN", SECRET).start();
    gateway.get("/").assert_refused(503, "secret_unavailable");
    assert_has(&gateway.stderr(), "an address that is not https");
    plain.assert_untouched();
}

#[test]
fn a_live_check_reports_each_secret_and_leaves_nothing() {
    let (origin, vault) = (echo(), Engine::start(HOUR, HOUR));
    let setup = Setup::new(&(policy(SHARED, &origin) + &vault.block()));
    let report = setup.run("check --live").assert_exit(0);
    let report = report.stdout + &report.stderr;
    assert_has(&report, "secret `key` (vault): ok, valid for ");
    assert_lacks(&report, SECRET_CORE);
    assert_eq!(vault.revoked(), [true]);
    assert_eq!(vault.state().tokens, [false]);

    vault.state().sealed = true;
    let report = setup.run("check --live").assert_exit(1);
    assert_has(&(report.stdout + &report.stderr), "sealed");
}
