//! The secret goes to the one named place, and the sandbox's own credentials go nowhere.

use crate::support::*;

#[test]
fn a_client_without_the_key_is_served() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, OriginRequest::ok);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let call = get("/v1/x?a=%7e+b").header("authorization", "Bearer placeholder");
        let reply = gateway.client("a.test", client).send(call);
        assert_eq!(reply.assert_ok().text(), "ok");
        let seen = origin.last();
        assert_eq!(seen.header("authorization"), [bearer(SECRET)]);
        assert_eq!((&*seen.host, &*seen.target), ("a.test", "/v1/x?a=%7e+b"));
    }
}

#[test]
fn a_named_header_keeps_its_case_and_replaces_the_clients() {
    let origin = RawOrigin::start();
    let keys = "inject: { header: X-API-KEY }\nallow: [GET /**]";
    let gateway = Gateway::start(&api(origin.address, keys));
    for http in [Http::H1, Http::H2] {
        let mut client = gateway.client("a.test", http);
        let call = get("/").header("x-api-key", "mine");
        let exchange = client.start(call.header("x-api-key", "mine-too"));
        let (mut raw, head) = origin.accept_request();
        assert_has(&head, &format!("\r\nX-API-KEY: {SECRET}\r\n"));
        assert_lacks(&head, "mine");
        raw.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        exchange.reply().assert_ok();
    }
}

#[test]
fn a_query_key_is_encoded_and_replaces_every_spelling_of_the_clients() {
    let origin = Origin::ok();
    let keys = "inject: { query: key }\nallow: [GET /**]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let cases = [
        ("/x", vec![]),
        ("/x?", vec![]),
        (
            "/x?a=1&key=mine&%6bey=mine&key&monkey=2",
            vec!["a=1", "monkey=2"],
        ),
    ];
    for (target, kept) in cases {
        gateway.get(target).assert_ok();
        let seen = origin.last().target;
        let query = seen.strip_prefix("/x?").unwrap();
        let mut pairs: Vec<_> = form_urlencoded::parse(query.as_bytes())
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let injected = pairs.iter().position(|p| *p == format!("key={SECRET}"));
        pairs.remove(injected.expect(query));
        assert_eq!(pairs, kept);
    }
}

#[test]
fn one_secret_serves_as_bearer_and_as_basic_and_reaches_no_other_host() {
    let origin = Origin::ok();
    let basic = "secret: key\ninject: { basic: git }\nallow: [GET /**]";
    let policy = api(origin.address, ALLOW_ALL)
        + &service("git", "git.a.test", origin.address, basic)
        + &service("open", "c.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    let cases = [
        ("a.test", vec![bearer(SECRET)]),
        (
            "git.a.test",
            vec![format!("Basic {}", base64(&format!("git:{SECRET}")))],
        ),
        ("c.test", vec![]),
    ];
    for (host, expected) in cases {
        gateway.client(host, Http::H1).send(get("/")).assert_ok();
        assert_eq!(origin.last().header("authorization"), expected, "{host}");
    }
}

#[test]
fn a_placeholder_is_never_replaced_where_the_client_put_it() {
    let origin = Origin::scripted(Http::H1);
    let keys = "placeholder: { env: API_KEY, value: stand-in }\nallow: [POST /**]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(post("/stand-in?q=stand-in", "stand-in").header("x-a", "stand-in"));
    let mut call = origin.next_request();
    assert_eq!(call.seen.target, "/stand-in?q=stand-in");
    assert_eq!(call.seen.header("x-a"), ["stand-in"]);
    call.body.receive("stand-in");
    call.ok();
    exchange.reply().assert_ok();
}

#[test]
fn a_strangers_key_does_not_reach_the_origin() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, OriginRequest::ok);
        let keys = "strip: { headers: [X-Team-Key], query: [token] }\nallow: [GET /**]";
        let gateway = Gateway::start(&api(origin.address, keys));
        let mut call = get("/x?token=stranger&page=2&%74oken=stranger").header("x-other", "kept");
        for name in [
            "authorization",
            "authorization",
            "proxy-authorization",
            "x-api-key",
            "api-key",
            "x-goog-api-key",
            "x-team-key",
            "cookie",
        ] {
            call = call.header(name, "stranger");
        }
        gateway.client("a.test", client).send(call).assert_ok();
        let seen = origin.last();
        assert_lacks(&format!("{seen:?}"), "stranger");
        assert_eq!(seen.target, "/x?page=2");
        assert_eq!(seen.header("x-other"), ["kept"]);
    }
}

#[test]
fn a_strangers_key_does_not_travel_in_trailers() {
    let origin = Origin::scripted(Http::H2);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H2);
    let (upload, _exchange) = client.upload(request("POST", "/"), None);
    let mut call = origin.next_request();
    upload.send("data");
    upload.trailers(&[("authorization", "stranger"), ("x-api-key", "stranger")]);
    call.body.rest();
    assert_lacks(&format!("{:?}", call.body.trailers), "stranger");
}

#[test]
fn auth_keep_passes_the_sandboxs_credential_and_auth_none_passes_nothing() {
    let origin = Origin::ok();
    let keys = "allow:
  - { request: GET /signed, auth: keep }
  - { request: GET /public, auth: none }
  - GET /**";
    let policy = api(origin.address, keys) + &service("open", "c.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    let cases = [
        ("a.test", "/signed", vec![bearer("own")]),
        ("a.test", "/public", vec![]),
        ("a.test", "/other", vec![bearer(SECRET)]),
        ("c.test", "/", vec![bearer("own")]),
    ];
    for (host, path, expected) in cases {
        let call = get(path).header("authorization", "Bearer own");
        let call = call.header("proxy-authorization", "Basic eDp5");
        gateway.client(host, Http::H1).send(call).assert_ok();
        let seen = origin.last();
        assert_eq!(seen.header("authorization"), expected, "{host}{path}");
        assert!(seen.header("proxy-authorization").is_empty());
    }
}

#[test]
fn cookies_pass_only_where_allowed_and_then_keep_their_shape() {
    let origin = Origin::start(Http::H1, |call| {
        call.reply(200, &[("set-cookie", "a=1"), ("set-cookie", "b=2")], "");
    });
    let jar = "secret: key\ninject: bearer\ncookies: true\nallow: [GET /**]";
    let policy = api(origin.address, ALLOW_ALL) + &service("jar", "c.test", origin.address, jar);
    let gateway = Gateway::start(&policy);
    let call = || get("/").header("cookie", "x=1").header("cookie", "y=2");

    let reply = gateway.client("a.test", Http::H2).send(call());
    assert!(reply.assert_ok().header("set-cookie").is_empty());
    assert!(origin.last().header("cookie").is_empty());

    let reply = gateway.client("c.test", Http::H2).send(call());
    assert_eq!(reply.header("set-cookie"), ["a=1", "b=2"]);
    assert_eq!(origin.last().header("cookie"), ["x=1; y=2"]);
}

#[test]
fn naming_headers_in_connection_drops_the_clients_but_not_the_secret() {
    for server in [Http::H1, Http::H2] {
        let origin = Origin::start(server, OriginRequest::ok);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let call = get("/").header("connection", "authorization, x-hop, host");
        let call = call.header("x-hop", "1").header("keep-alive", "timeout=5");
        let call = call.header("proxy-connection", "keep-alive");
        gateway.client("a.test", Http::H1).send(call).assert_ok();
        let seen = origin.last();
        assert_eq!(seen.header("authorization"), [bearer(SECRET)]);
        assert_eq!(seen.host, "a.test");
        for name in ["x-hop", "keep-alive", "proxy-connection"] {
            assert!(seen.header(name).is_empty(), "{seen:?}");
        }
    }
}

#[test]
fn trace_and_track_never_carry_the_secret() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [TRACE|TRACK|POST /**]"));
    let mut client = gateway.client("a.test", Http::H1);
    client.send(request("TRACE", "/"));
    client.send(request("TRACK", "/"));
    client.send(post("/", "").header("x-http-method-override", "TRACE"));
    assert_lacks(&format!("{:?}", origin.seen()), SECRET_CORE);
    client.send(post("/", "")).assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
}

#[test]
fn a_secret_on_plain_http_needs_insecure_http() {
    let origin = Origin::plain(OriginRequest::ok);
    let plain = |keys| api(origin.address, keys).replace("a.test", "http://a.test");
    let refused = Setup::new(&plain(ALLOW_ALL)).run("check").assert_exit(2);
    assert_has(&refused.stderr, "insecure_http");

    let gateway = Gateway::start(&plain("insecure_http: true\nallow: [GET /**]"));
    let reply = gateway.raw().ask("GET http://a.test/", "a.test");
    reply.assert_ok();
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
}
