//! A `tunnel` service is opaque, but judged, guarded and audited.

use serde_json::json;

use crate::support::*;

fn database(origin: &RawOrigin) -> String {
    let db = service("db", "db.test:5432", origin.address, "tunnel: true");
    format!("version: 1\nservices:\n{db}")
}

#[test]
fn bytes_and_half_closes_cross_a_tunnel_and_are_audited() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&database(&origin));
    let mut client = gateway.raw();
    client.send("CONNECT db.test:5432 HTTP/1.1\r\nHost: db.test:5432\r\n\r\nearly ");
    let mut server = origin.accept();
    let expected = json!({
        "method": "CONNECT", "host": "db.test", "port": 5432, "service": "db", "verdict": "allow",
    });
    assert_fields(&gateway.events("request")[0], expected);
    client.reply().assert_ok();
    server.send("hello");
    assert_eq!(client.take(5), b"hello");
    client.send("query").half_close();
    assert_eq!(server.rest(), "early query");
    server.send("rows").half_close();
    assert_eq!(client.rest(), "rows");
    let expected = json!({ "bytes_up": 11, "bytes_down": 9, "code": null });
    assert_fields(&gateway.event("response", 0), expected);
}

#[test]
fn a_tunnel_opens_only_by_connect_to_its_own_port() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&database(&origin));
    let replies = [
        gateway.raw().ask("CONNECT db.test:5433", "db.test:5433"),
        gateway
            .raw()
            .ask("GET https://db.test:5432/", "db.test:5432"),
    ];
    for reply in replies {
        reply.assert_refused(403, "no_rule");
    }
    origin.assert_untouched();
}

#[test]
fn a_block_ends_an_open_tunnel_and_refuses_the_next() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&database(&origin));
    let (mut client, mut server) = (gateway.tunnel("db.test:5432"), origin.accept());
    gateway.reload(&(database(&origin) + "block: [db.test]\n"));
    assert_eq!((client.rest(), server.rest()), Default::default());
    assert_eq!(gateway.event("response", 0)["code"], "blocked");
    let reply = gateway.raw().ask("CONNECT db.test:5432", "db.test:5432");
    reply.assert_refused(403, "blocked");
}

#[test]
fn a_tunnel_passes_the_address_guard() {
    let origin = RawOrigin::start();
    let host = format!("db.test:{}", origin.address.port());
    let policy = format!("version: 1\nservices:\n  db: {{ hosts: ['{host}'], tunnel: true }}\n");
    let gateway = Gateway::start(&policy);
    let reply = gateway.raw().ask(&format!("CONNECT {host}"), &host);
    reply.assert_refused(403, "private_address");
    origin.assert_untouched();
}

#[test]
fn a_silent_tunnel_is_closed_after_its_idle_timeout() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&with_timeouts(&database(&origin), "idle: 1s"));
    assert_eq!(gateway.tunnel("db.test:5432").rest(), "");
    assert_eq!(gateway.event("response", 0)["code"], "upstream_timeout");
}
