//! Start, overload and drain.

use crate::support::*;

#[test]
fn a_request_works_the_moment_the_gateway_is_ready() {
    let (origin, vault) = (Origin::ok(), Vault::start(SECRET));
    let source = "{ vault: { path: secret/llm, field: key } }";
    let setup = Setup::new(&api_with_source(source, origin.address, ALLOW_ALL));
    let gateway = vault.serve(setup).start();
    wait_until("it is ready", || gateway.admin_get("/readyz").status == 200);
    gateway.get("/").assert_ok();
    gateway.admin_get("/healthz").assert_ok();
}

#[test]
fn a_drain_finishes_streams_and_does_not_wait_for_idle_connections() {
    for http in [Http::H1, Http::H2] {
        let origin = Origin::scripted(Http::H1);
        let setup = Setup::new(&api(origin.address, ALLOW_ALL));
        let mut gateway = setup.flags("--drain-timeout 1h").start();
        let _idle = (
            gateway.raw(),
            gateway.tunnel("a.test:443"),
            gateway.client("a.test", http),
        );
        let mut client = gateway.client("a.test", http);
        let exchange = client.start(get("/"));
        let (events, mut reply) = (origin.next_request().stream(&[]), exchange.stream());

        gateway.begin_drain();
        events.send("the rest\n");
        drop(events);
        reply.receive("the rest\n");
        reply.assert_ends();
        assert_eq!(gateway.exit_status(), Some(0));
        assert!(gateway.event("response", 0)["code"].is_null());
    }
}

#[test]
fn a_drain_aborts_what_outlasts_its_deadline_and_records_it() {
    let origin = Origin::scripted(Http::H1);
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let mut gateway = setup.flags("--drain-timeout 1s").start();
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/"));
    let (_events, mut reply) = (origin.next_request().stream(&[]), exchange.stream());
    gateway.stop();
    reply.assert_breaks();
    assert_eq!(gateway.events("response").len(), 1);
    assert_eq!(gateway.audit().last().unwrap()["reason"], "stop");
}

#[test]
fn listening_beyond_loopback_needs_allow_anonymous() {
    let refused = Setup::new("version: 1\n").run("serve --listen 0.0.0.0:0");
    assert_has(&refused.assert_exit(2).stderr, "--allow-anonymous");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = RawOrigin::start();
    let refused = Setup::new("version: 1\n").run(&format!("serve --listen {}", taken.address));
    assert_has(&refused.assert_exit(2).stderr, &taken.address.to_string());
}

#[test]
fn connections_past_the_cap_are_told_so_until_others_close() {
    let origin = Origin::ok();
    let setup = Setup::new(&api(origin.address, ALLOW_ALL));
    let gateway = setup.flags("--max-connections 4").start();
    let held = [(); 4].map(|()| gateway.raw_tls("a.test"));
    assert_eq!(gateway.metric("keystile_connections", &[]), 4);
    let reply = gateway.raw().ask("CONNECT a.test:443", "a.test:443");
    reply.assert_refused(503, "overloaded");
    drop(held);
    wait_until("all are closed", || {
        gateway.metric("keystile_connections", &[]) == 0
    });
    gateway.get("/").assert_ok();
}

#[test]
#[cfg(target_os = "linux")]
fn running_out_of_descriptors_is_survived_and_leaks_none() {
    let origin = Origin::ok();
    let gateway = Setup::new(&api(origin.address, ALLOW_ALL))
        .descriptors(256)
        .start();
    let at_rest = gateway.open_descriptors();
    // In waves, to stay within this process's own limit and the listener's backlog.
    for _ in 0..3 {
        let wave: Vec<_> = (0..334)
            .map(|n| {
                let mut raw = gateway.raw();
                raw.send("CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n\r\n");
                if n % 10 == 0 {
                    raw.half_close();
                }
                raw
            })
            .collect();
        wait_until("the gateway is crowded", || {
            gateway.open_descriptors() > at_rest + 50
        });
        drop(wave);
        wait_until("every descriptor is back", || {
            gateway.open_descriptors() <= at_rest
        });
    }
    wait_until("connections are accepted again", || {
        gateway.raw().ask("CONNECT a.test:443", "a.test:443").status == 200
    });
    gateway.get("/").assert_ok();
}
