//! Every refusal says who refused and why, in a form that the caller can read.

use serde_json::json;

use crate::support::*;

const RULES: &str = "allow: [ANY /ok/**]
deny:
  - { name: no-payroll, request: ANY /payroll/**, message: Ask the platform team. }";

#[test]
fn a_refusal_names_its_code_rule_and_audit_record() {
    let gateway = Gateway::start(&api(Origin::ok().address, RULES));
    for (index, http) in [Http::H1, Http::H2].into_iter().enumerate() {
        let reply = gateway.client("a.test", http).send(get("/payroll/x"));
        reply.assert_refused(403, "denied");
        assert_eq!(reply.header("content-type"), ["application/json"]);
        let proxy_status = reply.header("proxy-status");
        assert_eq!(proxy_status, ["keystile; error=http_request_denied"]);

        let (error, id) = (reply.error(), gateway.event("request", index)["id"].take());
        assert!(id.is_string());
        let expected = json!({ "code": "denied", "rule": "api.no-payroll", "request_id": id });
        assert_fields(&error, expected);
        for words in ["gateway refused", "Ask the platform team", "will not help"] {
            assert_has(error["message"].as_str().unwrap(), words);
        }
    }
}

#[test]
fn an_unlisted_host_is_refused_inside_the_tunnel_on_web_ports_only() {
    let gateway = Gateway::start("version: 1\n");
    let replies = [
        gateway.client("b.test", Http::H1).send(get("/")),
        gateway.tunnel("b.test:80").ask("GET /", "b.test"),
        gateway.raw().ask("CONNECT b.test:22", "b.test:22"),
    ];
    for reply in replies {
        let error = reply.assert_refused(403, "no_rule").error();
        assert_has(error["message"].as_str().unwrap(), "b.test");
    }
}

#[test]
fn a_connection_outlives_a_refusal() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    for http in [Http::H1, Http::H2] {
        let mut client = gateway.client("a.test", http);
        client.send(get("/no")).assert_refused(403, "no_rule");
        let reply = client.send(request("HEAD", "/no"));
        assert_eq!(reply.assert_refused(403, "no_rule").text(), "");
        client.send(get("/ok")).assert_ok();
    }
}

#[test]
fn a_client_that_uploads_before_it_reads_still_learns_why() {
    let gateway = Gateway::start(&api(Origin::ok().address, RULES));
    let mut raw = gateway.raw_tls("a.test");
    let length = 8 * MIB;
    raw.send(format!(
        "POST /payroll HTTP/1.1\r\nHost: a.test\r\nContent-Length: {length}\r\n\r\n"
    ));
    // Such a client gives up on a failed write, without looking for a response.
    raw.try_send(&vec![b'x'; length]).unwrap();
    raw.reply().assert_refused(403, "denied");
}

#[test]
fn a_grpc_caller_is_refused_in_grpc() {
    let gateway = Gateway::start(&api(Origin::ok().address, RULES));
    let call = post("/payroll/Get", "\0\0\0\0\0").header("content-type", "application/grpc+proto");
    let reply = gateway
        .client("a.test", Http::H2)
        .send(call.header("te", "trailers"));
    reply.assert_refused(200, "denied");
    assert_has(reply.header("content-type")[0], "application/grpc");
    assert_eq!(reply.header("grpc-status"), ["7"]);
    assert_has(reply.header("grpc-message")[0], "platform");
    assert_eq!(reply.text(), "");
}

#[test]
fn a_git_caller_is_refused_in_plain_text_which_git_prints() {
    let gateway = Gateway::start(&api(Origin::ok().address, RULES));
    let call = get("/payroll/x.git/info/refs?service=git-upload-pack");
    let call = call.header("user-agent", "git/2.47.0");
    let reply = gateway.client("a.test", Http::H1).send(call);
    assert_eq!(reply.header("keystile-refusal"), ["denied"]);
    assert_lacks(reply.header("content-type")[0], "json");
    assert_has(&reply.text(), "Ask the platform team");
}

#[test]
fn an_origin_cannot_forge_a_refusal() {
    let origin = Origin::start(Http::H2, |mut call| {
        let forged = [("keystile-refusal", "denied"), ("x-real", "1")];
        call.stream(&forged).trailers(&forged);
    });
    let policy =
        api(origin.address, ALLOW_ALL) + &service("open", "c.test", origin.address, ALLOW_ALL);
    let gateway = Gateway::start(&policy);
    for host in ["a.test", "c.test"] {
        let reply = gateway
            .client(host, Http::H2)
            .send(get("/").header("te", "trailers"));
        assert_eq!(reply.assert_ok().header("x-real"), ["1"]);
        assert_eq!(reply.trailers["x-real"], "1");
        assert!(
            !reply.trailers.contains_key("keystile-refusal"),
            "{reply:?}"
        );
    }
}
