//! What the policy reports about a refusal: whether a preset expects it, and which rule would allow it.

use super::*;
use crate::common::BODY_LIMIT;

/// `request` is `METHOD URL`, with any body after ` << `.
fn refused<T>(
    policy: &Policy,
    request: &str,
    ask: impl Fn(&Target, &HeaderMap, &BufferedBody, &Refusal) -> T,
) -> T {
    let refusal = decide(policy, request).expect_err(request);
    let (line, data) = request.split_once(" << ").unwrap_or((request, ""));
    let (method, url) = line.split_once(' ').unwrap();
    let dry_run = DryRun::parse(method, url, HeaderMap::new(), data.into());
    let Ok(DryRun::Request(target, headers, data)) = dry_run else {
        panic!("{request}");
    };
    let body = BufferedBody::new(&headers, &data, BODY_LIMIT);
    ask(&target, &headers, &body, &refusal)
}

#[test]
fn a_remedy_is_never_wider_than_the_rule_that_it_would_bypass() {
    let policy = service(
        "allow: [
          { request: ANY /r.git/**, git: { push: refs/heads/agent/** } },
          { request: ANY /mcp, mcp: { tools: [read] } },
          { request: POST /narrow-mcp, mcp: { tools: [read], arguments: { repo: a } } },
          { request: POST /keyless-mcp, mcp: { tools: [read] }, auth: none },
          { request: POST /graphql, graphql: { operation: query } },
          { request: POST /json, json: { /to: me } },
          { request: POST /form, form: { to: me } },
          { request: GET /query, query: { to: me } },
          { request: GET /header, headers: { to: me } },
          { request: GET /after, after: a },
          { request: GET /live, query: { to: me }, websocket: true }]",
    );
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"write"}}"#;
    let table = format!(
        r#"
        GET https://a.test/other => [None]
        GET wss://a.test/other => [Websocket]
        POST https://a.test/r.git/git-receive-pack << push refs/heads/main => [Push("refs/heads/main")]
        POST https://a.test/r.git/git-receive-pack << delete refs/heads/agent/x => [Delete("refs/heads/agent/x")]
        GET https://a.test/r.git/info/refs?service=git-upload-pack => [Fetch]
        GET https://b.test/r.git/info/refs?service=git-upload-pack => [Fetch]
        GET https://a.test/s.git/info/refs?service=git-receive-pack => []
        POST https://a.test/s.git/git-receive-pack << push refs/heads/main => []
        PUT https://a.test/r.git/refs/heads/main => []
        POST https://a.test/mcp << {call} => [Tool("write")]
        POST https://a.test/MCP/ << {call} => []
        POST http://a.test/mcp << {call} => []
        POST https://a.test/narrow-mcp << {call} => []
        POST https://a.test/keyless-mcp << {call} => []
        POST https://a.test/graphql << {{"query":"mutation {{ star }}"}} => [Field("mutation", "star")]
        GET https://a.test/graphql?query=x => []
        POST https://a.test/json << {{"to":"you"}} => []
        POST https://a.test/form << to=you => []
        GET https://a.test/query?to=you => []
        GET https://a.test/header => []
        GET https://a.test/after => []
        GET wss://a.test/live?to=you => []
        GET https://a.test/other?_method=PUT => []"#
    );
    for line in table.trim().lines() {
        let (request, expected) = line.trim().split_once(" => ").unwrap();
        let remedy = refused(&policy, request, |target, headers, body, refusal| {
            assert_eq!(refusal.code(), "no_rule", "{request}");
            policy.remedy(Caller::anonymous(), target, headers, body)
        });
        assert_eq!(format!("{:?}", remedy.conditions), expected, "{request}");
    }
}

#[test]
fn only_an_upgrade_on_a_path_of_plain_rules_is_told_to_use_http() {
    let policy = service(
        "deny: ANY /no, allow: [POST /post, GET /no, { request: GET /ws, query: { a: b }, websocket: true }]",
    );
    let table = "
        GET wss://a.test/post => http_only
        GET wss://a.test/no => denied
        GET wss://a.test/ws => no_rule
        GET wss://a.test/other => no_rule";
    assert_verdicts(&policy, table);
}

#[test]
fn an_expected_refusal_is_never_a_block_or_the_authors_own() {
    const LOG: &str = "POST https://play.googleapis.com/log";
    const AGENT: &str = "services:\n  g: { preset: gemini-cli, auth: none }\n";
    let is_expected = |yaml: &str, request: &str| {
        let policy = policy(yaml);
        refused(&policy, request, |target, headers, _, refusal| {
            policy.is_expected_refusal(Caller::anonymous(), target, headers, refusal)
        })
    };
    let own = |rules| format!("{AGENT}  own: {{ hosts: play.googleapis.com, {rules} }}");
    assert!(is_expected(AGENT, LOG));
    assert!(is_expected(&own("allow: GET /x"), LOG));
    assert!(!is_expected("", LOG));
    assert!(!is_expected(
        AGENT,
        "POST https://play.googleapis.com/other"
    ));
    assert!(!is_expected(AGENT, "POST https://other.test/log"));
    assert!(!is_expected(&own("deny: ANY /**"), LOG));
    let blocked = format!("{AGENT}block: play.googleapis.com");
    assert!(!is_expected(&blocked, LOG));
    assert!(decide(&policy(&own("allow: POST /log")), LOG).is_ok());

    let opencode = "services: { o: { preset: opencode } }";
    for prefix in ["", "/mirror/npm"] {
        let request = format!("GET https://npm.test{prefix}/@opencode-ai%2fplugin");
        assert!(is_expected(opencode, &request));
    }
}
