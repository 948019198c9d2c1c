//! Permission that ends while connections are open: revocation, expiry, reloads and blocks.

use super::*;

const ROLE: &str = "coder: { services: [api, other] }";

fn role_with(keys: &str) -> String {
    format!("coder: {{ services: [api, other], {keys} }}")
}

#[test]
fn a_revocation_ends_one_sandbox_and_spares_the_others() {
    let origin = Origin::scripted(Http::H1);
    let gateway = setup(&origin, ROLE).start();
    let [goes, stays] =
        ["goes", "stays"].map(|name| create(&gateway, &format!("--role coder --name {name}")));
    let mut idle = enter(&gateway, "a.test", Some(&goes));
    let [ending, mut lasting] =
        [&goes, &stays].map(|token| Stream::open(&gateway, &origin, "a.test", Some(token)));

    command(&gateway, "sandbox revoke goes", 0);

    idle.ask("GET /", "a.test")
        .assert_refused(403, "unauthenticated");
    assert_login_refused(&gateway, Some(&goes), "revoked");
    ending.assert_breaks();
    lasting.assert_flows();
    let expected = json!({ "action": "revoke", "sandbox": "goes", "operator": "admin" });
    assert_fields(&gateway.event("sandbox", 2), expected);

    assert_has(
        &command(&gateway, "sandbox revoke goes", 1),
        "no sandbox `goes`",
    );
    let successor = create(&gateway, "--role coder --name goes");
    assert!(is_admitted(&gateway, Some(&successor)) && !is_admitted(&gateway, Some(&goes)));
}

#[test]
fn an_expiry_ends_streams_and_is_recorded() {
    let origin = Origin::scripted(Http::H1);
    let gateway = setup(&origin, ROLE).start();
    let token = create(&gateway, "--role coder --ttl 8s");

    Stream::open(&gateway, &origin, "a.test", Some(&token)).assert_breaks();

    assert_login_refused(&gateway, Some(&token), "expired");
    assert_eq!(gateway.event("sandbox", 1)["action"], "expire");
    assert_eq!(report(&gateway, "sandbox list"), json!([]));
}

#[test]
fn a_static_token_or_address_stays_revoked_until_it_is_reinstated() {
    for (way, password, name) in [
        ("token: login", Some(STATIC_TOKEN), "coder:token:login"),
        ("network: 127.0.0.1/32", None, "coder:network:127.0.0.1"),
    ] {
        let origin = Origin::ok();
        let mut gateway = setup(&origin, &role_with(&format!("identify: [{{ {way} }}]"))).start();
        let first = visit(&gateway, password);
        assert_eq!(first["sandbox"], name);
        assert_has(
            &command(&gateway, &format!("sandbox reinstate {name}"), 1),
            "not ended",
        );

        command(
            &gateway,
            &format!("sandbox revoke {}", string(&first["sandbox_id"])),
            0,
        );
        gateway.restart();
        assert_login_refused(&gateway, password, "revoked");
        assert_eq!(report(&gateway, "sandbox list")[0]["state"], "revoked");

        command(&gateway, &format!("sandbox reinstate {name}"), 0);
        assert_ne!(visit(&gateway, password)["sandbox_id"], first["sandbox_id"]);
        let events = gateway.events("sandbox");
        let actions: Vec<_> = events.iter().map(|event| &event["action"]).collect();
        assert_eq!(actions, ["start", "revoke", "reinstate", "start"]);
    }
}

#[test]
fn a_lifetime_runs_from_first_use_across_restarts() {
    let origin = Origin::ok();
    let role = role_with("identify: [{ token: login }], lifetime: 1s");
    let mut gateway = setup(&origin, &role).start();
    wait_until("the sandbox expires", || {
        !is_admitted(&gateway, Some(STATIC_TOKEN))
    });
    assert_eq!(gateway.event("sandbox", 1)["action"], "expire");
    gateway.restart();
    assert_login_refused(&gateway, Some(STATIC_TOKEN), "expired");
    assert_eq!(gateway.events("sandbox").len(), 2);
}

#[test]
fn a_changed_static_token_ends_the_old_one_s_streams() {
    let origin = Origin::scripted(Http::H1);
    let gateway = setup(&origin, &role_with("identify: [{ token: login }]")).start();
    let stream = Stream::open(&gateway, &origin, "a.test", Some(STATIC_TOKEN));

    gateway
        .setup
        .write("login", "\u{feff}rotated-Hj5Wp3Zs6Yf1Gc\r\n");

    stream.assert_breaks();
    assert_login_refused(&gateway, Some(STATIC_TOKEN), "unknown");
    assert!(is_admitted(&gateway, Some("rotated-Hj5Wp3Zs6Yf1Gc")));
}

#[test]
fn a_reload_ends_the_logins_that_it_no_longer_accepts() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Setup::new(&api(origin.address, ALLOW_ALL))
        .file("login", STATIC_TOKEN)
        .start();
    let open = |password| Stream::open(&gateway, &origin, "a.test", password);
    let reload = |role: &str| gateway.reload(&policy(&origin, role));

    let anonymous = open(None);
    reload(&role_with(
        "identify: [{ token: login }, { network: 127.0.0.0/8 }]",
    ));
    anonymous.assert_breaks();

    let token = create(&gateway, "--role coder");
    let [by_network, mut by_token, mut issued] = [None, Some(STATIC_TOKEN), Some(&token)].map(open);
    reload(&role_with("identify: [{ token: login }]"));
    by_network.assert_breaks();
    by_token.assert_flows();

    reload(ROLE);
    by_token.assert_breaks();
    issued.assert_flows();

    for (role, why) in [
        (role_with("params: [repo]"), "parameter"),
        (ROLE.replace("coder", "renamed"), "role no longer exists"),
        // Last, since this ends the sandbox for good.
        (role_with("lifetime: 1ms"), "expired"),
    ] {
        reload(&role);
        assert_login_refused(&gateway, Some(&token), why);
    }
    issued.assert_breaks();
}

#[test]
fn two_gateways_on_one_store_share_sandboxes_and_blocks() {
    let origin = Origin::scripted(Http::H1);
    let first = setup(&origin, ROLE).start();
    let state = first.setup.path("state");
    let second = setup(&origin, ROLE);
    std::os::unix::fs::symlink(state, second.path("state")).unwrap();
    let second = second.start();

    let token = create(&first, "--role coder --name shared");
    let [to_a, to_c] =
        ["a.test", "c.test"].map(|host| Stream::open(&second, &origin, host, Some(&token)));
    command(&first, "block add c.test", 0);
    to_c.assert_breaks();
    command(&first, "sandbox revoke shared", 0);
    to_a.assert_breaks();
}

#[test]
fn a_block_cuts_one_host_off_until_it_is_removed() {
    let origin = Origin::scripted(Http::H1);
    let other = service("other", "c.test", origin.address, ALLOW_ALL);
    let mut gateway = Gateway::start(&(api(origin.address, ALLOW_ALL) + &other));
    let mut idle = enter(&gateway, "a.test", None);
    let [ending, mut lasting] =
        ["a.test", "c.test"].map(|host| Stream::open(&gateway, &origin, host, None));

    assert_eq!(
        command(&gateway, "block add A.Test.", 0),
        "blocked a.test\n"
    );

    idle.ask("GET /", "a.test").assert_refused(403, "blocked");
    ending.assert_breaks();
    lasting.assert_flows();
    let expected = json!({ "action": "add", "host": "a.test", "operator": "admin" });
    assert_fields(&gateway.event("block", 0), expected);

    drop((idle, lasting));
    gateway.restart();
    let ask = |host| gateway.raw().ask(&format!("GET https://{host}/"), host);
    ask("a.test").assert_refused(403, "blocked");
    for wildcard in ["*.test", "**"] {
        command(&gateway, &format!("block add {wildcard}"), 0);
        ask("c.test").assert_refused(403, "blocked");
        command(&gateway, &format!("block remove {wildcard}"), 0);
    }
    assert_eq!(report(&gateway, "block list")[0]["host"], "a.test");
    command(&gateway, "block remove a.test", 0);
    command(&gateway, "block remove a.test", 1);
    assert_has(
        &command(&gateway, "block add https://a.test/x", 2),
        "leave out the scheme",
    );
    Stream::open(&gateway, &origin, "a.test", None).assert_flows();
}

#[test]
fn sandboxes_are_refused_while_revocations_cannot_be_read() {
    let origin = Origin::scripted(Http::H1);
    let gateway = setup(&origin, ROLE).start();
    let token = create(&gateway, "--role coder");
    let stream = Stream::open(&gateway, &origin, "a.test", Some(&token));
    let store = rusqlite::Connection::open(gateway.setup.path("state/store.db")).unwrap();
    let damage = "BEGIN IMMEDIATE; UPDATE history SET revision = revision + 1; \
                  INSERT INTO records SELECT 'sandbox', 'x', '{', revision, NULL FROM history; \
                  COMMIT";

    store.execute_batch(damage).unwrap();
    stream.assert_breaks();
    connect(&mut gateway.raw(), "a.test", Some(&token)).assert_refused(503, "store_unavailable");
    assert_eq!(gateway.metric("keystile_sandboxes_stale", &[]), 1);

    let mend = "DELETE FROM records WHERE key = 'x'";
    store.execute_batch(mend).unwrap();
    wait_until("it recovers", || is_admitted(&gateway, Some(&token)));
}
