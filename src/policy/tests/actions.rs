//! Verdicts of rules on a request's body.

use super::*;

fn need(policy: &Policy, method: &str, path: &str) -> Option<BodyNeed> {
    let headers = HeaderMap::new();
    let target = Target::from_url(method, &format!("https://a.test{path}"), &headers).unwrap();
    policy.needs_body(Caller::anonymous(), &target, &headers)
}

#[test]
fn only_a_rule_that_matches_the_head_asks_for_the_body() {
    let policy = service(
        "max_body: 16, allow: [POST /**, { request: ANY /r.git/**, git: { push: '**' } }],
         deny: { request: POST /pay, json: { /a: 1 } }",
    );
    assert_eq!(need(&policy, "POST", "/x"), None);
    assert_eq!(need(&policy, "POST", "/r.git/git-upload-pack"), None);
    let [pay, push] = ["/Pay/", "/r.git/git-receive-pack"].map(|path| need(&policy, "POST", path));
    assert_eq!(pay, Some(BodyNeed::Whole { max: 16 }));
    assert_eq!(push, Some(BodyNeed::GitCommands { max: 16 }));
    assert_verdicts(&policy, r#"POST /pay << {"a":2,"bcdefgh":3} => too_large"#);
    let headers = HeaderMap::new();
    let target = Target::from_url("POST", "https://a.test/pay", &headers).unwrap();
    let without_body = policy.judge(Caller::anonymous(), &target, &headers, None);
    assert!(without_body.is_err());
}

#[test]
fn json_doubt_never_satisfies_allow() {
    let policy = service(
        "allow: { request: POST /, json: { /n: { min: 1, max: 5000 }, /c: [usd, 'e*', no] , /live: false } }",
    );
    let table = r#"
        POST / << {"n":5e3,"c":"usd","live":false} => a.allow[0]
        POST / << {"n":1,"c":"eur","live":false} => a.allow[0]
        POST / << {"n":1,"c":"no","live":false} => a.allow[0]
        POST / << {"n":5000.0000000000000001,"c":"usd","live":false} => no_rule
        POST / << {"n":0,"c":"usd","live":false} => no_rule
        POST / << {"n":"1","c":"usd","live":false} => no_rule
        POST / << {"n":1,"c":["usd"],"live":false} => no_rule
        POST / << {"n":1,"c":"USD","live":false} => no_rule
        POST / << {"n":1,"c":"usd","live":"false"} => no_rule
        POST / << {"c":"usd","live":false} => no_rule
        POST / => no_rule"#;
    assert_verdicts(&policy, table);
}

#[test]
fn json_doubt_satisfies_deny_and_never_falls_through() {
    let policy = service(
        "allow: [POST /**, { request: POST /u, json: { /a: 1 } }],
         deny: [{ request: POST /n, json: { /n: { min: 100 } } }, { request: POST /r, json: { /role: admin } },
                { request: POST /u, query: { x: y } }]",
    );
    let table = r#"
        POST /n << {"n":99} => a.allow[0]
        POST /n << {"n":100} => denied
        POST /n << {"n":"1"} => denied
        POST /n << {} => denied
        POST /n << [{"n":1},{"n":2}] => denied
        POST /n << [{"n":1},{"n":100}] => denied
        POST /n << [] => denied
        POST /r << [{"role":"user"},7] => a.allow[0]
        POST /r << [[{"role":"admin"}]] => denied
        POST /r << [{"op":"add","path":"/role","value":"admin"}] => unreadable_body
        POST /r << {} => a.allow[0]
        POST /r << {"role":"user"} => a.allow[0]
        POST /r << {"role":"Admin "} => denied
        POST /r << {"role":["admin"]} => denied
        POST /r << {"Role":"admin"} => unreadable_body
        POST /r?role=admin << {} => unreadable_body
        POST /r << role=admin => unreadable_body
        POST /u << {"a":1,"a":2} => unreadable_body
        POST /u?x=y << { => denied"#;
    assert_verdicts(&policy, table);
}

#[test]
fn unless_reads_forms_and_a_path_may_take_either_type() {
    let policy = service(
        "allow: POST /refunds,
         ask: { request: POST /refunds, unless: [{ form: { amount: { max: 5000 } } }, { json: { /amount: { max: 10 } } }] }",
    );
    let table = r#"
        POST /refunds << amount=5000 => a.allow[0]
        POST /refunds << amount=5001 => ask a.ask[0]
        POST /refunds << amount=0x1 => ask a.ask[0]
        POST /refunds << charge=1 => ask a.ask[0]
        POST /refunds << {"amount":10} => a.allow[0]
        POST /refunds << {"amount":11} => ask a.ask[0]
        POST /refunds << amount=1&amount=9999 => unreadable_body
        POST /refunds?amount=9999 << amount=1 => unreadable_body"#;
    assert_verdicts(&policy, table);
}

#[test]
fn each_ref_of_a_push_is_judged() {
    let policy = service(
        "allow: [{ request: ANY /r.git/**, git: { fetch: true, push: refs/heads/agent/** } },
                 { request: ANY /r.git/**, git: { push: refs/tags/*, delete: true } }],
         ask: { request: ANY /r.git/**, git: { push: refs/heads/main } },
         deny: { request: ANY /**, git: { push: refs/heads/agent/frozen } }",
    );
    let table = r#"
        GET /r.git/info/refs?service=git-upload-pack => a.allow[0]
        GET /r.git/info/refs?service=git-receive-pack => a.allow[0]
        POST /r.git/git-upload-pack | content-type: application/x-git-upload-pack-request => a.allow[0]
        POST /r.git/files/git-upload-pack?content=x => unreadable_body
        PUSH 0000 => a.allow[0]
        PUSH push refs/heads/agent/a/b, push refs/tags/v1 => a.allow[0]
        PUSH push refs/tags/a/b => no_rule
        PUSH delete refs/tags/v1 => a.allow[1]
        PUSH delete refs/heads/agent/a => no_rule
        PUSH push refs/heads/agent/a, push refs/heads/main => ask a.ask[0]
        PUSH push refs/heads/main, push refs/heads/dev => no_rule
        PUSH delete refs/heads/main => no_rule
        PUSH push refs/heads/dev, push refs/heads/agent/Frozen => denied
        PUSH 00zz => unreadable_body
        POST /r.git/info/lfs/objects/batch << {"operation":"upload"} => a.allow[0]
        GET /r.git/settings => no_rule
        PUT /r.git/refs/heads/agent/a => denied
        GET /r.git/git-receive-pack?_method=POST => bad_request"#;
    let push = "POST /r.git/git-receive-pack <<";
    assert_verdicts(&policy, &table.replace("PUSH", push));
    let why = decide(&policy, &format!("{push} push refs/heads/dev")).unwrap_err();
    let words = "pushing to `refs/heads/dev`. It allows pushes to `refs/heads/agent/**`";
    assert!(why.to_string().contains(words), "{why}");
}

#[test]
fn fetch_is_apart_from_push_and_an_ask_rule_lets_the_client_get_to_it() {
    let fetch = "allow: { request: ANY /r/**, git: { fetch: true } }";
    let table = r#"
        POST /r/info/lfs/objects/batch << {"operation":"download"} => a.allow[0]
        POST /r/info/lfs/objects/batch << {"operation":"upload"} => no_rule"#;
    assert_verdicts(&service(fetch), table);
    let refs = "GET /r/info/refs?service=git-receive-pack";
    assert_verdicts(&service(fetch), &format!("{refs} => no_rule"));
    let ask = "ask: { request: ANY /r/**, git: { push: '**' } }";
    let asking = service(&format!("{fetch}, {ask}"));
    assert_verdicts(&asking, &format!("{refs} => a.ask[0]"));
    let push = "POST /r/git-receive-pack << push refs/heads/a";
    assert_verdicts(&asking, &format!("{push} => ask a.ask[0]"));
}

const MCP: &str = "
    allow: { request: GET|POST /mcp, mcp: { tools: [search_*, get], arguments: { owner: acme }, resources: 'doc://pub/*' } },
    ask: [{ request: POST /mcp, mcp: { tools: create } }, { request: POST /mcp, mcp: { tools: close } }],
    deny: [{ request: POST /mcp, mcp: { tools: search_keys } },
           { request: POST /mcp, mcp: { tools: get, arguments: { /ref/name: payroll } } }]";

#[test]
fn each_mcp_message_is_judged() {
    let policy = service(MCP);
    let message =
        |method: &str, params: &str| format!(r#"{{"id":1,"method":"{method}","params":{params}}}"#);
    let call = |name, more| {
        let params = format!(r#"{{"name":"{name}","arguments":{{"owner":"acme"{more}}}}}"#);
        message("tools/call", &params)
    };
    let batch = |first, second| format!("[{},{}]", call(first, ""), call(second, ""));
    let read = |uri| message("resources/read", &format!(r#"{{"uri":"{uri}"}}"#));
    for (body, verdict) in [
        (message("initialize", "{}"), "a.allow[0]"),
        (call("search_code", ""), "a.allow[0]"),
        (call("get", "").replace("acme", "other"), "no_rule"),
        (call("get", r#","ref":{"name":"payroll"}"#), "denied"),
        (call("search_keys", ""), "denied"),
        (call("drop", ""), "no_rule"),
        (call("create", ""), "ask a.ask[0]"),
        (batch("get", "create"), "ask a.ask[0]"),
        (batch("create", "drop"), "no_rule"),
        (batch("create", "close"), "no_rule"),
        (read("doc://pub/a/b"), "a.allow[0]"),
        (read("doc://hr/a"), "no_rule"),
        (message("prompts/get", r#"{"name":"get"}"#), "no_rule"),
        (message("Tools/Call", "{}"), "denied"),
    ] {
        assert_verdicts(&policy, &format!("POST /mcp << {body} => {verdict}"));
    }
}

#[test]
fn only_tools_that_may_be_called_are_listed() {
    let list = r#"POST /mcp << {"id":1,"method":"tools/list"}"#;
    let listed = |policy: &Policy, request| {
        let permit = decide(policy, request).unwrap();
        let tools = ["search_code", "search_keys", "get", "create", "drop"].into_iter();
        let shown = tools.filter(|name| permit.tool_filter().unwrap().may_list(name));
        shown.collect::<Vec<_>>().join(" ")
    };
    let policy = service(MCP);
    assert_eq!(listed(&policy, list), "search_code get create");
    assert_eq!(listed(&policy, "GET /mcp"), "search_code get create");
    let ping = decide(&policy, r#"POST /mcp << {"id":1,"method":"ping"}"#).unwrap();
    assert!(ping.tool_filter().is_none());
    let inverse =
        service("allow: ANY /mcp, deny: { request: ANY /mcp, unless: { mcp: { tools: get } } }");
    assert_eq!(listed(&inverse, list), "get");
    assert_eq!(listed(&inverse, "GET /mcp"), "get");
    let open = service("allow: ANY /mcp, deny: { request: ANY /mcp, mcp: { tools: 'search_*' } }");
    assert_eq!(listed(&open, list), "get create drop");
    assert_eq!(listed(&open, "GET /mcp"), "get create drop");
}

#[test]
fn each_root_field_is_judged() {
    let policy = service(
        "allow: [{ request: GET|POST /g, graphql: { operation: query } },
                 { request: POST /g, graphql: { operation: mutation, fields: comment, arguments: { /input/repo: app } } },
                 { request: POST /g, graphql: { persisted: 'sha256:abc' } }],
         deny: { request: ANY /g, graphql: { fields: payroll } }",
    );
    let table = r#"
        POST /g << {"query":"{ viewer { id } }"} => a.allow[0]
        GET /g?query=%7Bviewer%7D => a.allow[0]
        POST /g << {"query":"{ a: payroll }"} => denied
        POST /g << [{"query":"{ a }"},{"query":"mutation { drop }"}] => no_rule
        POST /g << {"query":"mutation($i: I) { __typename comment(input: $i) }","variables":{"i":{"repo":"app"}}} => a.allow[1]
        POST /g << {"query":"mutation { comment(input: {repo: \"web\"}) }"} => no_rule
        POST /g << {"query":"mutation { comment(input: {repo: \"app\"}) drop }"} => no_rule
        POST /g << {"documentId":"sha256:abc"} => a.allow[2]
        POST /g << {"documentId":"sha256:def"} => unreadable_body"#;
    assert_verdicts(&policy, table);
}

#[test]
fn parameters_reach_into_bodies() {
    let policy = policy(
        "services: { a: { hosts: a.test, allow: [{ request: POST /, json: { /repo: '${p}' } },
           { request: POST /r/**, git: { push: 'refs/heads/${p}/**' } }] } }
roles: { r: { services: a, params: p } }",
    );
    let table = r#"
        r p=app > POST / << {"repo":"app"} => a.allow[0]
        r p=web > POST / << {"repo":"app"} => no_rule
        r p=app > POST /r/git-receive-pack << push refs/heads/app/x => a.allow[1]
        r p=web > POST /r/git-receive-pack << push refs/heads/app/x => no_rule"#;
    assert_verdicts(&policy, table);
}

#[test]
fn after_waits_for_a_mark() {
    let policy = policy(
        "services:
           a: { hosts: a.test, allow: ANY /x, deny: { request: POST /**, after: [crm, billing] } }
           billing: { hosts: b.test, allow: GET /** }
           crm: { hosts: 'c.test:22', tunnel: true }",
    );
    let table = "
        POST /x => a.allow[0]
        r +billing > POST /x => denied
        r +billing > GET /x => a.allow[0]";
    assert_verdicts(&policy, table);
    let mark = |request| decide(&policy, request).unwrap().marks().next().cloned();
    assert_eq!(mark("GET https://b.test/"), Some("billing".into()));
    assert_eq!(mark("GET /x"), None);
    let admission = policy.admit(Caller::anonymous(), &Host::parse("c.test").unwrap(), 22);
    assert!(matches!(admission, ConnectDecision::Tunnel(permit) if permit.marks().count() == 1));
    assert!(policy.uses_marks() && !service("allow: GET /").uses_marks());
}
