//! Where leniency ends: odd paths, sloppy responses, interim responses, upgrades and parent proxies.

use serde_json::json;

use crate::support::*;

fn ask(gateway: &Gateway, path: &str) -> Reply {
    (gateway.raw_tls("a.test")).ask(&format!("GET {path}"), "a.test")
}

#[test]
fn an_odd_path_passes_only_if_every_reading_has_one_verdict() {
    let origin = Origin::ok();
    let keys = "allow: [GET /files/**, GET /one/*, GET /one/*/*, GET /flat/*]\n\
                deny: [ANY /files/private/**, ANY /files/café]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let allowed = [
        "/files/dir%5Cname.txt",
        "/files/./Packages",
        "/files/a/../b",
        "/files/100%",
        "/files/na%EFve",
        "/one/a%2Fb",
        "/one/a%5Cb",
    ];
    for path in allowed {
        ask(&gateway, path).assert_ok();
    }
    for (path, status, code) in [
        ("/files/private%5Ckey", 403, "denied"),
        ("/files/a/..%5Cprivate/key", 403, "denied"),
        ("/files/./private/key", 403, "denied"),
        (r"/files/a%5Cb\..\private/key", 403, "denied"),
        ("/files/priv%FFate/key", 403, "denied"),
        ("/files/caf%E9", 403, "denied"),
        ("/flat/a%5Cb", 400, "ambiguous_path"),
        ("/other/../files/a", 400, "ambiguous_path"),
        ("/other/./a", 403, "no_rule"),
        ("/one/a%2Fb%2Fc", 403, "no_rule"),
    ] {
        ask(&gateway, path).assert_refused(status, code);
    }
    assert_eq!(origin.targets(), allowed);
}

#[test]
fn the_readings_of_an_odd_path_must_have_one_service_and_secret() {
    let origin = Origin::ok();
    let keys = "allow: [{ request: GET /api/public/**, auth: none }, GET /api/**]";
    let policy = api(origin.address, keys) + &service("rest", "a.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    for path in ["/x/../api/a", "/api%5Ca", "/api/x/../public/a"] {
        ask(&gateway, path).assert_refused(400, "ambiguous_path");
    }
    assert_eq!(origin.connections(), 0);
    ask(&gateway, "/api/x/../a").assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
}

#[test]
fn no_odd_path_escapes_a_literal_slash_service_or_a_rules_limit() {
    let origin = Origin::ok();
    let keys = "encoded_slash: literal\nallow: [GET /projects/1/**]";
    let gateway = Gateway::start(&api(origin.address, keys));
    ask(&gateway, "/projects/1/a%2Fb%5Cc").assert_ok();
    ask(&gateway, "/projects/1/..%2F2").assert_refused(400, "ambiguous_path");

    let keys = "allow: [GET /*, { request: GET /*/*, limits: [{ requests: 1 }] }]";
    gateway.reload(&api(origin.address, keys));
    ask(&gateway, "/a%2Fb").assert_ok();
    assert_eq!(ask(&gateway, "/a%2Fb").status, 429);
}

#[test]
fn a_bare_query_is_judged_as_it_is_sent() {
    let origin = Origin::ok();
    let keys = "allow: [GET /**]\ndeny: [{ request: GET /**, query: { q: '<\"no\">' } }]";
    let gateway = Gateway::start(&api(origin.address, keys));
    ask(&gateway, "/?q=<\"no\">").assert_refused(403, "denied");
    ask(&gateway, "/?q=<\"yes\">").assert_ok();
    assert_eq!(origin.targets(), ["/?q=%3C%22yes%22%3E"]);
}

#[test]
fn a_connection_that_needed_leniency_is_not_reused() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    for rest in [
        "200 OK\r\nServed By: x\r\nContent-Length: 2\r\n\r\nok",
        "200 OK\r\nX: a\r\n b\r\nContent-Length: 2\r\n\r\nok",
        "200 OK\r\nContent-Length : 2\r\n\r\nok",
        "200 OK\r\nTransfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nok",
        "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\nok\n0\n\n",
        "103 Hint\r\nbad\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        "204 None\r\nContent-Length: 2\r\n\r\n",
    ] {
        let exchange = client.start(get("/"));
        let (mut raw, _) = origin.accept_request();
        raw.send(format!("HTTP/1.1 {rest}"));
        assert!(matches!(exchange.reply().status, 200 | 204), "{rest}");
        assert_eq!(raw.rest(), "", "{rest}");
    }
}

#[test]
fn a_header_that_says_how_to_read_the_body_is_never_dropped() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    for line in [
        "Content-Encoding: gzip\x01",
        "X: a\rContent-Encoding: gzip",
        "Content-Type: application/grpc\0",
        "Transfer-Encoding: gzip, chunked",
        "Content-Length: 3",
    ] {
        let exchange = client.start(get("/"));
        let response = format!("HTTP/1.1 200 OK\r\n{line}\r\nContent-Length: 2\r\n\r\nok");
        let (mut raw, _) = origin.accept_request();
        raw.send(response);
        let body = exchange
            .reply()
            .assert_refused(502, "upstream_failed")
            .text();
        assert_has(&body, "Retrying will not help");
    }
}

#[test]
fn interim_responses_arrive_early_masked_and_bounded() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.raw_tls("a.test");
    client.send("GET / HTTP/1.1\r\nHost: a.test\r\n\r\n");
    let (mut raw, _) = origin.accept_request();
    raw.send(format!(
        "HTTP/1.1 103 {SECRET}\r\nLink: </a?{SECRET}>\r\nKeystile-Refusal: x\r\n\r\n"
    ));
    let stars = "*".repeat(SECRET.len());
    let hint = format!("HTTP/1.1 103 Early Hints\r\nLink: </a?{stars}>\r\n\r\n");
    assert_eq!(client.head(), hint);

    let last = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
    raw.send("HTTP/1.1 102 Processing\r\n\r\n".repeat(500) + last);
    let statuses = std::iter::repeat_with(|| client.reply().status);
    assert_eq!(statuses.take_while(|&status| status != 200).count(), 31);

    client.send("GET / HTTP/1.0\r\nHost: a.test\r\n\r\n");
    raw.head();
    raw.send(hint + last);
    client.reply().assert_ok();
}

#[test]
fn an_upgrade_that_the_client_needs_is_refused_with_its_name() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let call = post("/exec", "").header("connection", "Upgrade");
    let reply = (gateway.client("a.test", Http::H1)).send(call.header("upgrade", "SPDY/3.1"));
    let body = reply.assert_refused(400, "unsupported_upgrade").text();
    assert_has(&body, "SPDY/3.1");
    assert_has(&body, "tunnel: true");
    let expected = json!({ "path": "/exec", "code": "unsupported_upgrade" });
    assert_fields(&gateway.event("request", 0), expected);
    assert_eq!(origin.connections(), 0);
}

#[test]
fn oversized_headers_on_http2_get_a_reason_and_a_record() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H2);
    let call = (0..140).fold(get("/big"), |call, _| call.header("x", &"a".repeat(1000)));
    client.send(call).assert_refused(431, "too_large");
    let expected = json!({ "path": "/big", "code": "too_large" });
    assert_fields(&gateway.event("request", 0), expected);
    client.send(get("/")).assert_ok();
}

#[test]
fn a_name_that_does_not_exist_is_not_worth_a_retry() {
    let policy = "version: 1\nservices:\n  lost: { hosts: [missing.test], allow: [GET /**] }\n";
    let gateway = Gateway::start(policy);
    let reply = gateway.client("missing.test", Http::H1).send(get("/"));
    assert_has(&reply.text(), "no address for it");
    assert_has(&reply.text(), "Retrying will not help");
    assert_eq!(reply.header("x-should-retry"), ["false"]);
}

#[test]
fn a_parents_login_goes_to_the_parent_alone() {
    let parent = RawOrigin::start();
    let policy = "version: 1\nsecrets:\n  key: { env: API_KEY }\nservices:\n  plain:\n    \
                  hosts: [\"http://missing.test\"]\n    secret: key\n    inject: bearer\n    \
                  insecure_http: true\n    allow: [GET|TRACE /**]\n";
    let flags = format!("--parent-proxy http://me:open-sesame@{}", parent.address);
    let gateway = Setup::new(policy).flags(&flags).start();
    let (mut client, login) = (gateway.raw(), base64("me:open-sesame"));
    let request =
        |method| format!("{method} http://missing.test/a?b HTTP/1.1\r\nHost: missing.test\r\n\r\n");

    client.send(request("GET"));
    let mut proxied = parent.accept();
    let head = proxied.head();
    assert!(head.starts_with("GET http://missing.test/a?b HTTP/1.1\r\n"));
    assert_has(&head, &format!("Proxy-Authorization: Basic {login}\r\n"));
    assert_has(&head, "Cache-Control: no-store\r\n");
    // An error page that quotes the request.
    let length = head.len();
    proxied.send(format!(
        "HTTP/1.1 503 X\r\nContent-Length: {length}\r\n\r\n{head}"
    ));
    let page = client.reply().text();
    assert_has(&page, "Proxy-Authorization: Basic ***");
    assert_lacks(&page, SECRET_CORE);

    client.send(request("TRACE"));
    let mut tunnel = parent.accept();
    assert_has(&tunnel.head(), "CONNECT missing.test:80 ");
    let inner = tunnel.send("HTTP/1.1 200 OK\r\n\r\n").head();
    assert!(inner.starts_with("TRACE /a?b ") && !inner.contains(&login));
    // Closed, or the next request would reuse the tunnel.
    tunnel.send("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
    client.reply().assert_ok();

    client.send(request("GET"));
    proxied.head();
    proxied.send("HTTP/1.1 407 Login\r\nContent-Length: 0\r\n\r\n");
    let body = client.reply().assert_refused(502, "upstream_failed").text();
    assert_has(&body, "refused the gateway's login");
}
