//! Fuzzes the MCP parser and the tool list filter. Input: a request; or `reply TYPE`, a line of
//! piece sizes and a response body.

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::input::{block_on, body, drain, line, pieces, request, text_line};
use super::{json, model};
use crate::protocols::BufferedBody;
use crate::protocols::mcp::{self, McpAction, ToolListBody};

pub fn mcp(input: &[u8]) -> Option<()> {
    match input.strip_prefix(b"reply ") {
        Some(response) => listing(response),
        None => check_request(input),
    }
}

fn check_request(input: &[u8]) -> Option<()> {
    let (target, headers, sent) = request(input)?;
    let body = BufferedBody::new(&headers, sent, 1 << 16);
    let value = str::from_utf8(body.content().unwrap_or_default()).map(json::read);
    let parsed = mcp::read(&target, &body).ok()?;
    let value = value.unwrap()?;
    let messages = json::batch(&value);
    let mut actions = parsed.actions();
    for message in messages {
        let params = member(message, "params");
        let uris = member(member(params, "notifications"), "resourceSubscriptions").as_array();
        let uris = uris.filter(|_| member(message, "method") == "subscriptions/listen");
        if let Some(uris) = uris.filter(|uris| !uris.is_empty()) {
            for uri in uris {
                let uri = uri.as_str().unwrap().into();
                assert_eq!(actions.next(), Some(&McpAction::Resource { uri }));
            }
            continue;
        }
        let action = actions.next().unwrap();
        let name = member(params, "name");
        match (member(message, "method").as_str(), action) {
            (
                Some("tools/call"),
                McpAction::Tool {
                    name: it,
                    arguments,
                },
            )
            | (
                Some("prompts/get"),
                McpAction::Prompt {
                    name: it,
                    arguments,
                },
            ) => {
                assert_eq!(name, &**it);
                let sent = member(params, "arguments");
                let read: Value = serde_json::from_str(arguments.raw()).unwrap();
                assert!(read == *sent || (sent.is_null() && read == json!({})));
            }
            (Some("resources/read"), McpAction::Resource { uri }) => {
                assert_eq!(member(params, "uri"), &**uri);
                assert!(!uri.split('/').any(|segment| segment == ".."));
            }
            (Some("tools/list"), McpAction::ListTools) => assert!(parsed.may_list_tools()),
            (Some("tools/call" | "prompts/get" | "resources/read" | "tools/list"), _)
            | (_, McpAction::Tool { .. }) => panic!("{message} passes for {action:?}"),
            _ => {}
        }
    }
    assert_eq!(actions.next(), None);

    let requests = messages.iter().filter(|it| it.get("method").is_some());
    let asked = Vec::from_iter(requests.filter_map(|it| it.get("id")));
    let refusal = parsed.refusal("no_rule", "\"no\"").unwrap_or("[]".into());
    let refusal: Value = serde_json::from_str(&refusal).unwrap();
    let answered = json::batch(&refusal).iter().map(|it| &it["id"]);
    assert_eq!(asked, Vec::from_iter(answered));
    Some(())
}

/// As Go reads it: the last key that matches in any letter case.
fn member<'a>(object: &'a Value, key: &str) -> &'a Value {
    let members = object.as_object().into_iter().flatten();
    let mut alike = members.filter(|(sent, _)| sent.eq_ignore_ascii_case(key));
    alike.next_back().map_or(&Value::Null, |(_, value)| value)
}

fn listing(mut input: &[u8]) -> Option<()> {
    let media_type = text_line(&mut input)?;
    let sizes = line(&mut input)?;
    let messages: fn(&str) -> Vec<String> = match media_type {
        "text/event-stream" => model::events,
        "application/json" => |text| vec![text.into()],
        _ => return None,
    };
    let [whole, cut] = [&[], sizes].map(|sizes| {
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type.parse().unwrap())]);
        let listing = ToolListBody::new(&mut headers, body(pieces(input, sizes)), is_kept).unwrap();
        let (bytes, ended) = block_on(drain(listing));
        ended.then_some(bytes)
    });
    assert_eq!(whole, cut);

    let sent = messages(str::from_utf8(input).ok()?);
    let got = messages(str::from_utf8(&whole?).unwrap());
    assert_eq!(sent.len(), got.len());
    for (sent, got) in sent.iter().zip(&got) {
        // What is not clearly a list may pass as it is. A call is judged in any case.
        if sent == got && !(sent.contains("\"tools\"") && sent.contains("\"inputSchema\"")) {
            continue;
        }
        let mut expected = json::read(sent)?;
        match &mut expected {
            Value::Array(batch) => batch.iter_mut().for_each(filter),
            message => filter(message),
        }
        assert_eq!(json::read(got), Some(expected));
    }
    Some(())
}

fn filter(message: &mut Value) {
    if let Some(Value::Array(tools)) = message.pointer_mut("/result/tools") {
        tools.retain(|tool| tool["name"].as_str().is_some_and(is_kept));
        if let Some(scope) = message.pointer_mut("/result/cacheScope") {
            *scope = "private".into();
        }
    }
}

fn is_kept(tool: &str) -> bool {
    tool.starts_with("get")
}
