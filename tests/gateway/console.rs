//! The console's files, and the routes that feed it.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "allow: [GET /**]\ndeny: [{ name: no-admin, request: GET /admin }]";

fn call(gateway: &Gateway, method_and_path: &str, body: &str) -> (u16, Value) {
    let token = gateway.setup.read("state/admin-token");
    let mut raw = RawConnection::connect(gateway.admin);
    raw.send(format!(
        "{method_and_path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        token.trim(),
        body.len()
    ));
    let reply = raw.reply();
    assert_lacks(&reply.text(), SECRET_CORE);
    (reply.status, serde_json::from_slice(&reply.body).unwrap())
}

#[test]
fn the_page_is_locked_down_and_only_a_bearer_token_gets_data() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let token = gateway.setup.read("state/admin-token");
    let token = token.trim();
    assert_has(
        &gateway.stderr(),
        &format!("http://{}/console/", gateway.admin),
    );
    assert_lacks(&gateway.stderr(), token);

    assert_eq!(gateway.admin_get("/").header("location"), ["console/"]);
    let page = gateway.admin_get("/console/");
    let policy = page.assert_ok().header("content-security-policy").concat();
    assert_has(&policy, "default-src 'none'");
    assert_has(&policy, "frame-ancestors 'none'");
    assert_lacks(&policy, "unsafe");
    assert!(page.header("set-cookie").is_empty());

    // All that a browser would attach for another site.
    let basic = base64(&format!("admin:{token}"));
    for line in [
        "GET /v1/traffic",
        "PUT /v1/blocks/a.test",
        "OPTIONS /v1/traffic",
    ] {
        let mut raw = RawConnection::connect(gateway.admin);
        raw.send(format!(
            "{line} HTTP/1.1\r\nHost: b.test\r\nOrigin: http://b.test\r\n\
             Cookie: keystile-token={token}\r\nAuthorization: Basic {basic}\r\n\r\n"
        ));
        let reply = raw.reply();
        assert!(matches!(reply.status, 401 | 405), "{line}");
        assert!(reply.header("access-control-allow-origin").is_empty());
    }
}

#[test]
fn traffic_is_given_once_and_counted() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let since = |cursor: &Value| call(&gateway, &format!("GET /v1/traffic?after={cursor}"), "").1;
    let paths = |reply: &Value| -> Vec<Value> {
        let records = reply["items"].as_array().unwrap().iter();
        records.filter_map(|one| one.get("path").cloned()).collect()
    };
    gateway.get("/one").assert_ok();
    let first = since(&json!(0));
    assert_eq!(paths(&first), ["/one"]);

    gateway.get("/admin").assert_refused(403, "denied");
    gateway.get("/two").assert_ok();
    assert_eq!(paths(&since(&first["next"])), ["/admin", "/two"]);
    assert_eq!(paths(&since(&json!(u64::MAX))).len(), 3);
    assert_eq!(call(&gateway, "GET /v1/traffic?after=x", "").0, 400);

    let (_, summary) = call(&gateway, "GET /v1/traffic/summary", "");
    let total = |key: &str| -> u64 {
        let counts = summary[key].as_array().unwrap().iter();
        counts.map(|count| count.as_u64().unwrap()).sum()
    };
    assert_eq!((total("allowed"), total("refused")), (2, 1));
    assert_eq!(
        summary["refused_hosts"],
        json!([{ "host": "a.test", "count": 1 }])
    );
    let (_, secrets) = call(&gateway, "GET /v1/secrets", "");
    let state = json!({ "name": "key", "leases": 1, "failing": 0, "uses": 2 });
    assert_fields(&secrets["items"][0], state);
}

#[test]
fn explain_follows_the_rules_and_the_blocks_in_force() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, RULES));
    let explain = |url: &str, role: Option<&str>| {
        let question = json!({ "method": "GET", "url": url, "role": role });
        call(&gateway, "POST /v1/explain", &question.to_string())
    };
    let allowed = json!({ "verdict": "allow", "service": "api", "secret": "key" });
    assert_fields(&explain("https://a.test/x", None).1, allowed);
    let denied = json!({ "verdict": "deny", "rule": "api.no-admin", "status": 403 });
    assert_fields(&explain("https://a.test/admin", None).1, denied);
    assert_eq!(explain("no URL", None).0, 400);
    assert_eq!(explain("https://a.test/x", Some("nobody")).0, 400);

    assert_eq!(call(&gateway, "PUT /v1/blocks/a.test", "").0, 200);
    assert_eq!(explain("https://a.test/x", None).1["verdict"], "deny");
    assert!(gateway.events("request").is_empty());
}
