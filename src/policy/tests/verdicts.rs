//! Verdicts by host, method and path.

use super::*;

fn admit(policy: &Policy, authority: &str) -> &'static str {
    let (host, port) = crate::common::parse_authority(authority).unwrap();
    match policy.admit(Caller::anonymous(), &host, port.unwrap()) {
        ConnectDecision::Inspect => "inspect",
        ConnectDecision::Tunnel(_) => "tunnel",
        ConnectDecision::Postgres => "postgres",
        ConnectDecision::Refuse(refusal) => refusal.code(),
    }
}

#[test]
fn hosts_match_by_label_scheme_and_port() {
    let policy = policy(
        "services:
           a: { hosts: [a.test, '*.a.test', '**.c.test:8443', http://bücher.test], allow: GET /** }",
    );
    let table = "
        GET https://A.TEST./ => a.allow[0]
        GET https://x.a.test/ => a.allow[0]
        GET https://x.y.c.test:8443/ => a.allow[0]
        GET http://xn--bcher-kva.test/ => a.allow[0]
        GET https://x.y.a.test/ => no_rule
        GET https://nota.test/ => no_rule
        GET https://c.test:8443/ => no_rule
        GET https://a.test:8443/ => no_rule
        GET http://a.test:443/ => no_rule";
    assert_verdicts(&policy, table);
    for authority in ["x.c.test:8443", "b.test:443", "b.test:80"] {
        assert_eq!(admit(&policy, authority), "inspect");
    }
    assert_eq!(admit(&policy, "a.test:22"), "no_rule");
}

#[test]
fn deny_wins_across_services_and_the_first_allow_decides() {
    let policy = policy(
        "services:
           wide: { hosts: '*.test', allow: GET /both }
           a: { hosts: a.test, allow: [GET /**, GET /x] }
           late: { hosts: '**.test', deny: ANY /no }",
    );
    let table = "
        GET /both => wide.allow[0]
        GET /x => a.allow[0]
        GET /no => denied";
    assert_verdicts(&policy, table);
}

#[test]
fn observe_and_the_lone_wildcard_leave_listed_names_alone() {
    let listed = "block: ['**.paste.test', 192.0.2.1]\nservices:\n  a: { hosts: a.test }\n";
    let observing = policy(&format!("unmatched: observe\n{listed}"));
    let open = policy(&format!(
        "{listed}  web: {{ hosts: ['**', 'http://**'], allow: GET /** }}"
    ));
    let closed = "
        GET https://a.test/ => no_rule
        GET http://a.test/ => no_rule
        GET https://X.paste.test./ => blocked
        GET https://[::ffff:c000:201]/ => blocked";
    assert_verdicts(&observing, closed);
    assert_verdicts(&open, closed);
    assert_verdicts(&observing, "PUT https://b.test:81/ => observe");
    assert_verdicts(&open, "GET http://b.test/ => web.allow[0]");
    let permit = decide(&observing, "GET https://b.test/").unwrap();
    assert_eq!((permit.is_observed(), permit.auth()), (true, Auth::Keep));
    assert_eq!(admit(&observing, "b.test:22"), "inspect");
    assert_eq!(admit(&observing, "a.test:22"), "no_rule");
}

#[test]
fn a_tunnel_is_only_for_connect() {
    let policy = policy(
        "unmatched: observe
block: old.db.test
services: { db: { hosts: ['*.db.test:5432', '*.db.test'], tunnel: true } }",
    );
    assert_eq!(admit(&policy, "x.db.test:5432"), "tunnel");
    assert_eq!(admit(&policy, "old.db.test:5432"), "blocked");
    assert_eq!(admit(&policy, "old.db.test:443"), "inspect");
    assert_eq!(admit(&policy, "x.db.test:1"), "no_rule");
    assert_verdicts(&policy, "GET https://x.db.test:5432/ => no_rule");
    assert_verdicts(&policy, "GET https://old.db.test/ => blocked");
}

#[test]
fn methods_and_their_overrides() {
    let policy = service("allow: [get|Post /a, ANY /b/**], deny: [DELETE /b/d, ANY /b/n]");
    let table = "
        HEAD /a => a.allow[0]
        get /a => no_rule
        PUT /b => a.allow[1]
        TRACE /b => no_rule
        BREW /b => no_rule
        BREW /b/n => denied
        delete /b/d => denied
        POST /a | X-HTTP-Method-Override: get => a.allow[0]
        POST /a | X-HTTP-Method-Override: DELETE => no_rule
        PUT /a | X-HTTP-Method: GET => no_rule
        POST /b/d | X-Method-Override: delete => denied
        POST /b/d | X_HTTP_Method_Override: DELETE => denied
        POST /b/d?_method=delete => denied
        POST /b/d?x=1;%5F%6dethod=DELETE => denied
        POST /b/d?method=DELETE => a.allow[1]
        POST /b/d | X-HTTP-Method: GET, DELETE => bad_request
        POST /b/d | X-HTTP-Method: GET | X-Method-Override: DELETE => bad_request
        GET /b | X-Original-URL: /b/n => ambiguous_path";
    assert_verdicts(&policy, table);
}

#[test]
fn auth_comes_from_the_rule_then_the_service() {
    let policy = service(
        "auth: none, allow: [{ request: GET|POST|TRACE /a, auth: inject }, PUT /a,
           { request: GET /b, auth: keep }]",
    );
    for (request, auth) in [
        ("GET /a", Auth::Inject),
        ("PUT /a", Auth::None),
        ("GET /b", Auth::Keep),
        ("TRACE /a", Auth::None),
        ("POST /a | X-HTTP-Method: TRACE", Auth::None),
        ("POST /a | X-HTTP-Method: PUT", Auth::None),
    ] {
        assert_eq!(decide(&policy, request).unwrap().auth(), auth, "{request}");
    }
}

#[test]
fn an_override_cannot_borrow_another_services_secret() {
    let policy = policy(
        "secrets: { k: { env: K } }
services:
  a: { hosts: a.test, secret: k, allow: POST /x }
  b: { hosts: a.test, allow: DELETE /x }",
    );
    assert_verdicts(&policy, "DELETE /x => b.allow[0]");
    assert_verdicts(&policy, "POST /x | X-HTTP-Method: DELETE => no_rule");
    let secrets = |name| policy.secrets_for(&Host::parse(name).unwrap()).count();
    assert_eq!([secrets("a.test"), secrets("b.test")], [1, 0]);
}

#[test]
fn allow_needs_every_reading() {
    let rules = "allow: [GET /pub/**, GET /p/*/x, GET /f/*.txt, GET /s/a%2Fb, 'GET /n/{*,*/*}']";
    let table = "
        GET /pub => a.allow[0]
        GET /pub/@scope%2fname;v=1// => a.allow[0]
        GET /%70ub/x => a.allow[0]
        GET /public => no_rule
        GET /PUB/x => no_rule
        GET //pub/x => no_rule
        GET /pub%2Fx => no_rule
        GET /p/a%2Fb/x => no_rule
        GET /p//x => no_rule
        GET /p/a%3F/x => no_rule
        GET /p/a/x/ => no_rule
        GET /f/.txt => a.allow[2]
        GET /f/key;.txt => no_rule
        GET /s/a%2fb => a.allow[3]
        GET /s/a/b => no_rule
        GET /n/@scope%2fname => a.allow[4]";
    assert_verdicts(&service(rules), table);
    let literal = service(&format!("encoded_slash: literal, {rules}"));
    assert_verdicts(&literal, "GET /p/a%2Fb/x => a.allow[1]");
}

#[test]
fn deny_needs_one_reading() {
    let policy = service("allow: GET /**, deny: [ANY /admin, ANY /a/keys/*, ANY /x%2Fy%20z]");
    let denied = "/admin /%61dmin //admin /Admin/ /admin;x /;x/admin /admin%3Bx /%2561dmin /admin. \
                  /admin%20 /%2Fadmin /admin%2F /admin%3Fx //host/admin /adm%C4%B1n /admin/// \
                  /a/%E2%84%AAey%C5%BF/1 /a%2fkeys%2f1 /a%252fkeys/1 /a/keys /a/keys/1%2F2 /x/y+z";
    for path in denied.split(' ') {
        assert_verdicts(&policy, &format!("GET {path} => denied"));
    }
    for path in ["/", "/admins", "/admin/x", "/x/admin", "/a/keys/1/2"] {
        assert_verdicts(&policy, &format!("GET {path} => a.allow[0]"));
    }
}

#[test]
fn query_conditions_put_doubt_on_the_safe_side() {
    let policy = service(
        "allow: [{ request: GET /a, query: { state: '{open,in review}', v: 1.10 } }, GET /d],
         deny: { request: GET /d, query: { dry_run: false } }",
    );
    let table = "
        GET /a?v=1.10&state=open&x=1 => a.allow[0]
        GET /a?v=1.10&st%61te=in+review&state=%6fpen => a.allow[0]
        GET /a?v=1.1&state=open => no_rule
        GET /a?v=1.10 => no_rule
        GET /a?v=1.10&STATE=open => no_rule
        GET /a?v=1.10&x=1;state=open => no_rule
        GET /a?v=1.10&state=open&state=all => no_rule
        GET /a?v=1.10&state=open&State=all => no_rule
        GET /a?v=1.10&state=open&state[]=all => no_rule
        GET /a?v=1.10&state=open&x=1;state=all => no_rule
        GET /d => a.allow[1]
        GET /d?dry_run=true => a.allow[1]
        GET /d?dry_run=true&dry_run=false => denied
        GET /d?x=1;Dry.Run=FALSE => denied
        GET /d?dry%255Frun=%2566alse+ => denied
        GET /d?dry_run%5B0%5D=false => denied";
    assert_verdicts(&policy, table);
}

#[test]
fn header_conditions_and_unless() {
    let policy = service(
        "allow: [{ request: GET /a, headers: { X-Team: 'ml-*' } }, ANY /d/**],
         deny: [{ request: GET /d, headers: { X-Role: admin } },
           { request: PUT /d/**, unless: [{ headers: { X-Dry: 1 } }, { request: PUT /d/tmp/* }] }]",
    );
    let table = "
        GET /a | x-team: ml-1 | x-team: ml-2 => a.allow[0]
        GET /a => no_rule
        GET /a | x_team: ml-1 => no_rule
        GET /a | x-team: ml-1 | x-team: ops => no_rule
        GET /a | x-team: ml-1 | x_team: ops => no_rule
        GET /a | x-team: ml-1, ops => no_rule
        GET /a | x-team: ml-1 | connection: close, X-Team => no_rule
        GET /d | x-role: user => a.allow[1]
        GET /d | x-role: user | X_Role: user, Admin => denied
        PUT /d/x => denied
        PUT /d/x | x-dry: 1 => a.allow[1]
        PUT /d/x | x-dry: 1 | connection: x-dry => denied
        PUT /d/tmp/x => a.allow[1]
        PUT /d/TMP/x => denied
        PUT /d/tmp/x%2Fy => denied";
    assert_verdicts(&policy, table);
}

#[test]
fn a_websocket_needs_its_own_permission() {
    let policy = service(
        "allow: [GET /**, { request: GET /ws/**, websocket: true }],
         deny: [GET /ws/no, { request: GET /ws/plain, websocket: true }]",
    );
    let table = "
        GET wss://a.test/x => http_only
        GET wss://a.test/ws => a.allow[1]
        GET wss://a.test/ws/no => denied
        GET wss://a.test/ws/plain => denied
        GET /ws/plain => a.allow[0]";
    assert_verdicts(&policy, table);
}

#[test]
fn no_rule_says_what_would_be_allowed() {
    let policy = service("allow: [GET /a/*, { request: GET /q, query: { key: hidden } }]");
    let other_method = "PUT https://a.test/a/1. For this path it allows `GET /a/*`";
    for (request, ending) in [
        ("PUT /a/1?s=1", other_method),
        ("GET /b", "On this host it allows `GET /a/*`, `GET /q`"),
        ("GET /q", "needs certain values in query parameter `key`"),
        ("GET /a/b%2Fc", "double encoding and a final dot or space"),
        ("GET wss://a.test/a/1", "does not allow a WebSocket upgrade"),
        ("GET http://a.test/", "only as https on port 443"),
    ] {
        let why = decide(&policy, request).unwrap_err().to_string();
        assert!(why.ends_with(ending), "{why}");
    }
    let rules: Vec<_> = (0..100).map(|n| format!("GET /{n}")).collect();
    let policy = service(&format!("allow: [{}]", rules.join(", ")));
    let why = decide(&policy, &format!("GET /{}", "x".repeat(9000))).unwrap_err();
    assert!(why.to_string().len() < 500, "{why}");
}
