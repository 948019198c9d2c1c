//! Rules that read the body or the sandbox's past: what was judged is what is sent.

use crate::support::*;

const PUSH: &str = "application/x-git-receive-pack-request";

fn echo() -> Origin {
    Origin::start(Http::H1, |mut call| {
        let body = call.body.rest();
        call.reply(200, &[], body);
    })
}

fn send(gateway: &Gateway, path: &str, media_type: &str, body: &str) -> Reply {
    let request = post(path, body).header("content-type", media_type);
    gateway.client("a.test", Http::H1).send(request)
}

fn send_json(gateway: &Gateway, path: &str, body: &str) -> Reply {
    send(gateway, path, "application/json", body)
}

/// Creates the ref, which needs no proof from the pack.
fn commands(name: &str) -> String {
    let line = format!(
        "{} {} {name}\0report-status",
        "0".repeat(40),
        "2".repeat(40)
    );
    format!("{:04x}{line}0000", line.len() + 4)
}

#[test]
fn a_judged_body_arrives_unchanged_and_an_unreadable_one_never_falls_through() {
    let origin = echo();
    let rules = "max_body: 1KiB
allow: [POST /**]
deny: { request: POST /pay, json: { /amount: { min: 100 } } }";
    let gateway = Gateway::start(&api(origin.address, rules));
    let small = "{ \"amount\" : 9.90e0,\n\"note\":\"\\u00e9\" }";
    assert_eq!(send_json(&gateway, "/pay", small).assert_ok().text(), small);
    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);

    let large = format!(r#"{{"amount":1,"note":"{}"}}"#, "x".repeat(2000));
    for (body, status, code) in [
        (r#"{"amount":100}"#, 403, "denied"),
        (r#"{"amount":1,"amount":100}"#, 400, "unreadable_body"),
        ("amount=100", 400, "unreadable_body"),
        (&large, 413, "too_large"),
    ] {
        send_json(&gateway, "/pay", body).assert_refused(status, code);
    }
    // No rule reads this path, so it has no limit.
    send_json(&gateway, "/other", &large).assert_ok();
    assert_eq!(origin.targets(), ["/pay", "/other"]);
}

#[test]
fn a_push_is_judged_by_its_commands_while_its_pack_streams() {
    let origin = Origin::scripted(Http::H1);
    let rules =
        "max_body: 1KiB\nallow: { request: ANY /r.git/**, git: { push: refs/heads/agent/** } }";
    let gateway = Gateway::start(&api(origin.address, rules));
    let path = "/r.git/git-receive-pack";
    let reply = send(&gateway, path, PUSH, &commands("refs/heads/main"));
    assert_has(&reply.text(), "pushing to `refs/heads/main`");
    assert_eq!(origin.connections(), 0);

    let mut client = gateway.client("a.test", Http::H1);
    let head = request("POST", path).header("content-type", PUSH);
    let (writer, exchange) = client.upload(head, None);
    let start = commands("refs/heads/agent/fix") + "PACK";
    writer.send(&start);
    let mut call = origin.next_request();
    call.body.receive(&start);
    writer.send("x".repeat(4096));
    drop(writer);
    assert_eq!(call.body.rest().len(), 4096);
    call.ok();
    exchange.reply().assert_ok();
}

#[test]
fn a_mutation_or_an_unlisted_tool_never_reaches_the_origin() {
    let origin = echo();
    let rules = "allow:
  - { request: POST /graphql, graphql: { operation: query } }
  - { request: POST /mcp, mcp: { tools: search } }";
    let gateway = Gateway::start(&api(origin.address, rules));
    send_json(&gateway, "/graphql", r#"{"query":"{ viewer }"}"#).assert_ok();
    let reply = send_json(&gateway, "/graphql", r#"{"query":"mutation { drop }"}"#);
    assert_has(
        &reply.assert_refused(403, "no_rule").text(),
        "mutation of `drop`",
    );
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"search"}}"#;
    assert_eq!(send_json(&gateway, "/mcp", call).assert_ok().text(), call);
    let reply = send_json(&gateway, "/mcp", &call.replace("search", "drop"));
    assert_has(&reply.text(), "the tool `drop`");
    assert_eq!(origin.targets(), ["/graphql", "/mcp"]);
}

#[test]
fn after_holds_from_the_first_reply_and_across_a_restart() {
    let origin = Origin::ok();
    let rules = "allow: [GET /**]\ndeny: { request: ANY /**, after: billing }";
    let billing = service("billing", "c.test", origin.address, "allow: [GET /**]");
    let mut gateway = Gateway::start(&(api(origin.address, rules) + &billing));
    gateway.get("/before").assert_ok();
    let reply = gateway.client("c.test", Http::H1).send(get("/invoice"));
    reply.assert_ok();
    gateway.get("/after").assert_refused(403, "denied");
    gateway.restart();
    gateway.get("/after").assert_refused(403, "denied");
    assert_eq!(origin.targets(), ["/before", "/invoice"]);
}

#[test]
fn a_list_or_an_override_does_not_bypass_a_deny() {
    let origin = echo();
    let rules = "allow: [GET|POST /**]\ndeny: [{ request: POST /**, json: { /to/name: prod } }, DELETE /**]";
    let gateway = Gateway::start(&api(origin.address, rules));
    for body in [r#"{"to":[{"name":"prod"}]}"#, r#"{"_method":"DELETE"}"#] {
        send_json(&gateway, "/x", body).assert_refused(400, "unreadable_body");
    }
    gateway
        .get("/x?$httpMethod=DELETE")
        .assert_refused(403, "denied");
    assert_eq!(origin.connections(), 0);
}

#[test]
fn listening_to_an_mcp_resource_needs_its_rule() {
    let origin = Origin::ok();
    let rules = "allow: { request: POST /mcp, mcp: { resources: ['file:///public/*'] } }";
    let gateway = Gateway::start(&api(origin.address, rules));
    let listen = |uris: &[&str]| {
        let params = serde_json::json!({ "notifications": { "resourceSubscriptions": uris } });
        let call = format!(r#"{{"id":1,"method":"subscriptions/listen","params":{params}}}"#);
        send_json(&gateway, "/mcp", &call).text()
    };
    listen(&[]);
    listen(&["file:///public/a"]);
    assert_has(
        &listen(&["file:///public/a", "file:///private/b"]),
        "reading this resource",
    );
    assert_eq!(origin.seen().len(), 2);
}
