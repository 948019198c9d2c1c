//! Each side negotiates its own HTTP version, and a message's meaning survives the crossing.

use crate::support::*;

#[test]
fn a_two_way_grpc_stream_keeps_its_order_and_trailers() {
    let origin = Origin::scripted(Http::H2);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H2);
    let call = request("POST", "/chat.Chat/Talk").header("content-type", "application/grpc");
    let (up, exchange) = client.upload(call.header("te", "trailers"), None);
    let mut call = origin.next_request();
    assert_eq!(call.seen.header("te"), ["trailers"]);
    let down = call.stream(&[("content-type", "application/grpc")]);
    let mut reply = exchange.stream();
    // A whole message is passed on at once, even if it ends in letters.
    for message in ["\0\0\0\0\x05\n\x03one", "\0\0\0\0\x05\n\x03two"] {
        up.send(message);
        call.body.receive(message);
        down.send(message);
        reply.receive(message);
    }
    drop(up);
    call.body.assert_ends();
    down.trailers(&[("grpc-status", "5")]);
    reply.assert_ends();
    assert_eq!(reply.trailers["grpc-status"], "5");
}

#[test]
fn trailers_cross_between_versions() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, |mut call| {
            let body = call.stream(&[("trailer", "x-sum")]);
            body.send("data");
            body.trailers(&[("x-sum", "42")]);
        });
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let reply = gateway
            .client("a.test", client)
            .send(get("/").header("te", "trailers"));
        assert_eq!(reply.text(), "data");
        let sum = reply.trailers.get("x-sum");
        assert!(
            sum.is_some_and(|sum| sum == "42"),
            "{client:?} to {server:?}"
        );
    }
}

#[test]
fn replies_without_a_body_leave_the_connection_usable() {
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, |call| {
            let status = call.seen.target.trim_start_matches('/').parse().unwrap();
            call.reply(status, &[("content-encoding", "gzip")], "");
        });
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", client);
        for (method, status) in [("GET", 204), ("GET", 304), ("HEAD", 200), ("GET", 200)] {
            let reply = client.send(request(method, &format!("/{status}")));
            assert_eq!((reply.status, reply.text()), (status, String::new()));
        }
    }
}

#[test]
fn a_get_with_a_body_of_unknown_length_does_not_lose_it() {
    let origin = Origin::start(Http::H1, |mut call| {
        let body = call.body.rest();
        call.reply(200, &[], body);
    });
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut client = gateway.client("a.test", Http::H2);
    let (body, exchange) = client.upload(get("/search"), None);
    body.send("{query}");
    drop(body);
    assert_eq!(exchange.reply().assert_ok().text(), "{query}");
}

#[test]
fn expect_continue_is_answered_only_for_an_allowed_request() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "allow: [PUT /ok]"));
    let rest = "HTTP/1.1\r\nHost: a.test\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    let mut raw = gateway.raw_tls("a.test");
    assert_eq!(raw.send(format!("PUT /ok {rest}")).reply().status, 100);
    raw.send("data").reply().assert_ok();
    let reply = raw.send(format!("PUT /no {rest}")).reply();
    reply.assert_refused(403, "no_rule");
}

#[test]
fn an_old_origin_that_ends_its_reply_by_closing_is_understood() {
    let origin = RawOrigin::start();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    for http in [Http::H1, Http::H2] {
        let mut client = gateway.client("a.test", http);
        let exchange = client.start(get("/"));
        let (mut raw, _) = origin.accept_request();
        raw.send("HTTP/1.0 200 OK\r\nConnection: x-hop\r\nX-Hop: 1\r\n\r\nall of it");
        raw.half_close();
        let reply = exchange.reply();
        assert_eq!(reply.assert_ok().text(), "all of it");
        assert!(reply.header("x-hop").is_empty());
    }
}

#[test]
fn many_streams_on_one_connection_each_get_their_own_reply() {
    for server in [Http::H1, Http::H2] {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", Http::H2);
        let paths: Vec<_> = (0..30).map(|n| format!("/{n}")).collect();
        let exchanges: Vec<_> = paths.iter().map(|path| client.start(get(path))).collect();
        let calls: Vec<_> = paths.iter().map(|_| origin.next_request()).collect();
        for call in calls.into_iter().rev() {
            let target = call.seen.target.clone();
            call.reply(200, &[], target);
        }
        let replies: Vec<_> = exchanges.into_iter().map(|e| e.reply().text()).collect();
        assert_eq!(replies, paths);
    }
}
