//! Minted secrets: made when needed, kept fresh, masked and revoked. This file holds what the
//! topics share.

mod derived;
mod dynamic;
mod engine;
mod sources;

use serde_json::Value;

use crate::support::*;

const ROLES: &str = "roles:\n  agent: { services: [api], params: [team] }\n";

/// Answers with the Authorization header that it got.
fn echo() -> Origin {
    Origin::start(Http::H1, |call| {
        let got = call.seen.header("authorization").join(", ");
        call.reply(200, &[], got);
    })
}

/// The token on the last request.
fn sent(origin: &Origin) -> String {
    origin.last().header("authorization")[0].replace("Bearer ", "")
}

/// A policy whose service has the secret `source`, which may be made from `base`.
fn policy(source: &str, origin: &Origin) -> String {
    let policy = api_with_source(source, origin.address, ALLOW_ALL);
    policy.replace("secrets:\n", "secrets:\n  base: { env: API_KEY }\n")
}

#[track_caller]
fn sandbox(gateway: &Gateway, args: &str) -> String {
    let args = format!("sandbox {args} --admin {}", gateway.admin);
    gateway.setup.run(&args).assert_exit(0).stdout
}

/// The token of a new sandbox.
#[track_caller]
fn create(gateway: &Gateway, flags: &str) -> String {
    let created = sandbox(gateway, &format!("create --role agent --json {flags}"));
    let created: Value = serde_json::from_str(&created).unwrap();
    created["token"].as_str().unwrap().into()
}

#[track_caller]
fn get_as(gateway: &Gateway, token: &str) -> Reply {
    let (mut raw, login) = (gateway.raw(), base64(&format!("agent:{token}")));
    raw.send(format!(
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\nProxy-Authorization: Basic {login}\r\n\r\n"
    ));
    raw.reply().assert_ok();
    let mut raw = raw.tls(gateway.trust(), "a.test").unwrap();
    raw.ask("GET /", "a.test")
}

/// Waits for a `lease` record of the secret `key`.
#[track_caller]
fn lease_event(gateway: &Gateway, action: &str) -> Value {
    let find = || {
        let mut events = gateway.events("lease").into_iter();
        events.find(|event| event["secret"] == "key" && event["action"] == action)
    };
    wait_until(&format!("a lease is `{action}`"), || find().is_some());
    find().unwrap()
}
