//! Tests of rules on MCP, and of filtered lists.

use futures_util::FutureExt;
use http_body_util::BodyExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::refusal::REFUSED;
use super::*;
use crate::common::Refusal;
use crate::protocols::testing::{JSON, drain, frames, headers, rows, seeded, target};
use crate::protocols::{BufferedBody, Json};

fn with<T>(
    pairs: &[(&str, &str)],
    text: &str,
    look: impl Fn(McpRequest) -> T,
) -> Result<T, Refusal> {
    let headers = headers(&[&[JSON], pairs].concat());
    let body = BufferedBody::new(&headers, text.as_bytes(), 9999);
    read(&target("POST /mcp"), &body).map(look)
}

#[test]
fn each_message_of_a_batch_is_an_action() {
    let text = r#"[
        {"id": 1, "method": "initialize"}, {"method": "notifications/initialized"},
        {"id": 8, "method": "tasks/list"}, {"id": 7, "result": {}}, {"id": 2, "method": "tools/list"},
        {"method": "tools\/call", "params": {"name": "a", "arguments": {"b": 1}}},
        {"id": 3, "method": "resources/read", "params": {"uri": "file:///a"}},
        {"id": 4, "method": "completion/complete", "params": {"ref": {"type": "ref/prompt", "name": "p"}}},
        {"id": 5, "method": "Tools/Call"}]"#;
    let json = |text| Json::parse(text).unwrap();
    let expected = [
        McpAction::Housekeeping,
        McpAction::Housekeeping,
        McpAction::Housekeeping,
        McpAction::Housekeeping,
        McpAction::ListTools,
        McpAction::Tool {
            name: "a".into(),
            arguments: json(r#"{"b": 1}"#),
        },
        McpAction::Resource {
            uri: "file:///a".into(),
        },
        McpAction::Prompt {
            name: "p".into(),
            arguments: json("{}"),
        },
        McpAction::Other,
    ];
    assert_eq!(with(&[], text, |mcp| mcp.actions().eq(&expected)), Ok(true));
}

#[test]
fn each_resource_that_is_listened_to_is_an_action() {
    let listen = |uris: &str| {
        let filter = format!(r#"{{"toolsListChanged":true,"resourceSubscriptions":{uris}}}"#);
        let text = format!(
            r#"{{"id":1,"method":"subscriptions/listen","params":{{"notifications":{filter}}}}}"#
        );
        let actions = with(&[], &text, |mcp| {
            format!("{:?}", Vec::from_iter(mcp.actions()))
        });
        actions.unwrap_or_else(|refusal| refusal.code().into())
    };
    let both = r#"[Resource { uri: "a:1" }, Resource { uri: "a:2" }]"#;
    assert_eq!(listen(r#"["a:1","a:2"]"#), both);
    assert_eq!([listen("[]"), listen("null")], ["[Housekeeping]"; 2]);
    for uris in [r#""a:1""#, "[1]", r#"["file:///a/../b"]"#] {
        assert_eq!(listen(uris), "unreadable_body", "{uris}");
    }
    assert_eq!(listen(&format!("{:?}", ["a"; 1001])), "too_large");
}

#[test]
fn opening_a_stream_and_ending_a_session_are_housekeeping() {
    let none = headers(&[]);
    let body = BufferedBody::new(&none, b"", 0);
    let foreign = read(&target("DELETE /users/1"), &body).unwrap();
    assert!(foreign.actions().eq(&[McpAction::Other]));
    let headers = headers(&[("mcp-session-id", "1")]);
    let body = BufferedBody::new(&headers, b"", 0);
    for (request, lists) in [("GET /mcp", true), ("DELETE /mcp", false)] {
        let mcp = read(&target(request), &body).unwrap();
        assert!(mcp.actions().eq(&[McpAction::Housekeeping]));
        assert_eq!(
            (mcp.may_list_tools(), mcp.refusal("no_rule", "no")),
            (lists, None)
        );
    }
}

#[test]
fn a_message_with_two_readings_is_refused() {
    for text in [
        r#"{"result":1,"admin":true}"#,
        "[]",
        "[[]]",
        r#"{"method": "ping", "Method": "tools/call"}"#,
        r#"{"method": "tools/call", "result": {}}"#,
        r#"{"method": "tools/call", "params": ["a"]}"#,
        r#"{"method": "tools/call", "params": {"name": ["a"]}}"#,
        r#"{"method": "tools/call", "params": {"name": "a", "arguments": "{}"}}"#,
        r#"{"method": "resources/read", "params": {"uri": "file:///a/%2e%2e/b"}}"#,
    ] {
        assert!(with(&[], text, |_| ()).is_err(), "{text}");
    }
    let call = r#"{"method": "tools/call", "params": {"name": "a"}}"#;
    for (header, agrees) in [
        (("mcp-name", "=?base64?YQ==?="), true),
        (("mcp-method", "tools/call"), true),
        (("mcp-name", "b"), false),
        (("mcp-method", "ping"), false),
    ] {
        assert_eq!(with(&[header], call, |_| ()).is_ok(), agrees);
    }
}

#[test]
fn a_refusal_answers_each_request_by_its_id() {
    let text = r#"[{"id": "x", "method": "tools/call", "params": {"name": "a"}},
        {"method": "notifications/cancelled"}, {"id": 2, "method": "ping"}]"#;
    let refusal = with(&[], text, |mcp| mcp.refusal("no_rule", "\"no\""))
        .unwrap()
        .unwrap();
    let content = json!([{"type": "text", "text": "\"no\""}]);
    let expected = json!([
        {"jsonrpc": "2.0", "id": "x", "result": {"resultType": "complete", "isError": true, "content": content}},
        {"jsonrpc": "2.0", "id": 2, "error": {"code": REFUSED, "message": "\"no\"", "data": {"code": "no_rule"}}},
    ]);
    assert_eq!(serde_json::from_str::<Value>(&refusal).unwrap(), expected);
}

#[test]
fn each_refusal_has_the_status_and_error_of_the_specification() {
    // A status of 0 is the refusal's own.
    let table = r#"
        2025-11-25 no_rule      {"id":1,"method":"x/y"} 200 -32601 1
        2026-07-28 no_rule      {"id":1,"method":"x/y"} 404 -32601 1
        2026-07-28 rate_limited {"id":1,"method":"x/y"} 200 -31403 1
        2026-07-28 no_rule      {"method":"x/y"}        0   -31403 absent
        2026-07-28 any          {"id":1,                0   -32700 null
        2026-07-28 any          {"id":"a"}              0   -32600 "a"
        2026-07-28 any          {"id":1,"method":"prompts/get","params":{"name":"b"}} 0 -32020 1
        2025-11-25 no_rule      {"id":1,"method":"tools/call","params":{"name":"a","task":{}}} 200 -31403 1"#;
    for [revision, code, text, status, number, id] in rows(table) {
        let headers = headers(&[JSON, ("mcp-protocol-version", revision), ("mcp-name", "a")]);
        let body = BufferedBody::new(&headers, text.as_bytes(), 0);
        let response = refusal(&target("POST /mcp"), &body, code, "no").unwrap();
        let json: Value = serde_json::from_slice(&response.bytes).unwrap();
        let got = [
            response.status.map_or(0, u16::from).to_string(),
            json["error"]["code"].to_string(),
            json.get("id").map_or("absent".into(), Value::to_string),
        ];
        assert_eq!(got, [status, number, id], "{text}");
    }
}

const ALL: &str = r#"{"result":{"cacheScope":"public","tools":[{"name":"b"}, {"name":"a"}]}}"#;
const KEPT: &str = r#"{"result":{"cacheScope":"private","tools":[{"name":"a"}]}}"#;

fn filtered(media_type: &str, text: &str, size: usize) -> Option<String> {
    let mut headers = headers(&[("content-type", media_type), ("content-length", "1")]);
    let body = frames(text.as_bytes().chunks(size));
    let listing = ToolListBody::new(&mut headers, body, |name| name == "a").unwrap();
    assert_eq!(headers.len(), 1);
    let (bytes, error) = drain(listing);
    error.is_none().then(|| String::from_utf8(bytes).unwrap())
}

#[test]
fn an_event_does_not_wait_for_the_next() {
    let mut headers = headers(&[("content-type", "text/event-stream")]);
    let body = frames([&b"data: 1\n\n: alive\ndata: {"[..], b"}\n\n"]);
    let mut listing = ToolListBody::new(&mut headers, body, |_| true).unwrap();
    let first = listing.frame().now_or_never().unwrap().unwrap().unwrap();
    assert_eq!(first.into_data().unwrap(), "data: 1\n\n: alive\n");
}

#[test]
fn a_huge_message_passes_unless_it_is_a_list() {
    let result = format!("data: \"{}\"\n\n", "x".repeat(5 << 20));
    let sent = format!("{result}data: {ALL}\n\n");
    let stream = filtered("text/event-stream", &sent, 65536);
    assert!(stream == Some(format!("{result}data: {KEPT}\n\n")));
    let list = format!(r#"{{"result":{{"tools":[{{"inputSchema":{result}"#);
    assert_eq!(filtered("application/json", &list, 65536), None);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn lists_are_filtered_however_they_are_split(
        size in 1..200_usize,
        end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
    ) {
        let json = filtered("application/json", &format!("[{ALL},{{}}]"), size);
        prop_assert_eq!(json, Some(format!("[{KEPT},{{}}]")));

        let other = format!("event: endpoint{end}data: /post?\"tools\"{end}{end}");
        let split = ALL.replace(", ", &format!(",{end}data: "));
        let stream = format!("{other}id: 1{end}data: {split}{end}{end}{other}");
        let expected = format!("{other}id: 1\ndata: {KEPT}{end}{end}{other}");
        prop_assert_eq!(filtered("text/event-stream", &stream, size), Some(expected));
    }
}
