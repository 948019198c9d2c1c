//! Origins are vetted, verified and pooled, and their failures are never dressed up as success.

use serde_json::json;

use crate::support::*;

#[test]
fn connections_are_reused_across_requests_and_clients() {
    for server in [Http::H1, Http::H2] {
        let origin = Origin::start(server, OriginRequest::ok);
        let setup = Setup::new(&api(origin.address, ALLOW_ALL));
        let gateway = setup.flags("--threads 1").start();
        for _ in 0..20 {
            gateway.get("/").assert_ok();
        }
        // A connection is back in the pool before the last bytes of its response are written.
        assert_eq!(origin.connections(), 1, "{server:?}");
    }
}

#[test]
fn a_pooled_connection_is_not_reused_for_a_service_with_other_trust() {
    let origin = Origin::ok();
    let strict = service("strict", "a.test", origin.address, "allow: [GET /strict]");
    let policy =
        api(origin.address, "allow: [GET /ok]") + &strict.replace(", ca_file: origin-ca.pem", "");
    let gateway = Gateway::start(&policy);
    let mut client = gateway.client("a.test", Http::H1);
    client.send(get("/ok")).assert_ok();
    client
        .send(get("/strict"))
        .assert_refused(502, "upstream_untrusted");
    assert_eq!(origin.targets(), ["/ok"]);
}

#[test]
fn a_pooled_connection_that_the_origin_closed_is_replaced() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    for _ in 0..3 {
        let exchange = client.start(request("DELETE", "/"));
        let (mut raw, _) = origin.accept_request();
        raw.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        exchange.reply().assert_ok();
        raw.half_close();
        raw.rest();
    }
}

#[test]
fn a_post_that_may_have_been_acted_on_is_not_replayed() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(post("/charge", ""));
    origin.accept_request().0.reset();
    exchange.reply().assert_refused(502, "upstream_failed");
    origin.assert_untouched();
}

#[test]
fn an_untrusted_origin_gets_no_request() {
    // The gateway's own CA is often among the system's roots, and still must not count.
    let own = Authority::root("Gateway CA");
    let setup = Setup::without_policy()
        .file("own.pem", &own.pem)
        .file("own.key", &own.key_pem);
    let setup = setup.flags("--ca-cert own.pem --ca-key own.key");
    setup.write(
        "system-roots.pem",
        &(setup.read("system-roots.pem") + &own.pem),
    );
    let origins = [
        ("a.test", Origin::signed_by(&Authority::root("Stranger"))),
        ("c.test", Origin::signed_by(&own)),
        ("wrong-name.test", Origin::ok()),
    ];
    let mut policy = "version: 1\nservices:\n".to_owned();
    for (host, origin) in &origins {
        policy += &service(&host.replace('.', "-"), host, origin.address, ALLOW_ALL);
    }
    let gateway = setup.file("keystile.yaml", &policy).start();
    for (host, origin) in &origins {
        let reply = gateway.client(host, Http::H1).send(get("/"));
        reply.assert_refused(502, "upstream_untrusted");
        assert!(origin.seen().is_empty());
    }
    assert_fields(&gateway.event("request", 0), json!({ "verdict": "allow" }));
    let expected = json!({ "status": 502, "code": "upstream_untrusted" });
    assert_fields(&gateway.event("response", 0), expected);
}

#[test]
#[expect(clippy::disallowed_methods, reason = "the test's own port")]
fn a_dead_origin_is_a_502_that_hides_its_address() {
    // Bound but not listening, so no other test can be given the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let keys = "inject: { query: key }\nallow: [GET /**]";
    let policy = api(socket.local_addr().unwrap(), keys)
        + "  lost: { hosts: [missing.test], allow: [GET /**] }\n";
    let gateway = Gateway::start(&policy);
    for host in ["a.test", "missing.test"] {
        let reply = gateway.client(host, Http::H1).send(get("/"));
        let body = reply.assert_refused(502, "upstream_failed").text();
        assert_lacks(&body, "127.0.0.1");
        assert_lacks(&body, SECRET_CORE);
    }
}

#[test]
fn a_garbled_reply_is_a_502_that_does_not_quote_it() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    for garbage in [
        format!("{SECRET}\r\n\r\n"),
        format!("HTTP/1.1 200 OK\r\nContent-Length: 1, {SECRET}\r\n\r\n"),
        format!("HTTP/1.1 200 OK\r\nContent-Encoding: {SECRET}\r\nContent-Length: 1\r\n\r\nx"),
        format!("HTTP/1.1 200 OK\r\nX: {}", SECRET.repeat(20_000)),
    ] {
        let exchange = client.start(get("/"));
        let (mut raw, _) = origin.accept_request();
        raw.send(garbage).half_close();
        let reply = exchange.reply();
        reply.assert_refused(502, "upstream_failed");
        assert_lacks(&format!("{reply:?}"), SECRET_CORE);
        raw.rest();
    }
}

#[test]
fn a_stalled_handshake_times_out() {
    let origin = RawOrigin::start();
    let policy = with_timeouts(&api(origin.address, ALLOW_ALL), "connect: 1s");
    Gateway::start(&policy)
        .get("/")
        .assert_refused(504, "upstream_timeout");
}

#[test]
fn a_reply_that_never_begins_times_out_and_is_cancelled() {
    let origin = Origin::scripted(Http::H2);
    let policy = with_timeouts(&api(origin.address, ALLOW_ALL), "response: 4s");
    let gateway = Gateway::start(&policy);
    gateway.get("/").assert_refused(504, "upstream_timeout");
    origin.next_request().wait_for_hang_up();
}

#[test]
fn the_response_timeout_starts_when_the_upload_ends() {
    let origin = Origin::ok();
    let policy = with_timeouts(&api(origin.address, ALLOW_ALL), "response: 3s");
    let gateway = Gateway::start(&policy);
    let mut client = gateway.client("a.test", Http::H1);
    let (upload, exchange) = client.upload(request("PUT", "/"), None);
    for _ in 0..20 {
        upload.send("more");
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    drop(upload);
    exchange.reply().assert_ok();
}

#[test]
fn a_body_that_stalls_is_aborted() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&with_timeouts(&api(origin.address, ALLOW_ALL), "idle: 1s"));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/"));
    let body = origin.next_request().stream(&[]);
    exchange.stream().assert_breaks();
    body.wait_for_hang_up();
    assert_eq!(gateway.event("response", 0)["code"], "upstream_timeout");
}

#[test]
fn a_body_that_breaks_off_never_ends_cleanly() {
    for (client, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", client);
        let exchange = client.start(get("/"));
        let body = origin.next_request().stream(&[]);
        body.send("half\n");
        let mut reply = exchange.stream();
        reply.receive("half\n");
        body.abort();
        reply.assert_breaks();
        let expected = json!({ "status": 200, "code": "upstream_failed" });
        assert_fields(&gateway.event("response", 0), expected);
    }
}

#[test]
fn a_reset_never_ends_a_body_cleanly_whatever_its_framing() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    for http in [Http::H1, Http::H2] {
        for framing in ["Content-Length: 100", "Connection: close"] {
            let mut client = gateway.client("a.test", http);
            let exchange = client.start(get("/"));
            let (mut raw, _) = origin.accept_request();
            raw.send(format!("HTTP/1.1 200 OK\r\n{framing}\r\n\r\nhalf\n"));
            let mut reply = exchange.stream();
            reply.receive("half\n");
            raw.reset();
            reply.assert_breaks();
        }
    }
}

#[test]
fn a_redirect_goes_back_to_the_client() {
    let origin = Origin::start(Http::H1, |call| {
        call.reply(307, &[("location", "https://a.test/elsewhere")], "");
    });
    let reply = Gateway::start(&api(origin.address, ALLOW_ALL)).get("/");
    assert_eq!(reply.status, 307);
    assert_eq!(reply.header("location"), ["https://a.test/elsewhere"]);
    assert_eq!(origin.targets(), ["/"]);
}

/// A policy that reaches these plain HTTP hosts through the resolver.
fn resolved(hosts: &[String], networks: &str) -> String {
    let hosts: Vec<_> = hosts.iter().map(|host| format!("http://{host}")).collect();
    format!(
        "version: 1\nservices:\n  inward:\n    hosts: {hosts:?}\n    \
         upstream: {{ networks: [{networks}] }}\n    {ALLOW_ALL}\n"
    )
}

#[test]
fn a_private_address_needs_its_network_listed() {
    let origin = Origin::plain(OriginRequest::ok);
    let hosts = [
        format!("a.test:{}", origin.address.port()),
        origin.address.to_string(),
    ];
    let gateway = Gateway::start(&resolved(&hosts, "127.0.0.2/32"));
    let ask = |host| gateway.raw().ask(&format!("GET http://{host}/"), host);
    for host in &hosts {
        ask(host).assert_refused(403, "private_address");
    }
    assert_eq!(origin.connections(), 0);

    gateway.reload(&resolved(&hosts, "127.0.0.1/32"));
    for host in &hosts {
        ask(host).assert_ok();
    }
    // The pooled connections must not outlive the permission.
    gateway.reload(&resolved(&hosts, ""));
    for host in &hosts {
        ask(host).assert_refused(403, "private_address");
    }
}

#[test]
fn the_gateways_own_listeners_are_never_a_target() {
    let gateway = Gateway::start("version: 1\n");
    let hosts = [gateway.admin, gateway.proxy].map(|own| format!("a.test:{}", own.port()));
    let pinned = service("pinned", "http://c.test", gateway.admin, ALLOW_ALL);
    gateway.reload(&(resolved(&hosts, "127.0.0.0/8") + &pinned));
    for host in [&hosts[0], &hosts[1], "c.test"] {
        let reply = gateway
            .raw()
            .ask(&format!("GET http://{host}/metrics"), host);
        reply.assert_refused(403, "private_address");
    }
}

#[test]
fn the_gateway_ignores_its_own_proxy_variables() {
    let (origin, other) = (Origin::ok(), RawOrigin::start());
    let url = format!("http://{}", other.address);
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let gateway = setup
        .env("HTTPS_PROXY", &url)
        .env("https_proxy", &url)
        .start();
    gateway.get("/").assert_ok();
    other.assert_untouched();
}

#[test]
fn a_resolver_that_drops_aaaa_queries_does_not_hold_up_the_a_answer() {
    let origin = Origin::plain(OriginRequest::ok);
    let hosts = [format!("no-aaaa.test:{}", origin.address.port())];
    let [host] = &hosts;
    let gateway = Gateway::start(&resolved(&hosts, "127.0.0.1/32"));
    let ask = || gateway.raw().ask(&format!("GET http://{host}/"), host);
    ask().assert_ok();
    gateway.reload(&resolved(&hosts, ""));
    ask().assert_refused(403, "private_address");
}

fn behind(parent: &RawOrigin, policy: &str) -> Gateway {
    let flags = format!("--parent-proxy http://{}", parent.address);
    Setup::new(policy).flags(&flags).start()
}

#[test]
fn behind_a_parent_every_address_of_a_name_is_vetted() {
    let parent = RawOrigin::start();
    let hosts = ["a.test", "no-aaaa.test", "no-a.test", "dual.test"].map(String::from);
    let gateway = behind(&parent, &resolved(&hosts, ""));
    let ask = |host| gateway.raw().ask(&format!("GET http://{host}/"), host);
    for host in &hosts {
        ask(host).assert_refused(403, "private_address");
    }
    // The parent might pick the one that is not listed.
    gateway.reload(&resolved(&hosts, "127.0.0.1/32"));
    ask("dual.test").assert_refused(403, "private_address");
    parent.assert_untouched();
}

#[test]
fn a_name_that_only_the_parent_can_resolve_goes_to_it() {
    let parent = RawOrigin::start();
    let hosts = ["missing.test", "silent.test"].map(String::from);
    let gateway = behind(&parent, &resolved(&hosts, ""));
    for host in &hosts {
        let mut client = gateway.raw();
        client.send(format!(
            "GET http://{host}/ HTTP/1.1\r\nHost: {host}\r\n\r\n"
        ));
        let mut raw = parent.accept();
        assert_has(&raw.head(), &format!("GET http://{host}/ HTTP/1.1"));
        raw.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
        client.reply().assert_ok();
    }
}

#[test]
fn an_origin_that_pauses_reading_hits_only_the_services_timeout() {
    for server in [Http::H1, Http::H2] {
        let origin = Origin::scripted(server);
        let policy = with_timeouts(&api(origin.address, ALLOW_ALL), "response: 2s");
        let gateway = Gateway::start(&policy);
        let mut client = gateway.client("a.test", Http::H2);
        let (upload, exchange) = client.upload(request("PUT", "/"), None);
        std::thread::spawn(move || while upload.send(vec![0; MIB]) {});
        let _unread = origin.next_request();
        exchange.reply().assert_refused(504, "upstream_timeout");
    }
}

#[test]
fn a_large_upload_that_stalls_holds_up_no_other_client_of_its_sandbox() {
    let origin = Origin::scripted(Http::H2);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut stalled = gateway.client("a.test", Http::H1);
    let (upload, _exchange) = stalled.upload(request("PUT", "/"), Some(64 * MIB as u64));
    // More than the origin's window for the whole connection.
    upload.send(vec![0; 2 * MIB]);
    let _unread = origin.next_request();

    let mut other = gateway.client("a.test", Http::H1);
    let exchange = other.start(post("/", &"x".repeat(MIB / 2)));
    origin.next_request().ok();
    exchange.reply().assert_ok();
    assert_eq!(origin.connections(), 2);
}
