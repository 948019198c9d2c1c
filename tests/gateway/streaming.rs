//! Streams flow as they are written, at any size, and an abort on one side is one on the other.

use serde_json::json;

use crate::support::*;

#[test]
fn each_event_arrives_before_the_next_is_written() {
    for (client, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", client);
        for headers in [&[("content-type", "text/event-stream")][..], &[]] {
            let exchange = client.start(post("/v1/messages", "{}"));
            let mut call = origin.next_request();
            call.body.rest();
            let events = call.stream(headers);
            let mut reply = exchange.stream();
            for event in ["data: one\n\n", "data: sk-live-\n\n", "{\"n\":3}\n"] {
                events.send(event);
                reply.receive(event);
            }
            drop(events);
            reply.assert_ends();
        }
    }
}

#[test]
fn a_slow_reply_has_no_total_deadline() {
    let origin = Origin::scripted(Http::H1);
    let policy = with_timeouts(&api(origin.address, ALLOW_ALL), "idle: 4s");
    let gateway = Setup::new(&policy).flags("--head-timeout 3s").start();
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/"));
    let events = origin.next_request().stream(&[]);
    let mut reply = exchange.stream();
    for _ in 0..25 {
        std::thread::sleep(std::time::Duration::from_millis(200));
        events.send("tick\n");
        reply.receive("tick\n");
    }
    drop(events);
    reply.assert_ends();
}

#[test]
fn a_connection_whose_request_is_held_for_approval_is_not_idle() {
    let origin = Origin::ok();
    let policy = api(origin.address, "ask: [POST /pay]") + "approvals: { hold: 15m }\n";
    let flags = "--idle-timeout 3s --head-timeout 3s";
    let gateway = Setup::new(&policy).flags(flags).start();
    let mut clients = [Http::H1, Http::H2].map(|http| gateway.client("a.test", http));
    let [one, two] = &mut clients;
    let held = [one.start(post("/pay", "1")), two.start(post("/pay", "2"))];
    let ids = [0, 1].map(|index| gateway.event("approval", index)["approval"].clone());

    // Each is closed for being idle, and was opened after the held requests were sent.
    for _ in 0..2 {
        assert_eq!(gateway.raw_tls("a.test").rest(), "");
    }
    for id in ids {
        let approve = format!("approvals approve {}", id.as_str().unwrap());
        (gateway.setup.run_without("KEYSTILE_ADMIN", &approve)).assert_exit(0);
    }
    for exchange in held {
        exchange.reply().assert_ok();
    }
}

#[test]
fn a_client_that_leaves_cancels_the_upstream_call() {
    for (http, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));

        let mut client = gateway.client("a.test", http);
        let exchange = client.start(get("/before-the-head"));
        let call = origin.next_request();
        client.hang_up(Some(exchange));
        call.wait_for_hang_up();
        assert_fields(
            &gateway.event("response", 0),
            json!({ "code": "client_closed" }),
        );

        let mut client = gateway.client("a.test", http);
        let exchange = client.start(get("/mid-body"));
        let events = origin.next_request().stream(&[]);
        events.send("one\n");
        exchange.stream().receive("one\n");
        client.hang_up(None);
        events.wait_for_hang_up();
        let expected = json!({ "code": "client_closed", "status": 200, "bytes_down": 4 });
        assert_fields(&gateway.event("response", 1), expected);
    }
}

#[test]
fn an_aborted_upload_never_looks_complete_to_the_origin() {
    for (client, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", client);
        let (upload, _exchange) = client.upload(request("PUT", "/file"), None);
        upload.send("half");
        let mut call = origin.next_request();
        call.body.receive("half");
        upload.abort();
        call.body.assert_breaks();
    }
}

#[test]
fn an_early_reply_reaches_a_client_that_is_still_uploading() {
    for (client, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", client);
        let (upload, exchange) = client.upload(request("PUT", "/file"), None);
        upload.send("start");
        let mut call = origin.next_request();
        let reply = call.stream(&[]);
        reply.send("enough\n");
        exchange.stream().receive("enough\n");
    }
}

#[test]
fn a_slow_reader_of_small_events_does_not_harm_its_neighbour() {
    const EVENTS: usize = 30_000;
    const EVENT: &str = "data: {\"token\":1}\n\n";
    let origin = Origin::scripted(Http::H2);
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    let mut slow = gateway.client_with_window("a.test", Http::H2, Some(2048));
    let exchange = slow.start(get("/slow"));
    let flood = origin.next_request().stream(&[]);
    let mut unread = exchange.stream();
    let mut fast = gateway.client("a.test", Http::H2);
    let exchange = fast.start(get("/fast"));
    let ticks = origin.next_request().stream(&[]);
    let mut read = exchange.stream();

    let writer = std::thread::spawn(move || (0..EVENTS).all(|_| flood.send(EVENT)));
    // The writer either finishes or is held up by flow control; both are right.
    for _ in 0..100 {
        ticks.send("tick\n");
        read.receive("tick\n");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    assert_eq!(unread.rest().len(), EVENTS * EVENT.len());
    assert!(writer.join().unwrap() && !unread.broken);
    drop(ticks);
    read.assert_ends();
}

/// Bodies far larger than the memory that the gateway may spend on them.
#[cfg(target_os = "linux")]
mod size {
    use aws_lc_rs::digest::{Context, SHA256};

    use crate::support::*;

    const ALLOWANCE: usize = 32 * MIB;

    #[test]
    fn a_300_mib_download_arrives_intact_in_constant_memory() {
        let origin = Origin::scripted(Http::H1);
        let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
        let mut client = gateway.client("a.test", Http::H1);
        let exchange = client.start(get("/model.bin"));
        let writer = origin.next_request().stream(&[]);
        let before = gateway.peak_memory();
        transfer(300, writer, exchange.stream());
        assert!(gateway.peak_memory() < before + ALLOWANCE);
        assert_eq!(gateway.event("response", 0)["bytes_down"], 300 * MIB);
    }

    #[test]
    fn a_64_mib_upload_arrives_intact_in_constant_memory() {
        for (http, length) in [(Http::H1, None), (Http::H2, Some(64 * MIB as u64))] {
            let origin = Origin::scripted(http);
            let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
            let mut client = gateway.client("a.test", Http::H1);
            let (writer, _exchange) = client.upload(request("PUT", "/file"), length);
            let call = origin.next_request();
            assert_eq!(call.seen.header("authorization"), [bearer(SECRET)]);
            let declared = call.seen.header("content-length").pop();
            assert_eq!(declared.map(|n| n.parse().unwrap()), length);
            let before = gateway.peak_memory();
            transfer(64, writer, call.body);
            assert!(gateway.peak_memory() < before + ALLOWANCE);
        }
    }

    #[test]
    fn a_body_past_a_sandboxs_usual_quota_passes_under_a_raised_max_body() {
        const SIZE: usize = 129 * MIB;
        let origin = Origin::scripted(Http::H1);
        let rules = "max_body: 1GiB\nask: [PUT /file]";
        let gateway = Gateway::start(&api(origin.address, rules));
        let mut client = gateway.client("a.test", Http::H1);
        let (writer, exchange) = client.upload(request("PUT", "/file"), Some(SIZE as u64));
        assert!((0..SIZE / MIB).all(|_| writer.send(vec![0; MIB])));
        let id = gateway.event("approval", 0)["approval"].clone();
        let approve = format!("approvals approve {}", id.as_str().unwrap());
        (gateway.setup.run_without("KEYSTILE_ADMIN", &approve)).assert_exit(0);
        let mut call = origin.next_request();
        assert_eq!(call.body.rest().len(), SIZE);
        call.stream(&[]).send("ok");
        exchange.reply().assert_ok();
    }

    fn transfer(mebibytes: usize, writer: Writer, mut reader: Reader) {
        let sender = std::thread::spawn(move || {
            let (mut block, mut sent) = (vec![0; MIB], Context::new(&SHA256));
            fastrand::Rng::with_seed(1).fill(&mut block);
            for _ in 0..mebibytes {
                block.rotate_left(4099);
                sent.update(&block);
                assert!(writer.send(&block));
            }
            sent.finish()
        });
        let mut received = Context::new(&SHA256);
        while let Some(piece) = reader.piece() {
            received.update(&piece);
        }
        assert!(!reader.broken);
        assert_eq!(received.finish().as_ref(), sender.join().unwrap().as_ref());
    }
}
