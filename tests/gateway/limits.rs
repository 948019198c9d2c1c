//! Limits on one gateway with the embedded store. This file holds what the topics share.

mod counts;
mod models;
mod prices;

use serde_json::Value;

use crate::support::*;

/// `api` on `a.test` with these keys, for every loopback client under a role with these limits.
fn with_role(origin: &Origin, keys: &str, limits: &str) -> String {
    let api = api(origin.address, keys);
    let role = format!("services: api, identify: {{ network: 127.0.0.0/8 }}, limits: {limits}");
    format!("{api}roles:\n  agent: {{ {role} }}\n")
}

fn limited(origin: &Origin, limits: &str) -> String {
    api(origin.address, &format!("{ALLOW_ALL}\nlimits: {limits}"))
}

#[track_caller]
fn report(gateway: &Gateway, args: &str) -> Value {
    let args = format!("{args} --json --admin {}", gateway.admin);
    serde_json::from_str(&gateway.setup.run(&args).assert_exit(0).stdout).unwrap()
}

/// Kills the gateway, and starts another on its state folder.
fn crash(gateway: &mut Gateway) -> Gateway {
    gateway.signal(Signal::KILL);
    gateway.exit_status();
    beside(gateway)
}

/// Another gateway with the same policy and store.
fn beside(gateway: &Gateway) -> Gateway {
    let state = gateway.setup.path("state");
    Setup::new(&gateway.setup.read("keystile.yaml"))
        .file("state/ca.pem", &gateway.setup.read("state/ca.pem"))
        .env("KEYSTILE_STATE_DIR", state.to_str().unwrap())
        .start()
}
