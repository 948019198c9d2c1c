//! Tests of parsing hosts, paths and targets.

use super::*;

fn origin(url: &str) -> Origin {
    get(url).unwrap().origin
}

fn get(url: &str) -> Result<Target, Refusal> {
    Target::from_url("GET", url, &HeaderMap::new())
}

/// The origin that a request is for, or the code of its refusal.
fn read(line: &str, hosts: &[&str], tunnel: Option<&str>) -> String {
    let (method, uri) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(uri);
    let request = hosts.iter().fold(request, |r, h| r.header(HOST, *h));
    let (head, ()) = request.body(()).unwrap().into_parts();
    match Target::parse(&head, tunnel.map(origin).as_ref()) {
        Ok(target) => format!("{}{}", target.origin(), target.path_and_query()),
        Err(refusal) => refusal.code().to_owned(),
    }
}

#[test]
fn a_host_has_one_spelling() {
    for (typed, normal) in [
        ("B.TEST", "b.test"),
        ("b.test.", "b.test"),
        ("Bücher.test", "xn--bcher-kva.test"),
        ("ｂ。test", "b.test"),
        ("_a.r3---sn.test", "_a.r3---sn.test"),
        ("192.0.2.1.", "192.0.2.1"),
        ("[2001:DB8:0::1]", "[2001:db8::1]"),
        ("[::ffff:192.0.2.1]", "192.0.2.1"),
    ] {
        let host = Host::parse(typed).unwrap();
        assert_eq!(host.to_string(), normal);
        assert_eq!(Host::parse(host.as_str()).unwrap(), host);
    }
}

#[test]
fn odd_authorities_are_refused() {
    let long = format!("{}.test", "a".repeat(64));
    let odd = "0x7f.1 2130706433 127.1 0177.0.0.1 0x7f000001 1.2.3.4.5 a.1 [b.test] [1.2.3.4] \
               [fe80::1%25eth0] ::1 a..test .a.test a.test.. . u@a.test u:p@a.test a.test: \
               a.test:0 a.test:65536 a.test:+1 a.test:0443 a.test:1:2 a%2etest a/b *.test :443";
    for text in odd.split(' ').chain(["", "a b", "a\0", &long]) {
        assert!(parse_authority(text).is_err(), "{text}");
    }
    assert_eq!(parse_authority("[::1]:80").unwrap().1, Some(80));
}

#[test]
#[rustfmt::skip]
fn tunnel_url_and_host_must_agree() {
    let tunnel = Some("https://a.test");
    let cases: [(&str, &[&str], _, _); 16] = [
        ("GET /x?y", &["A.test.:443"], tunnel, "https://a.test/x?y"),
        ("GET https://a.test/x", &[], tunnel, "https://a.test/x"),
        ("GET http://a.test", &["a.test"], None, "http://a.test/"),
        ("GET http://a.test?q", &["a.test:80"], None, "http://a.test/?q"),
        ("GET /", &["b.test"], tunnel, "host_mismatch"),
        ("GET /", &["a.test:8443"], tunnel, "host_mismatch"),
        ("GET /", &["a.test"], Some("https://a.test:8443"), "host_mismatch"),
        ("GET https://b.test/", &["a.test"], tunnel, "host_mismatch"),
        ("GET http://a.test:443/", &[], tunnel, "host_mismatch"),
        ("GET https://a.test/", &["b.test"], None, "host_mismatch"),
        ("GET /", &["a.test", "a.test"], tunnel, "bad_request"),
        ("GET /", &[], tunnel, "bad_request"),
        ("GET /", &["a.test"], None, "bad_request"),
        ("GET ftp://a.test/", &[], None, "bad_request"),
        ("OPTIONS *", &["a.test"], tunnel, "bad_request"),
        ("CONNECT a.test:443", &["a.test"], tunnel, "bad_request"),
    ];
    for (line, hosts, tunnel, expected) in cases {
        assert_eq!(read(line, hosts, tunnel), expected, "{line} {hosts:?}");
    }
}

#[test]
fn ambiguous_paths_are_refused() {
    let paths = "/.. /a/../../x /a/..%2f..%2fx /..%5cx /a/%25252e /a/..%20/x /a/.../x /a%00 \
                 /a%0d%0a /a%7f /a%2500 /a%01 /a%1f /%u002e /%c0%ae /%25c0%25ae /a;%00 /a#x";
    for path in paths.split(' ') {
        let code = get(&format!("https://a.test{path}")).err();
        assert_eq!(code.map(|r| r.code()), Some("ambiguous_path"), "{path}");
    }
}

#[test]
fn valid_paths_keep_their_bytes() {
    let paths = "/ /@scope%2fname /a...b /.well-known/x /caf%C3%A9 /café /100%25 /50%25accurate \
                 /a;v=1 /a//b /g++ /a%20b /x?y=../%zz /a%5Cb /100% /caf%E9 /./a /a/../b";
    for path in paths.split(' ') {
        let target = get(&format!("https://a.test{path}")).unwrap();
        assert_eq!(target.path_and_query(), path);
    }
}

#[test]
fn an_irregular_path_has_every_reading_that_a_server_may_give_it() {
    for (path, expected) in [
        ("/a%5Cb", &["/a\\b", "/a/b"][..]),
        ("/a/..%5Cb", &["/b"]),
        ("/a/%2e%2E/b", &["/a/../b", "/b"]),
        ("/a/..;x/b", &["/b"]),
        ("/a/%252e%252e/b", &["/b"]),
        ("/a/b//../c", &["/a/b/c", "/a/c"]),
        ("/a/b%2Fc/../d", &["/a/d", "/a/b/d"]),
        ("/a/./b", &["/a/b"]),
        ("/caf%E9s", &["/caf\u{fffd}s", "/cafs", "/cafés"]),
        ("/%%361", &["/%61", "/a"]),
    ] {
        let target = get(&format!("https://a.test{path}")).unwrap();
        let found = Vec::from_iter(target.readings().map(|(text, _)| text));
        assert!(expected.iter().all(|it| found.contains(it)), "{found:?}");
        assert!(target.irregularity().is_some() && path::readings(path).is_err());
    }
}

#[test]
fn only_what_a_uri_cannot_hold_is_escaped() {
    let escaped = escape_target(b"/\"`<>{\xc3\xa9\xe9?\"`<>{|^\\%\xc3\xa9\xe9");
    assert_eq!(escaped, "/\"%60%3C%3E{é%E9?%22`%3C%3E{|^\\%é%E9");
}

#[test]
fn the_readings_of_a_path_are_bounded() {
    let tangled = "//a;b/c%2Fd%3Be/%2541%252F%253B/%20f./%253F/%3F";
    assert_eq!(
        path::readings(&tangled.repeat(1000)).err(),
        Some("too many parts that servers read in different ways")
    );
    assert_eq!(path::readings(&"/%61".repeat(15_000)).unwrap().len(), 1);
}

#[test]
fn only_a_full_handshake_asks_for_a_websocket() {
    let asks = |method, connection: &str, upgrade: &str| {
        let headers = [(CONNECTION, connection), (UPGRADE, upgrade)];
        let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
        let target = Target::from_url(method, "https://a.test/", &HeaderMap::from_iter(headers));
        target.unwrap().is_websocket()
    };
    assert!(asks("GET", "keep-alive, Upgrade", "WebSocket"));
    assert!(!asks("GET", "upgrade", "h2c"));
    assert!(!asks("GET", "close", "websocket"));
    assert!(!asks("POST", "upgrade", "websocket"));
}
