//! Nothing leaves without a rule, however the host, method or path is spelled.

use serde_json::json;

use crate::support::*;

#[test]
fn deny_beats_allow_whatever_the_order() {
    let origin = Origin::ok();
    let policy = api(origin.address, ALLOW_ALL)
        + &service("guard", "a.test", origin.address, "deny: [ANY /payroll/**]");
    let gateway = Gateway::start(&policy);
    let reply = gateway.get("/payroll");
    assert_eq!(
        reply.assert_refused(403, "denied").error()["rule"],
        "guard.deny[0]"
    );
    gateway.get("/payrolls").assert_ok();
    assert_eq!(origin.targets(), ["/payrolls"]);
}

#[test]
fn get_includes_head_and_any_leaves_out_made_up_methods() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [get /read, ANY /any]"));
    let mut client = gateway.client("a.test", Http::H1);
    let reply = client.send(request("HEAD", "/read"));
    assert_eq!(reply.assert_ok().header("content-length"), ["2"]);
    client.send(request("DELETE", "/any")).assert_ok();
    for (method, path) in [("POST", "/read"), ("FROB", "/any"), ("TRACE", "/any")] {
        let reply = client.send(request(method, path));
        reply.assert_refused(403, "no_rule");
    }
    let methods: Vec<_> = origin.seen().into_iter().map(|seen| seen.method).collect();
    assert_eq!(methods, ["HEAD", "DELETE"]);
}

#[test]
fn an_override_header_is_judged_as_a_second_method() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [POST|PATCH /x]"));
    let mut client = gateway.client("a.test", Http::H1);
    for name in [
        "x-http-method-override",
        "x-http-method",
        "x-method-override",
    ] {
        let once = post("/x", "").header(name, "delete");
        let twice = post("/x", "").header(name, "PATCH").header(name, "DELETE");
        let list = post("/x", "").header(name, "PATCH, DELETE");
        let reverse = request("DELETE", "/x").header(name, "POST");
        for call in [once, twice, list, reverse] {
            let reply = client.send(call);
            assert!(matches!(reply.status, 400 | 403), "{name}: {reply:?}");
        }
    }
    assert_eq!(origin.connections(), 0);
    let call = post("/x", "").header("x-http-method-override", "PATCH");
    client.send(call).assert_ok();
}

#[test]
fn no_spelling_of_a_path_leaves_an_allowed_folder() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [GET /pub/**]"));
    for path in [
        "/pub/../x",
        "/pub/%2e%2e/x",
        "/pub/.%2E/x",
        "/pub/..;a/x",
        "/pub/..%2fx",
        "/pub/..%5cx",
        "/pub/..\\x",
        "/pub/./../x",
        "/pub/..",
        "/pub/%00",
        "/pub/%0d%0a",
    ] {
        let reply = gateway
            .raw_tls("a.test")
            .ask(&format!("GET {path}"), "a.test");
        assert_eq!(
            reply.header("keystile-refusal"),
            ["ambiguous_path"],
            "{path}"
        );
        assert_eq!(reply.status, 400);
    }
    for path in ["/pub%2fx", "/PUB/x", "/public"] {
        gateway.get(path).assert_refused(403, "no_rule");
    }
    assert_eq!(origin.connections(), 0);
}

#[test]
fn no_spelling_of_a_path_bypasses_a_deny() {
    let origin = Origin::ok();
    let keys = "allow: [GET /**]\ndeny: [ANY /admin, ANY /a/b]";
    let gateway = Gateway::start(&api(origin.address, keys));
    for http in [Http::H1, Http::H2] {
        let mut client = gateway.client("a.test", http);
        for path in [
            "/admin",
            "/%61dmin",
            "//admin",
            "/Admin/",
            "/admin;x",
            "/admin?x",
            "/admin//",
            "/admin%2f",
            "/a%2Fb",
            "/a//b",
            "/a;x/b",
            "/%41/%42",
        ] {
            let reply = client.send(get(path));
            assert_eq!(reply.header("keystile-refusal"), ["denied"], "{path}");
        }
    }
    assert_eq!(origin.connections(), 0);
}

#[test]
fn a_path_is_forwarded_byte_for_byte() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, OriginRequest::ok);
        let gateway = Gateway::start(&api(origin.address, "allow: [GET /**]"));
        let mut client = gateway.client("a.test", client);
        let paths = [
            "/@scope%2fname",
            "/%7Ea//b;c=d/",
            "/caf%C3%a9?q=a+b%20c&&d=../e",
        ];
        for path in paths {
            client.send(get(path)).assert_ok();
        }
        assert_eq!(origin.targets(), paths);
    }
}

#[test]
fn encoded_slash_literal_keeps_an_encoded_slash_in_its_segment() {
    let origin = Origin::ok();
    let literal = "encoded_slash: literal\nallow: [GET /projects/*]";
    let policy = api(origin.address, "allow: [GET /projects/*]")
        + &service("lab", "c.test", origin.address, literal);
    let gateway = Gateway::start(&policy);
    gateway
        .get("/projects/a%2Fb")
        .assert_refused(403, "no_rule");
    let mut client = gateway.client("c.test", Http::H1);
    client.send(get("/projects/a%2Fb")).assert_ok();
}

#[test]
fn query_and_header_conditions_fall_on_the_safe_side() {
    let origin = Origin::ok();
    let keys = "allow:
  - { request: GET /q, query: { state: open } }
  - { request: GET /h, headers: { X-Team: blue-* } }
  - GET /d
deny:
  - { request: GET /d, query: { force: 'true' }, unless: { headers: { X-Dry-Run: 'yes' } } }";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    let team = || get("/h").header("x-team", "blue-1");
    let cases = [
        (get("/q?state=open"), 200),
        (get("/q"), 403),
        (get("/q?state=open&state=closed"), 403),
        (get("/q?state=open&%73tate=closed"), 403),
        (team(), 200),
        (get("/h"), 403),
        (team().header("x-team", "red"), 403),
        (get("/d?force=false"), 200),
        (get("/d?force=false&force=tru%65"), 403),
        (get("/d?force=true").header("x-dry-run", "yes"), 200),
    ];
    for (index, (call, status)) in cases.into_iter().enumerate() {
        assert_eq!(client.send(call).status, status, "case {index}");
    }
}

#[test]
fn a_header_that_satisfied_a_rule_cannot_be_dropped_on_the_way() {
    let origin = Origin::ok();
    let keys = "allow: [{ request: POST /x, headers: { X-Dry-Run: 'yes' } }]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    let call = || post("/x", "").header("x-dry-run", "yes");
    client.send(call()).assert_ok();
    client.send(call().header("connection", "x-dry-run"));
    for seen in origin.seen() {
        assert_eq!(seen.header("x-dry-run"), ["yes"]);
    }
}

#[test]
fn no_spelling_of_a_host_bypasses_a_block() {
    let origin = Origin::plain(OriginRequest::ok);
    let policy = "version: 1\nunmatched: observe\nblock: [b.test]\nservices:\n".to_owned()
        + &service("all", "http://*.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    for host in ["b.test", "B.TEST", "b.test.", "b.test:80", "b.test:8080"] {
        let reply = gateway.raw().ask(&format!("GET http://{host}/"), host);
        reply.assert_refused(403, "blocked");
    }
    for host in [
        "[b.test]",
        "b.test..",
        "c.test@b.test",
        "%62.test",
        "b.test:99999",
    ] {
        let reply = gateway.raw().ask(&format!("GET http://{host}/"), host);
        assert!(matches!(reply.status, 400 | 403), "{host}: {reply:?}");
    }
    let reply = gateway.client("b.test", Http::H2).send(get("/"));
    reply.assert_refused(403, "blocked");
    assert_eq!(origin.connections(), 0);
    assert!(gateway.setup.dns.queries().is_empty());
    gateway
        .raw()
        .ask("GET http://C.test./", "c.TEST")
        .assert_ok();
}

#[test]
fn a_wildcard_covers_one_label_and_one_port() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL).replace("a.test", "*.a.test"));
    for host in ["nota.test", "a.test", "x.y.a.test", "x.a.test.b.test"] {
        let reply = gateway.client(host, Http::H1).send(get("/"));
        reply.assert_refused(403, "no_rule");
    }
    for line in ["CONNECT x.a.test:8443", "GET https://x.a.test:8443/"] {
        let reply = gateway.raw().ask(line, "x.a.test:8443");
        reply.assert_refused(403, "no_rule");
    }
    let reply = gateway
        .raw()
        .ask("GET http://x.a.test:443/", "x.a.test:443");
    reply.assert_refused(403, "no_rule");
    assert_eq!(origin.connections(), 0);
    gateway
        .client("x.a.test", Http::H1)
        .send(get("/"))
        .assert_ok();
}

#[test]
fn the_inner_host_must_be_the_one_connected_to() {
    let origin = Origin::ok();
    let policy =
        api(origin.address, ALLOW_ALL) + &service("other", "c.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    for other in ["b.test", "c.test", "a.test:8443"] {
        let url = format!("https://{other}/");
        let replies = [
            gateway.raw_tls("a.test").ask("GET /", other),
            gateway
                .raw_tls("a.test")
                .ask(&format!("GET {url}"), "a.test"),
            gateway.raw().ask("GET https://a.test/", other),
            gateway.client("a.test", Http::H2).send(get(&url)),
            gateway
                .client("a.test", Http::H2)
                .send(get("/").header("host", other)),
        ];
        for reply in replies {
            reply.assert_refused(421, "host_mismatch");
        }
    }
    // A wrong server name may already fail the handshake.
    for host in ["a.test", "c.test"] {
        if let Ok(mut raw) = gateway.tunnel("a.test:443").tls(gateway.trust(), "c.test") {
            raw.ask("GET /", host).assert_refused(421, "host_mismatch");
        }
    }
    assert_eq!(origin.connections(), 0);
    gateway
        .raw_tls("a.test")
        .ask("GET /", "A.test:443")
        .assert_ok();
}

#[test]
fn what_the_rules_refuse_causes_no_dns_query() {
    let policy = "version: 1\nservices:\n  api: { hosts: [a.test], allow: [GET /ok] }\n";
    let gateway = Gateway::start(policy);
    let replies = [
        gateway.client("data.b.test", Http::H1).send(get("/")),
        gateway.raw().ask("GET http://data.b.test/", "data.b.test"),
        gateway
            .raw()
            .ask("CONNECT data.b.test:22", "data.b.test:22"),
        gateway.get("/other"),
    ];
    for reply in replies {
        reply.assert_refused(403, "no_rule");
    }
    assert!(gateway.setup.dns.queries().is_empty());

    gateway.get("/ok").assert_refused(403, "private_address");
    let queries = gateway.setup.dns.queries();
    assert!(!queries.is_empty() && queries.iter().all(|name| name == "a.test"));
}

#[test]
fn an_empty_policy_or_list_refuses_everything() {
    let origin = Origin::ok();
    for policy in ["", "version: 1\n", &api(origin.address, "allow: []")] {
        Gateway::start(policy)
            .get("/")
            .assert_refused(403, "no_rule");
    }
    assert_eq!(origin.connections(), 0);
}

#[test]
fn observe_covers_only_unlisted_hosts_and_keeps_the_address_guard() {
    let (origin, inward) = (Origin::ok(), RawOrigin::start());
    let policy = api(origin.address, "allow: [GET /ok]") + "unmatched: observe\n";
    let gateway = Gateway::start(&policy);
    let host = format!("b.test:{}", inward.address.port());
    let reply = gateway.raw().ask(&format!("GET http://{host}/x"), &host);
    reply.assert_refused(403, "private_address");
    inward.assert_untouched();
    let expected = json!({ "verdict": "observe", "host": "b.test", "secret": null });
    assert_fields(&gateway.event("request", 0), expected);
    gateway.get("/other").assert_refused(403, "no_rule");
}

#[test]
fn a_lone_double_star_serves_the_hosts_that_no_other_service_lists() {
    let origin = Origin::ok();
    let policy = api(origin.address, "allow: [GET /ok]")
        + &service("web", "**", origin.address, "allow: [GET /**]");
    let gateway = Gateway::start(&policy);
    gateway
        .client("c.test", Http::H1)
        .send(get("/"))
        .assert_ok();
    assert!(origin.last().header("authorization").is_empty());
    gateway.get("/other").assert_refused(403, "no_rule");
}
