//! Tests of rules on GraphQL.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::*;
use crate::protocols::BufferedBody;
use crate::protocols::testing::{JSON, headers, target};

fn summary(request: &str, media_type: &str, text: &str) -> Result<String, &'static str> {
    let headers = headers(&[("content-type", media_type)]);
    let body = BufferedBody::new(&headers, text.as_bytes(), 0);
    let operations = read(&target(request), &body).map_err(|why| why.code())?;
    let describe = |operation: &Operation| match operation {
        Operation::Persisted { id } => format!("#{id}"),
        Operation::Written { kind, fields } => (fields.iter())
            .fold(format!("{kind:?}"), |all, field| {
                format!("{all} {}{}", field.name, field.arguments().raw())
            }),
    };
    Ok(Vec::from_iter(operations.iter().map(describe)).join("; "))
}

fn post(request: Value) -> Result<String, &'static str> {
    summary("POST /graphql", JSON.1, &request.to_string())
}

#[test]
fn root_fields_are_found_behind_aliases_and_fragments() {
    let query = "mutation { viewer: a { x } ...F ... on Mutation { b @skip(if: true) } }
                 fragment F on Mutation { c ...F }";
    let found = post(json!({"query": query})).unwrap();
    assert_eq!(found, "Mutation a{} b{} c{}");
}

#[test]
fn arguments_take_variables_and_defaults() {
    let query = r#"query($a: I, $b: Int = 2, $c: Int, $d: Int = 4) {
        f(a: $a, o: {b: $b, c: $c, d: $d}, l: [$c, -1.5e3 , true, OPEN, "\u0041", """ B"""]) }"#;
    let expected =
        r#"Query f{"a":{"k":1},"o":{"b":2,"d":null},"l":[null,-1.5e3,true,"OPEN","A"," B"]}"#;
    let variables = json!({"a": {"k": 1}, "d": null});
    for variables in [variables.to_string().into(), variables] {
        let found = post(json!({"query": query, "variables": variables}));
        assert_eq!(found.unwrap(), expected);
    }
}

#[test]
fn descriptions_are_skipped_and_default_values_are_not() {
    let query = r#""""Does é, "mutation" { b }""" # note
        mutation M("first" $a: S = "x" $b: S = "y" "third", $c: [S] = ["z"]) { a(a: $a, b: $b, c: $c) ...F }
        "A fragment" fragment F on Mutation { f(s: "query") }"#;
    let expected = r#"Mutation a{"a":"x","b":"y","c":["z"]} f{"s":"query"}"#;
    assert_eq!(post(json!({"query": query})).unwrap(), expected);
    for query in [r#""d" { a }"#, r#""d" "e" query { a }"#, r#"{ "d" query }"#] {
        assert_eq!(
            post(json!({"query": query})),
            Err("unreadable_body"),
            "{query}"
        );
    }
}

#[test]
fn a_refusal_has_a_type_that_the_client_accepts_and_answers_each_operation() {
    let refuse = |accept, text: &str| {
        let headers = headers(&[JSON, ("accept", accept)]);
        refusal(
            &BufferedBody::new(&headers, text.as_bytes(), 0),
            "denied",
            "no",
        )
    };
    let newer = "application/graphql-response+json";
    for (accept, expected) in [
        ("", newer),
        ("*/*", newer),
        (
            "application/graphql-response+json, application/json;q=0.9",
            newer,
        ),
        ("application/json", JSON.1),
        ("Application/JSON; charset=utf-8, */*; q=0.5", JSON.1),
    ] {
        assert_eq!(refuse(accept, "{}").content_type, expected, "{accept}");
    }
    let one = json!({"errors": [{"message": "no", "extensions": {"code": "denied"}}]});
    let read = |text| serde_json::from_slice::<Value>(&refuse("", text).bytes).unwrap();
    assert_eq!(read("[{},{}]"), json!([one, one]));
    assert_eq!(read("nonsense"), one);
}

#[test]
fn every_way_of_sending_is_read() {
    let both = "query A { a } mutation B { b }";
    let hash = hex::encode(digest(&SHA256, b"{c}"));
    let batch = json!([
        {"query": both, "operationName": "A"},
        {"query": both, "operationName": "B", "variables": null},
        {"query": "{c}", "extensions": {"persistedQuery": {"sha256Hash": hash}}},
        {"extensions": {"persistedQuery": {"sha256Hash": "ab"}}},
        {"documentId": "sha256:cd"},
    ]);
    let expected = "Query a{}; Mutation b{}; Query c{}; #ab; #cd";
    assert_eq!(post(batch).unwrap(), expected);
    let get = summary("GET /?query=mutation%7Ba%7D&operationName=", "", "");
    assert_eq!(get.unwrap(), "Mutation a{}");
    let bare = summary("POST /", "application/graphql", "subscription { a }");
    assert_eq!(bare.unwrap(), "Subscription a{}");
}

#[test]
fn a_request_with_two_readings_is_refused() {
    for request in [
        json!({"query": "query A { a } mutation B { b }"}),
        json!({"query": "query A { a } mutation A { b }", "operationName": "A"}),
        json!({"query": "query A { a } { b }", "operationName": "A"}),
        json!({"query": "{ ...F } fragment F on Q { a } fragment F on Q { b }"}),
        json!({"query": "{ ...F } fragment F on Q { ...F }"}),
        json!({"query": "{ a ...F }"}),
        json!({"query": "{ a(b: 1, b: 2) }"}),
        json!({"query": "{ a(b: $b) }", "variables": {"b": 1}}),
        json!({"query": "query($b: I = 1) { a(b: $b) }", "variables": {"B": 2}}),
        json!({"query": "{ a #\r b\n }"}),
        json!({"query": "{ a } }"}),
        json!({"query": "{ a }", "Query": "mutation { b }"}),
        json!({"query": "{ a }", "id": "stored"}),
        json!({"query": "{ a }", "documentId": "stored"}),
        json!({}),
    ] {
        assert_eq!(post(request.clone()), Err("unreadable_body"), "{request}");
    }
    let text = r#"{"query": "{a}"}"#;
    let both = summary("POST /?query=mutation%7Bb%7D", JSON.1, text);
    assert_eq!(both, Err("unreadable_body"));
}

#[test]
fn work_is_bounded() {
    let doubling = (0..64).map(|n| format!("fragment F{n} on Q {{ ...F{0} ...F{0} }}", n + 1));
    let query = doubling.collect::<String>() + "fragment F64 on Q { a } { ...F0 }";
    assert_eq!(post(json!({"query": query})).unwrap(), "Query a{}");

    let repeating = format!("query($v: S) {{ {} }}", "a(v: $v) ".repeat(99));
    for request in [
        json!({"query": "{a".repeat(200) + &"}".repeat(200)}),
        json!({"query": format!("{{a(b: {}1{})}}", "[{c:".repeat(200), "}]".repeat(200))}),
        json!({"query": repeating, "variables": {"v": "x".repeat(50_000)}}),
    ] {
        assert_eq!(post(request), Err("too_large"));
    }
}
