//! Odd, malformed, oversized and stalled requests get an answer and harm no other.

use crate::support::*;

#[test]
fn every_request_form_takes_the_same_policy_path() {
    let (tls, plain) = (Origin::ok(), Origin::plain(OriginRequest::ok));
    let policy = api(tls.address, "allow: [GET /ok]")
        + &service("plain", "http://a.test", plain.address, "allow: [GET /ok]");
    let gateway = Gateway::start(&policy);
    for (path, status) in [("/ok", 200), ("/no", 403)] {
        let forms = [
            (gateway.raw(), "http://a.test"),
            (gateway.raw(), "https://a.test"),
            (gateway.tunnel("a.test:80"), ""),
            (gateway.raw_tls("a.test"), ""),
            (gateway.raw_tls("a.test"), "https://a.test"),
        ];
        for (mut raw, prefix) in forms {
            let reply = raw.ask(&format!("GET {prefix}{path}"), "a.test");
            assert_eq!(reply.status, status, "{prefix}{path}: {reply:?}");
        }
    }
    assert_eq!(tls.targets(), ["/ok"; 3]);
    assert_eq!(plain.targets(), ["/ok"; 2]);
    assert_lacks(&format!("{:?}", plain.seen()), SECRET_CORE);
    assert_eq!(gateway.events("request").len(), 10);
}

#[test]
fn malformed_requests_get_a_status_and_reach_nobody() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    for head in [
        "GET / HTTP/1.1",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test",
        "GET / HTTP/1.1\r\nHost : a.test",
        "GET / HTTP/1.1\r\nHost: user@a.test",
        "GET / HTTP/1.1\r\nHost: a.test:https",
        "GET / HTTP/1.1\r\nHost: a.test\r\nX-A: 1\r\n folded",
        "GET /a b HTTP/1.1\r\nHost: a.test",
        "GET /a\tb HTTP/1.1\r\nHost: a.test",
        "GET /a#/../b HTTP/1.1\r\nHost: a.test",
        "GET /a#b HTTP/1.1\r\nHost: a.test",
        "GET a.test HTTP/1.1\r\nHost: a.test",
        "GET ftp://a.test/ HTTP/1.1\r\nHost: a.test",
        "OPTIONS * HTTP/1.1\r\nHost: a.test",
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443",
        "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\nContent-Length: 2",
        "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: -1",
        "POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: gzip, chunked",
        "POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: identity",
    ] {
        let reply = gateway
            .raw_tls("a.test")
            .send(format!("{head}\r\n\r\n"))
            .reply();
        assert!(
            matches!(reply.status, 400 | 403 | 421),
            "{head:?}: {reply:?}"
        );
    }
    for line in [
        "GET /",
        "CONNECT a.test",
        "CONNECT a.test:0",
        "CONNECT /",
        "CONNECT x@a.test:443",
    ] {
        let reply = gateway.raw().ask(line, "a.test");
        assert_eq!(reply.status, 400, "{line}: {reply:?}");
    }
    assert_eq!(origin.connections(), 0);
    gateway.get("/").assert_ok();
}

#[test]
fn pipelined_requests_are_judged_one_by_one() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [GET /ok/*]"));
    let heads =
        ["/ok/1", "/no", "/ok/2"].map(|p| format!("GET {p} HTTP/1.1\r\nHost: a.test\r\n\r\n"));
    let mut raw = gateway.raw_tls("a.test");
    raw.send(heads.concat());
    assert_eq!([(); 3].map(|()| raw.reply().status), [200, 403, 200]);
    assert_eq!(origin.targets(), ["/ok/1", "/ok/2"]);
    assert_eq!(gateway.events("request").len(), 3);
}

#[test]
fn a_request_inside_a_body_stays_a_body() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [ANY /ok]"));
    let hidden = "GET /hidden HTTP/1.1\r\nHost: a.test\r\n\r\n";
    let length = hidden.len();
    let chunked = format!("{length:x}\r\n{hidden}\r\n0\r\n\r\n");
    for rest in [
        format!("Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{chunked}"),
        format!("Transfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n{chunked}"),
        format!("Connection: content-length\r\nContent-Length: {length}\r\n\r\n{hidden}"),
        format!("Connection: transfer-encoding\r\nTransfer-Encoding: chunked\r\n\r\n{chunked}"),
    ] {
        for method in ["GET", "POST"] {
            let message = format!("{method} /ok HTTP/1.1\r\nHost: a.test\r\n{rest}");
            let reply = gateway.raw_tls("a.test").send(&message).reply();
            assert!(matches!(reply.status, 200 | 400), "{message}: {reply:?}");
        }
    }
    gateway.get("/ok").assert_ok();
    assert_lacks(&origin.targets().concat(), "hidden");
    let records = gateway.events("request");
    let allowed = records.iter().filter(|record| record["verdict"] == "allow");
    assert_eq!(origin.seen().len(), allowed.count());
}

#[test]
fn a_head_is_served_up_to_64_kib_and_refused_past_it() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    for http in [Http::H1, Http::H2] {
        let call = |size| get("/").header("x-big", &"x".repeat(size));
        gateway
            .client("a.test", http)
            .send(call(60_000))
            .assert_ok();
        let reply = gateway.client("a.test", http).send(call(70_000));
        assert_eq!(reply.status, 431, "{http:?}");
    }
    let endless = format!("CONNECT a.test:443 HTTP/1.1\r\nX: {}", "x".repeat(200_000));
    assert_eq!(gateway.raw().send(endless).reply().status, 431);
    assert_eq!(origin.seen().len(), 2);
}

#[test]
fn an_oversized_head_is_refused_with_its_code() {
    let gateway = Gateway::start(&api(Origin::ok().address, ALLOW_ALL));
    let call = get("/").header("x-big", &"x".repeat(70_000));
    let reply = gateway.client("a.test", Http::H1).send(call);
    reply.assert_refused(431, "too_large");
}

#[test]
fn a_stalled_head_or_handshake_is_ended() {
    let origin = Origin::ok();
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let gateway = setup.flags("--head-timeout 3s").start();
    let stalls: [(RawConnection, &[u8]); 4] = [
        (gateway.raw(), b"CONNECT a.te"),
        (gateway.tunnel("a.test:443"), b"\x16\x03\x01\x02\x00\x01"),
        (gateway.tunnel("a.test:80"), b"GET / HT"),
        (gateway.raw_tls("a.test"), b"GET / HTTP/1.1\r\nHost: a"),
    ];
    let stalled = stalls.map(|(mut raw, bytes)| {
        raw.send(bytes);
        raw
    });
    let mut idle = gateway.client("a.test", Http::H1);
    idle.send(get("/")).assert_ok();
    let mut second = gateway.raw_tls("a.test");
    second.ask("GET /", "a.test").assert_ok();
    second.send("GET / HT");
    for mut raw in stalled.into_iter().chain([second]) {
        let rest = raw.rest();
        assert!(
            !rest.starts_with("HTTP") || rest.starts_with("HTTP/1.1 408"),
            "{rest}"
        );
    }
    // A connection between requests is idle, not stalled.
    idle.send(get("/")).assert_ok();
}

#[test]
fn other_protocols_in_an_inspected_tunnel_reach_nobody() {
    let origin = RawOrigin::start();
    let policy = api(origin.address, ALLOW_ALL)
        + &service("plain", "http://a.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    let payloads: [&[u8]; 4] = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
        b"SSH-2.0-OpenSSH_9.9\r\n",
        b"\x16\x03\x01\x00\x04\xff\xff\xff\xff",
        b"\0\xff\0\xff\r\n\r\n",
    ];
    for payload in payloads {
        let tunnels = [gateway.tunnel("a.test:443"), gateway.tunnel("a.test:80")];
        for mut raw in tunnels
            .into_iter()
            .chain([gateway.raw(), gateway.raw_tls("a.test")])
        {
            raw.send(payload).half_close();
            assert_lacks(&raw.rest(), "HTTP/1.1 200");
        }
    }
    origin.assert_untouched();
    gateway.admin_get("/healthz").assert_ok();
}

#[test]
fn an_upgrade_to_another_protocol_is_not_passed_on() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let call = get("/").header("connection", "upgrade, http2-settings");
    let call = call
        .header("upgrade", "h2c")
        .header("http2-settings", "AAMAAABk");
    gateway.client("a.test", Http::H1).send(call).assert_ok();
    assert!(origin.last().header("upgrade").is_empty());
}

#[test]
fn bytes_sent_along_with_connect_are_not_lost() {
    let origin = Origin::plain(OriginRequest::ok);
    let plain = service("plain", "http://a.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&format!("version: 1\nservices:\n{plain}"));
    let mut raw = gateway.raw();
    raw.send("CONNECT a.test:80 HTTP/1.0\r\n\r\nGET / HTTP/1.1\r\nHost: a.test\r\n\r\n");
    raw.reply().assert_ok();
    assert_eq!(raw.reply().text(), "ok");
}
