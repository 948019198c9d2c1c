//! Secrets are read as people save them, follow rotation, and fail alone.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::*;

const FROM_VAULT: &str = "{ vault: { path: secret/llm, field: key } }";

/// Waits until the gateway sends this secret; no request may fail meanwhile.
#[track_caller]
fn wait_for_secret(gateway: &Gateway, origin: &Origin, secret: &str) {
    wait_until("the new secret is sent", || {
        gateway.get("/").assert_ok();
        origin.last().header("authorization") == [bearer(secret)]
    });
}

#[test]
fn a_secret_as_editors_save_it_means_the_same() {
    let origin = Origin::ok();
    for saved in [format!("{SECRET}\n"), format!("\u{feff}{SECRET}\r\n")] {
        for source in ["{ file: key.txt }", "{ env: API_KEY }"] {
            let setup = Setup::new(&api_with_source(source, origin.address, ALLOW_ALL));
            let gateway = setup.file("key.txt", &saved).env("API_KEY", &saved).start();
            gateway.get("/").assert_ok();
            assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
        }
    }
}

#[test]
fn paths_are_relative_to_the_policy_file() {
    let origin = Origin::ok();
    let policy = api_with_source("{ file: key.txt }", origin.address, ALLOW_ALL);
    let gateway = Setup::without_policy()
        .file(
            "conf/policy.yaml",
            &policy.replace("origin-ca", "../origin-ca"),
        )
        .file("conf/key.txt", SECRET)
        .flags("--policy conf/policy.yaml")
        .start();
    gateway.get("/").assert_ok();
}

#[test]
fn each_swap_of_a_kubernetes_data_link_is_picked_up() {
    let origin = Origin::ok();
    let setup = Setup::new(&api_with_source("{ file: key }", origin.address, ALLOW_ALL));
    let swap = |setup: &Setup, n| {
        setup.write(&format!("..v{n}/key"), &format!("{SECRET}-{n}"));
        symlink(format!("..v{n}"), setup.path("..data_tmp")).unwrap();
        std::fs::rename(setup.path("..data_tmp"), setup.path("..data")).unwrap();
    };
    swap(&setup, 0);
    symlink("..data/key", setup.path("key")).unwrap();
    let gateway = setup.start();
    for n in 1..=3 {
        swap(&gateway.setup, n);
        wait_for_secret(&gateway, &origin, &format!("{SECRET}-{n}"));
    }
}

#[test]
fn the_old_and_the_new_value_are_both_masked_after_a_rotation() {
    const NEW: &str = "sk-next-8Hd3Jf6Lq1Ws5Ex9Rc2Tv";
    let (origin, streams) = (Origin::ok(), Origin::scripted(Http::H1));
    let keys = "secret: key\ninject: bearer\nallow: [GET /**]";
    let policy = api_with_source("{ file: key }", origin.address, ALLOW_ALL)
        + &service("streams", "c.test", streams.address, keys);
    let gateway = Setup::new(&policy).file("key", SECRET).start();
    let mut client = gateway.client("c.test", Http::H1);
    let before = client.start(get("/"));
    let open = streams.next_request().stream(&[]);

    gateway.setup.write("key", NEW);
    wait_for_secret(&gateway, &origin, NEW);
    open.send(format!("{SECRET}\n"));
    drop(open);
    assert_lacks(&before.reply().assert_ok().text(), SECRET_CORE);

    gateway.reload(&(policy + "# edited\n"));
    let after = client.start(get("/"));
    streams
        .next_request()
        .reply(200, &[], format!("{SECRET} {NEW}"));
    let body = after.reply().assert_ok().text();
    assert_lacks(&body, SECRET_CORE);
    assert_lacks(&body, NEW);
}

#[test]
fn an_unusable_secret_refuses_only_the_requests_that_need_it() {
    let origin = Origin::ok();
    let keys = "allow: [{ request: GET /public, auth: none }, GET /**]";
    let policy = api_with_source("{ file: key }", origin.address, keys)
        + &service("open", "c.test", origin.address, ALLOW_ALL);
    let gateway = Setup::new(&policy).start();
    gateway.get("/").assert_refused(503, "secret_unavailable");
    assert_eq!(origin.connections(), 0);
    assert_fields(
        &gateway.event("response", 0),
        json!({ "code": "secret_unavailable" }),
    );
    gateway.get("/public").assert_ok();
    gateway
        .client("c.test", Http::H1)
        .send(get("/"))
        .assert_ok();

    gateway.setup.write("key", SECRET);
    wait_until("the secret is found", || gateway.get("/").status == 200);
}

#[test]
fn an_empty_or_many_lined_secret_is_never_sent() {
    let origin = Origin::ok();
    let policy = api_with_source("{ file: key }", origin.address, ALLOW_ALL);
    for content in ["\n".to_owned(), format!("{SECRET}\r\nX-Extra: 1\n")] {
        let gateway = Setup::new(&policy).file("key", &content).start();
        let reply = gateway.get("/");
        assert_lacks(
            &reply.assert_refused(503, "secret_unavailable").text(),
            SECRET_CORE,
        );
    }
    assert!(origin.seen().is_empty());
}

#[test]
fn a_vault_rotation_under_traffic_fails_no_request() {
    let (origin, vault) = (Origin::ok(), Vault::start(SECRET));
    let source = "{ vault: { path: secret/data/llm, field: key }, ttl: 2s }";
    let policy = api_with_source(source, origin.address, ALLOW_ALL);
    let gateway = vault.serve(Setup::new(&policy)).start();
    for n in 0..2 {
        vault.set(&format!("{SECRET}-{n}"));
        wait_for_secret(&gateway, &origin, &format!("{SECRET}-{n}"));
    }
}

#[test]
fn parallel_requests_share_one_read_and_a_cached_secret_outlives_vault() {
    let (origin, vault) = (Origin::ok(), Vault::start(SECRET));
    let policy = api_with_source(FROM_VAULT, origin.address, ALLOW_ALL);
    let gateway = vault.serve(Setup::new(&policy)).start();
    let mut client = gateway.client("a.test", Http::H2);
    let exchanges: Vec<_> = (0..50).map(|_| client.start(get("/"))).collect();
    for exchange in exchanges {
        exchange.reply().assert_ok();
    }
    assert_eq!(vault.reads(), 1);

    vault.seal();
    gateway.reload(&(policy + "# edited\n"));
    gateway.get("/").assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
}

#[test]
fn an_expired_secret_is_a_local_503_until_vault_is_back() {
    let (origin, vault) = (Origin::ok(), Vault::start(SECRET));
    let source = "{ vault: { path: secret/llm, field: key }, ttl: 2s }";
    let policy = api_with_source(source, origin.address, ALLOW_ALL)
        + &service("open", "c.test", origin.address, ALLOW_ALL);
    let gateway = vault.serve(Setup::new(&policy)).start();
    let mut client = gateway.client("a.test", Http::H1);
    let mut call = || client.send(get("/").header("authorization", "Bearer placeholder"));
    call().assert_ok();
    vault.seal();
    wait_until("the secret expires", || call().status != 200);
    call().assert_refused(503, "secret_unavailable");
    gateway
        .client("c.test", Http::H1)
        .send(get("/"))
        .assert_ok();
    vault.set(SECRET);
    wait_until("the secret is read again", || call().status == 200);
    assert_lacks(&format!("{:?}", origin.seen()), "placeholder");
    assert_lacks(&gateway.stderr(), "hvs.");
}

#[test]
fn a_401_causes_a_rate_limited_refetch_and_no_replay() {
    let origin = Origin::start(Http::H1, |call| {
        let current = call.seen.header("authorization") == [bearer(SECRET)];
        let accepted = current && call.seen.target != "/always-401";
        call.reply(if accepted { 200 } else { 401 }, &[], "");
    });
    let vault = Vault::start("sk-revoked-5Gt7Yh9Uj1Ik3Ol");
    let source = "{ vault: { path: secret/llm, field: key }, ttl: 1h }";
    let gateway = vault
        .serve(Setup::new(&api_with_source(
            source,
            origin.address,
            ALLOW_ALL,
        )))
        .start();
    let mut client = gateway.client("a.test", Http::H1);
    assert_eq!(client.send(post("/charge", "1")).status, 401);
    vault.set(SECRET);
    let mut sent = 1;
    wait_until("the secret is fetched again", || {
        sent += 1;
        client.send(post("/charge", "1")).status == 200
    });
    assert_eq!(origin.seen().len(), sent);

    let before = vault.reads();
    for _ in 0..100 {
        assert_eq!(client.send(get("/always-401")).status, 401);
    }
    assert!(vault.reads() < before + 50, "{} reads", vault.reads());
}
