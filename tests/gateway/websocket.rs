//! A WebSocket needs its own permission and a real 101, and its messages are masked too.

use crate::support::*;

const RULES: &str = "allow:\n  - { request: GET /ws, websocket: true }\n  - GET /plain";
const SWITCH: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";
const TEXT: u8 = 0x81;

#[test]
fn frames_flow_both_ways_even_when_written_with_the_101() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let mut client = upgrade(&gateway, "/ws");
    let (mut server, head) = origin.accept_request();
    assert_has(&head, &bearer(SECRET));
    assert_has(&head.to_lowercase(), "upgrade: websocket");
    // Compressed messages could not be scanned.
    assert_lacks(&head, "permessage-deflate");
    server.send([SWITCH, &frame(TEXT, "hello")].concat());
    let reply = client.reply();
    assert_eq!(reply.status, 101);
    assert_eq!(
        reply.header("sec-websocket-accept"),
        ["s3pPLMBiTxaQ9kYGzzhZRbK+xOo="]
    );
    assert_eq!(message(&mut client), "hello");

    let masked = b"\x81\x82\x01\x02\x03\x04ik";
    client.send(masked);
    assert_eq!(server.take(masked.len()), masked);
    drop(server);
    assert_eq!(client.rest(), "");
    drop(client);
    assert_eq!(gateway.event("response", 0)["status"], 101);
}

#[test]
fn an_upgrade_needs_websocket_true_on_its_rule() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    upgrade(&gateway, "/plain")
        .reply()
        .assert_refused(426, "http_only");
    origin.assert_untouched();
}

#[test]
fn an_upgrade_answered_with_200_starts_no_relay() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let mut client = upgrade(&gateway, "/ws");
    client.reply().assert_ok();
    client
        .ask("GET /hidden", "a.test")
        .assert_refused(403, "no_rule");
    assert_eq!(origin.targets(), ["/ws"]);
}

#[test]
fn a_101_that_nobody_asked_for_starts_no_relay() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let mut client = gateway.raw_tls("a.test");
    client.send("GET /plain HTTP/1.1\r\nHost: a.test\r\n\r\n");
    let (mut server, _) = origin.accept_request();
    server.send(SWITCH);
    client.reply().assert_refused(502, "upstream_failed");

    let mut client = upgrade(&gateway, "/ws");
    let (mut server, _) = origin.accept_request();
    server.send(text(SWITCH).replace("websocket", "h2c"));
    client.reply().assert_refused(502, "upstream_failed");
}

#[test]
fn an_echo_is_masked_in_whole_fragmented_and_control_messages() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let (mut client, mut server) = open(&gateway, &origin);
    let (first, second) = SECRET.split_at(15);
    let echoes = [
        frame(TEXT, &format!("<{SECRET}>")),
        [
            frame(0x01, &format!("<{first}")),
            frame(0x80, &format!("{second}>")),
        ]
        .concat(),
        frame(0x89, &format!("<{SECRET}>")),
    ];
    for echo in echoes {
        server.send(echo);
        let message = message(&mut client);
        assert!(
            message.starts_with('<') && message.ends_with('>'),
            "{message}"
        );
        assert_lacks(&message, SECRET_CORE);
    }
    drop((client, server));
    assert_eq!(gateway.event("response", 0)["masked"], 3);
}

#[test]
fn a_message_in_one_write_with_a_bad_frame_arrives_before_a_close() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let (mut client, mut server) = open(&gateway, &origin);
    server.send([frame(TEXT, "good"), frame(0xc1, SECRET)].concat());
    assert_eq!(message(&mut client), "good");
    let close = client.take(4);
    assert_eq!([close[0], close[2], close[3]], [0x88, 0x03, 0xea]);
    assert_has(&client.rest(), "Keystile");
    assert_eq!(gateway.event("response", 0)["code"], "upstream_failed");
}

#[test]
fn removing_the_rule_ends_an_open_websocket() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let (mut client, mut server) = open(&gateway, &origin);
    gateway.reload(&api(origin.address, "allow: [GET /ws]"));
    client.rest();
    server.rest();
    assert_eq!(gateway.event("response", 0)["code"], "http_only");
}

#[test]
fn a_drain_waits_for_an_open_websocket() {
    let origin = RawOrigin::start();
    let mut gateway = Gateway::start(&api(origin.address, RULES));
    let (mut client, mut server) = open(&gateway, &origin);
    gateway.begin_drain();
    server.send(frame(TEXT, "still here"));
    assert_eq!(message(&mut client), "still here");
    drop((client, server));
    assert_eq!(gateway.exit_status(), Some(0));
    assert_eq!(gateway.events("response").len(), 1);
}

fn open(gateway: &Gateway, origin: &RawOrigin) -> (RawConnection, RawConnection) {
    let mut client = upgrade(gateway, "/ws");
    let (mut server, _) = origin.accept_request();
    server.send(SWITCH);
    assert_eq!(client.reply().status, 101);
    (client, server)
}

/// The key is the example of RFC 6455 §1.3.
fn upgrade(gateway: &Gateway, path: &str) -> RawConnection {
    let mut raw = gateway.raw_tls("a.test");
    raw.send(format!(
        "GET {path} HTTP/1.1\r\nHost: a.test\r\nConnection: keep-alive, Upgrade\r\n\
         Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
         Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
    ));
    raw
}

/// A server's frame of under 126 bytes.
fn frame(first_byte: u8, payload: &str) -> Vec<u8> {
    [&[first_byte, payload.len() as u8], payload.as_bytes()].concat()
}

fn message(raw: &mut RawConnection) -> String {
    let mut payload = Vec::new();
    loop {
        let head = raw.take(2);
        payload.extend(raw.take(head[1].into()));
        if head[0] & 0x80 != 0 {
            return text(&payload);
        }
    }
}
