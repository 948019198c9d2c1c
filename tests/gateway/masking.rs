//! An origin that echoes the secret does not hand it to the sandbox.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::*;

#[test]
fn an_echo_in_headers_body_and_trailers_is_masked_counted_and_audited() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, |mut call| {
            let echo = call.seen.header("authorization").concat();
            let body = call.stream(&[("x-echo", &echo), ("trailer", "x-late")]);
            body.send(format!("you sent {echo} to me"));
            body.trailers(&[("x-late", &echo)]);
        });
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let reply = gateway
            .client("a.test", client)
            .send(get("/").header("te", "trailers"));
        assert_lacks(&format!("{:?}", reply.assert_ok()), SECRET_CORE);
        assert!(reply.text().starts_with("you sent ") && reply.text().ends_with(" to me"));
        assert!(gateway.event("response", 0)["masked"].as_u64().unwrap() >= 2);
        wait_until("the hits are counted", || {
            gateway.metric("keystile_masked_total", &["service=\"api\""]) >= 2
        });
    }
}

#[test]
fn an_echo_in_a_status_line_an_interim_reply_or_a_header_name_is_masked() {
    let origin = RawOrigin::start();
    let secret = "lowercase-secret-0123456789";
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let gateway = setup.env("API_KEY", secret).start();
    let mut client = gateway.raw_tls("a.test");
    client.send("GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n");
    let (mut raw, _) = origin.accept_request();
    raw.send(format!(
        "HTTP/1.1 103 Early Hints\r\nLink: </{secret}>\r\n\r\n\
         HTTP/1.1 418 Bad key {secret}\r\nx-{secret}: 1\r\nTransfer-Encoding: chunked\r\n\r\n\
         2;{secret}\r\nok\r\n0\r\n\r\n"
    ));
    let all = client.rest();
    assert_has(&all, "HTTP/1.1 418");
    assert_lacks(&all, secret);
}

#[test]
fn encoded_echoes_are_masked_and_the_length_stays_right() {
    let origin = Origin::scripted(Http::H1);
    let keys = "inject: { basic: git }\nallow: [GET /**]";
    let gateway = Gateway::start(&api(origin.address, keys));
    let mut client = gateway.client("a.test", Http::H1);
    for form in [
        SECRET.to_owned(),
        SECRET.replace('/', "%2F").replace('+', "%2B"),
        SECRET.replace('/', "%2f").replace('+', "%2b"),
        SECRET.replace('/', "\\/"),
        base64(&format!("git:{SECRET}")),
        base64(SECRET),
        base64(&format!("a{SECRET}z")),
        base64(&format!("ab{SECRET}z")),
    ] {
        let exchange = client.start(get("/"));
        origin.next_request().reply(200, &[], format!("<{form}>"));
        let body = exchange.reply().assert_ok().text();
        assert!(body.starts_with('<') && body.ends_with('>'), "{body}");
        assert_lacks(&body, form.get(12..28).unwrap());
    }
}

#[test]
fn a_key_in_the_query_is_masked_in_a_redirect() {
    let origin = Origin::start(Http::H1, |call| {
        let location = format!("https://c.test{}", call.seen.target);
        call.reply(302, &[("location", &location)], "");
    });
    let keys = "inject: { query: key }\nallow: [GET /**]";
    let reply = Gateway::start(&api(origin.address, keys)).get("/x");
    assert_has(reply.header("location")[0], "https://c.test/x?key=");
    assert_lacks(&format!("{reply:?}"), SECRET_CORE);
}

#[test]
fn an_echo_split_at_any_byte_is_masked() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/"));
    let body = origin.next_request().stream(&[]);
    let mut reply = exchange.stream();
    for cut in 1..SECRET.len() {
        let (first, second) = SECRET.split_at(cut);
        // The finished line shows that the gateway has seen the first part alone.
        body.send(format!("line\n{first}"));
        reply.receive("line\n");
        body.send(format!("{second}\n"));
        let mut line = String::new();
        while !line.ends_with('\n') {
            line += &text(&reply.piece().unwrap());
        }
        assert_lacks(&line, SECRET_CORE);
    }
    body.send("sk-live-Zq7");
    drop(body);
    reply.receive("sk-live-Zq7");
    reply.assert_ends();
}

#[test]
fn an_echo_after_70_mib_is_masked() {
    let origin = Origin::start(Http::H1, |mut call| {
        let (body, filler) = (call.stream(&[]), b"0123456 89abcde\n".repeat(MIB / 16));
        for _ in 0..70 {
            body.send(&filler);
        }
        body.send(format!("{SECRET} the end"));
    });
    let reply = Gateway::start(&api(origin.address, ALLOW_ALL)).get("/");
    let tail = text(&reply.body[70 * MIB..]);
    assert!(tail.ends_with(" the end"), "{tail}");
    assert_lacks(&tail, SECRET_CORE);
}

#[test]
fn a_stored_echo_is_masked_on_requests_that_carry_no_secret() {
    let origin = Origin::start(Http::H1, |call| call.reply(200, &[], SECRET));
    let policy = api(
        origin.address,
        "allow: [{ request: GET /none, auth: none }]",
    ) + &service("open", "a.test", origin.address, "allow: [GET /open]");
    let gateway = Gateway::start(&policy);
    for path in ["/none", "/open"] {
        assert_lacks(&gateway.get(path).assert_ok().text(), SECRET_CORE);
    }
}

#[test]
fn a_clean_compressed_reply_keeps_its_bytes_and_headers() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    for size in [100, 3 * MIB] {
        let packed = gzip(&noise(size));
        let exchange = client.start(get("/").header("accept-encoding", "made-up, gzip"));
        let call = origin.next_request();
        assert_eq!(call.seen.header("accept-encoding"), ["gzip"]);
        call.reply(
            200,
            &[("content-encoding", "gzip"), ("etag", "\"1\"")],
            &packed,
        );
        let reply = exchange.reply();
        assert!(reply.body == packed);
        assert_eq!(reply.header("content-length"), [packed.len().to_string()]);
        assert_eq!(reply.header("etag"), ["\"1\""]);
    }
}

#[test]
fn a_small_compressed_echo_is_rewritten() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let (first, second) = SECRET.split_at(15);
    let whole = gzip(format!("<{SECRET}>").as_bytes());
    let members = [format!("<{first}"), format!("{second}>")].map(|part| gzip(part.as_bytes()));
    for packed in [whole, members.concat()] {
        let mut client = gateway.client("a.test", Http::H1);
        let exchange = client.start(get("/").header("accept-encoding", "gzip"));
        origin
            .next_request()
            .reply(200, &[("content-encoding", "GZIP")], packed);
        let body = decoded(exchange.reply().assert_ok());
        assert!(body.starts_with('<') && body.ends_with('>'), "{body}");
        assert_lacks(&body, SECRET_CORE);
    }
}

#[test]
fn a_compressed_stream_flows_until_an_echo_aborts_it() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/").header("accept-encoding", "gzip"));
    let headers = [
        ("content-encoding", "gzip"),
        ("content-type", "text/event-stream"),
    ];
    let body = origin.next_request().stream(&headers);
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let mut send = |event: &str| {
        encoder.write_all(event.as_bytes()).unwrap();
        encoder.flush().unwrap();
        body.send(std::mem::take(encoder.get_mut()));
    };
    send("data: one\n\n");
    let (mut reply, mut received) = (exchange.stream(), Vec::new());
    while gunzip(&received) != "data: one\n\n" {
        received.extend(reply.piece().unwrap());
    }
    send(&format!("data: {SECRET}\n\n"));
    received.extend(reply.rest());
    assert!(reply.broken);
    assert_lacks(&gunzip(&received), SECRET_CORE);
    assert_eq!(gateway.event("response", 0)["masked"], 1);
}

#[test]
fn a_reply_in_a_coding_that_cannot_be_scanned_is_not_passed_on() {
    let origin = Origin::scripted(Http::H1);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let reversed: Vec<u8> = SECRET.bytes().rev().collect();
    let twice = gzip(&gzip(SECRET.repeat(9).as_bytes()));
    let cases = [
        (vec![("content-encoding", "made-up")], reversed),
        (vec![("content-encoding", "gzip, gzip")], twice.clone()),
        (vec![("content-encoding", "gzip"); 2], twice),
        (vec![("content-encoding", "gzip")], SECRET.into()),
    ];
    for (headers, body) in cases {
        let mut client = gateway.client("a.test", Http::H1);
        let exchange = client.start(get("/"));
        origin.next_request().reply(200, &headers, &body);
        let passed = exchange.outcome().is_ok_and(|reply| reply.body == body);
        assert!(!passed, "{headers:?}");
    }
}

#[test]
fn compression_as_a_transfer_coding_does_not_hide_an_echo() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/"));
    let packed = gzip(SECRET.repeat(9).as_bytes());
    let (mut raw, _) = origin.accept_request();
    raw.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n");
    raw.send(format!("{:x}\r\n", packed.len())).send(&packed);
    raw.send("\r\n0\r\n\r\n");
    assert_lacks(&gunzip(&exchange.reply().body), SECRET_CORE);
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// As much as can be unpacked.
fn gunzip(bytes: &[u8]) -> String {
    let mut plain = Vec::new();
    let _ = flate2::read::MultiGzDecoder::new(bytes).read_to_end(&mut plain);
    text(&plain)
}

fn decoded(reply: &Reply) -> String {
    match reply.header("content-encoding").is_empty() {
        true => reply.text(),
        false => gunzip(&reply.body),
    }
}
