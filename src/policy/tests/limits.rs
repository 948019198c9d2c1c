//! Which limits apply to a request.

use super::*;

#[test]
fn a_permit_carries_the_limits_of_role_service_and_every_matching_rule() {
    let policy = policy(
        r#"
unmatched: observe
services:
  a:
    hosts: [a.test, '*.test']
    limits: { requests: 2 }
    allow:
      - ANY /**
      - { request: GET /search/**, limits: { requests: 3 } }
      - { request: GET /*/code, limits: { requests: 4 } }
      - { request: POST /mcp, mcp: { tools: slow }, limits: { requests: 5 } }
    ask: { request: PUT /x, unless: { query: { dry: 1 } }, limits: { requests: 6 } }
roles: { r: { services: a, limits: { requests: 1 } } }"#,
    );
    let call = |name| format!(r#"{{"id":1,"method":"tools/call","params":{{"name":"{name}"}}}}"#);
    let (slow, fast) = (call("slow"), call("fast"));
    for (request, amounts) in [
        ("GET https://other.example/", &[1][..]),
        ("GET /x", &[1, 2]),
        ("GET /search/code", &[1, 2, 3, 4]),
        ("GET //Search/x", &[1, 2, 3]),
        ("POST /search | X-HTTP-Method: GET", &[1, 2, 3]),
        (&format!("POST /mcp << {fast}"), &[1, 2]),
        (&format!("POST /mcp << [{fast},{slow}]"), &[1, 2, 5]),
        (&format!("POST /MCP << {slow}"), &[1, 2, 5]),
        ("PUT /x", &[1, 2, 6]),
        ("PUT /x?dry=1", &[1, 2]),
    ] {
        let permit = decide(&policy, &format!("r > {request}")).unwrap();
        let found: Vec<_> = permit.limits().iter().map(|limit| limit.amount).collect();
        assert_eq!(found, amounts, "{request}");
    }
}
