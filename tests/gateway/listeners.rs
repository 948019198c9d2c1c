//! SOCKS5, the transparent and DNS listeners, TLS on the proxy port, and a parent proxy. The same
//! rules apply to all.

use std::net::{SocketAddr, UdpSocket};

use serde_json::json;

use crate::support::*;

const RULES: &str = "allow: [GET /pub/**]";

fn listener(gateway: &Gateway, kind: &str) -> SocketAddr {
    let stderr = gateway.stderr();
    let (_, rest) = stderr.split_once(&format!("{kind} listening on ")).unwrap();
    rest.lines().next().unwrap().parse().unwrap()
}

/// Returns the connection and the response's code.
fn socks(gateway: &Gateway, command: u8, host: &str, port: u16) -> (RawConnection, u8) {
    let mut raw = gateway.raw();
    assert_eq!(raw.send([5, 1, 0]).take(2), [5, 0]);
    raw.send([5, command, 0, 3, host.len() as u8])
        .send(host)
        .send(port.to_be_bytes());
    let code = raw.take(10)[1];
    (raw, code)
}

#[test]
fn socks_requests_are_judged_and_get_the_secret() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let (raw, code) = socks(&gateway, 1, "a.test", 443);
    assert_eq!(code, 0);
    let mut raw = raw.tls(gateway.trust(), "a.test").unwrap();
    raw.ask("GET /pub/x", "a.test").assert_ok();
    raw.ask("GET /private", "a.test")
        .assert_refused(403, "no_rule");
    raw.ask("GET /pub/x", "b.test")
        .assert_refused(421, "host_mismatch");
    assert_eq!(origin.targets(), ["/pub/x"]);
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
}

#[test]
fn socks_refuses_other_ports_bind_and_udp_on_the_record() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    assert_eq!(socks(&gateway, 1, "a.test", 22).1, 2);
    assert_eq!(socks(&gateway, 2, "a.test", 443).1, 7);
    assert_eq!(socks(&gateway, 3, "a.test", 443).1, 7);
    let codes: Vec<_> = gateway
        .events("request")
        .iter()
        .map(|r| r["code"].clone())
        .collect();
    assert_eq!(codes, ["no_rule", "bad_request", "bad_request"]);
    assert_eq!(
        (origin.connections(), gateway.setup.dns.queries().len()),
        (0, 0)
    );
}

#[test]
fn a_redirected_connection_is_judged_by_its_server_name() {
    let origin = Origin::ok();
    let gateway = Setup::new(&api(origin.address, RULES))
        .flags("--transparent 127.0.0.1:0")
        .start();
    let redirected = || RawConnection::connect(listener(&gateway, "transparent"));
    let mut raw = redirected().tls(gateway.trust(), "a.test").unwrap();
    raw.ask("GET /pub/x", "a.test").assert_ok();
    raw.ask("GET /pub/x", "b.test")
        .assert_refused(421, "host_mismatch");
    let mut raw = redirected().tls(gateway.trust(), "b.test").unwrap();
    raw.ask("GET /pub/x", "a.test")
        .assert_refused(421, "host_mismatch");
    raw.ask("GET /pub/x", "b.test")
        .assert_refused(403, "no_rule");
    // The service lists HTTPS only.
    redirected()
        .ask("GET /pub/x", "a.test")
        .assert_refused(403, "no_rule");
    redirected()
        .ask("CONNECT a.test:443", "a.test:443")
        .assert_refused(400, "bad_request");
    assert_eq!(origin.targets(), ["/pub/x"]);
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
    assert!(gateway.setup.dns.queries().is_empty());
}

#[test]
fn a_redirected_connection_can_be_an_opaque_tunnel() {
    let origin = Origin::ok();
    let tunnel = service("pinned", "a.test:443", origin.address, "tunnel: true");
    let gateway = Setup::new(&format!("services:\n{tunnel}"))
        .flags("--transparent 127.0.0.1:0")
        .start();
    let raw = RawConnection::connect(listener(&gateway, "transparent"));
    // The client verifies the origin itself.
    let mut raw = raw.tls(ORIGIN_CA.trust(), "a.test").unwrap();
    raw.ask("GET /x", "a.test").assert_ok();
    assert_fields(
        &gateway.event("request", 0),
        json!({ "method": "CONNECT", "host": "a.test" }),
    );
}

#[test]
#[expect(clippy::disallowed_methods, reason = "tests dial their own servers")]
fn dns_is_answered_here_and_never_forwarded() {
    let gateway = Setup::new("").flags("--dns-listen 127.0.0.1:0").start();
    let server = listener(&gateway, "dns");
    let query = |kind: u8| {
        [
            &b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x04data\x01b\x04test\0\0"[..],
            &[kind, 0, 1],
        ]
        .concat()
    };
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.send_to(b"not DNS", server).unwrap();
    let ask = |kind| {
        socket.send_to(&query(kind), server).unwrap();
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).unwrap();
        reply[..length].to_vec()
    };
    let address = ask(1);
    assert!(
        address.starts_with(b"\x12\x34\x81\x80\0\x01\0\x01") && address.ends_with(&[198, 18, 0, 1])
    );
    for aaaa_or_txt in [28, 16] {
        assert!(ask(aaaa_or_txt).starts_with(b"\x12\x34\x81\x80\0\x01\0\0"));
    }
    let mut tcp = RawConnection::connect(server);
    tcp.send([0, query(1).len() as u8]).send(query(1));
    assert_eq!(tcp.take(2 + address.len())[2..], address);
    assert!(gateway.setup.dns.queries().is_empty());
}

#[test]
fn the_proxy_port_can_speak_tls_and_takes_a_renewed_certificate() {
    let certificate = || rcgen::generate_simple_self_signed(["gateway.test".to_owned()]).unwrap();
    let (first, second) = (certificate(), certificate());
    let origin = Origin::ok();
    let gateway = Setup::new(&api(origin.address, RULES))
        .file("cert.pem", &first.cert.pem())
        .file("key.pem", &first.signing_key.serialize_pem())
        .flags("--tls-cert cert.pem --tls-key key.pem")
        .start();
    let connect = |pem: &str| {
        gateway
            .raw()
            .tls(client_config(pem, Http::H1), "gateway.test")
    };
    let mut raw = connect(&first.cert.pem()).unwrap();
    raw.ask("GET https://a.test/pub/x", "a.test").assert_ok();
    assert_lacks(
        &gateway
            .raw()
            .send("GET https://a.test/pub/y HTTP/1.1\r\nHost: a.test\r\n\r\n")
            .rest(),
        "HTTP",
    );
    gateway
        .setup
        .write("key.pem", &second.signing_key.serialize_pem());
    gateway.setup.write("cert.pem", &second.cert.pem());
    wait_until("the new certificate is served", || {
        connect(&second.cert.pem()).is_ok()
    });
    assert_eq!(origin.targets(), ["/pub/x"]);
}

fn behind(parent: &RawOrigin, origin: &Origin, flags: &str) -> Gateway {
    let policy = api(origin.address, RULES)
        + "  plain: { hosts: ['http://c.test'], upstream: { networks: [127.0.0.1/32] }, \
           allow: [GET /**] }\n";
    Setup::new(&policy)
        .file("password", "\u{feff}s3cret:pw\r\n")
        .flags(&format!(
            "--parent-proxy http://me@{} --parent-proxy-password-file password{flags}",
            parent.address
        ))
        .start()
}

#[test]
fn a_parent_proxy_gets_the_name_and_the_login() {
    let parent = RawOrigin::start();
    let gateway = behind(&parent, &Origin::ok(), "");
    let mut client = gateway.raw();
    client.send("GET http://c.test/x HTTP/1.1\r\nHost: c.test\r\n\r\n");
    let mut raw = parent.accept();
    let head = raw.head();
    assert_has(&head, "GET http://c.test/x HTTP/1.1\r\nHost: c.test\r\n");
    assert_has(
        &head,
        &format!("Proxy-Authorization: Basic {}", base64("me:s3cret:pw")),
    );

    raw.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    client.reply().assert_ok();
}

#[test]
fn a_live_check_goes_through_the_parent() {
    let parent = RawOrigin::start();
    let policy = "vault: { address: 'https://a.test' }
secrets: { key: { vault: { path: kv/a, field: b } } }";
    let setup = Setup::new(policy).env("VAULT_TOKEN", SECRET);
    let command = format!("check --live --parent-proxy http://{}", parent.address);
    let asked = std::thread::spawn(move || parent.accept().head());
    setup.run(&command).assert_exit(1);
    assert_has(&asked.join().unwrap(), "CONNECT a.test:443 HTTP/1.1");
    assert!(setup.dns.queries().is_empty());
}

#[test]
fn a_parent_that_refuses_or_is_down_is_never_bypassed() {
    let (parent, origin) = (RawOrigin::start(), Origin::ok());
    let gateway = behind(&parent, &origin, "");
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/pub/x"));
    let mut raw = parent.accept();
    raw.head();
    raw.send("HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n");
    exchange.reply().assert_refused(502, "upstream_failed");
    drop(parent);
    gateway.get("/pub/x").assert_refused(502, "upstream_failed");
    assert_eq!(origin.connections(), 0);
    assert_has(&gateway.stderr(), "the parent proxy answered 407");
    assert_lacks(&gateway.stderr(), "s3cret");
}

#[test]
fn an_exception_is_reached_without_the_parent() {
    let (parent, origin) = (RawOrigin::start(), Origin::ok());
    let gateway = behind(
        &parent,
        &origin,
        " --parent-proxy-except corp.test,127.0.0.0/8",
    );
    gateway.get("/pub/x").assert_ok();
    parent.assert_untouched();
}

#[test]
#[expect(clippy::disallowed_methods, reason = "tests dial their own servers")]
fn a_broken_reply_to_http_1_0_ends_in_a_reset() {
    use std::io::{ErrorKind, Read, Write};
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&format!(
        "services:\n{}",
        service("plain", "http://c.test", origin.address, ALLOW_ALL)
    ));
    let mut client = std::net::TcpStream::connect(gateway.proxy).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client
        .write_all(b"GET http://c.test/ HTTP/1.0\r\n\r\n")
        .unwrap();
    let mut server = origin.accept();
    server.head();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n");
    client.read_exact(&mut [0; 12]).unwrap();
    drop(server);
    assert_eq!(
        client.read_to_end(&mut Vec::new()).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}
