//! Parses a request to an MCP server into JSON-RPC messages and their actions.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderName;

use crate::common::{Refusal, Target};
use crate::protocols::matching::percent_decode;
use crate::protocols::{BufferedBody, Json, MAX_BATCH, batch, form, unreadable};

/// Methods that run nothing and read no content.
const HOUSEKEEPING: [&str; 13] = [
    "initialize",
    "server/discover",
    "ping",
    "logging/setLevel",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/unsubscribe",
    "tasks/list",
    "tasks/get",
    "tasks/result",
    "tasks/update",
    "tasks/cancel",
];

const MISMATCH: &str = "header disagrees with its body";

#[derive(Debug)]
pub struct McpRequest<'a> {
    pub(super) messages: Vec<JsonRpcMessage<'a>>,
    pub(super) batch: bool,
    opens_stream: bool,
}

#[derive(Debug)]
pub(super) struct JsonRpcMessage<'a> {
    /// Only a request has an id, and expects a response.
    pub id: Option<Json<'a>>,
    /// At least one.
    pub actions: Vec<McpAction<'a>>,
    /// A call that asks to run as a task accepts no result but the task.
    pub expects_task: bool,
}

impl<'a> JsonRpcMessage<'a> {
    fn new(id: Option<Json<'a>>, actions: Vec<McpAction<'a>>) -> Self {
        Self {
            id,
            actions,
            expects_task: false,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum McpAction<'a> {
    Housekeeping,
    ListTools,
    Tool {
        name: Cow<'a, str>,
        arguments: Json<'a>,
    },
    Resource {
        uri: Cow<'a, str>,
    },
    Prompt {
        name: Cow<'a, str>,
        arguments: Json<'a>,
    },
    /// A method that we do not know.
    Other,
}

pub fn read<'a>(target: &Target, body: &'a BufferedBody) -> Result<McpRequest<'a>, Refusal> {
    if target.is_websocket() {
        return Err(unreadable("MCP messages cannot be judged on a WebSocket"));
    }
    for name in ["method", "params"] {
        form::check_query(name, target.query())?;
    }
    let method = target.method().as_str();
    if matches!(method, "GET" | "HEAD" | "DELETE" | "OPTIONS") && body.is_empty() {
        // A DELETE without a session id is not part of MCP.
        let foreign = method == "DELETE"
            && body
                .header(&HeaderName::from_static("mcp-session-id"))?
                .is_empty();
        let action = match foreign {
            true => McpAction::Other,
            false => McpAction::Housekeeping,
        };
        return Ok(McpRequest {
            messages: vec![JsonRpcMessage::new(None, vec![action])],
            batch: false,
            opens_stream: method == "GET",
        });
    }
    let json = body.json()?;
    let (mut messages, mut actions) = (Vec::new(), 0);
    for item in batch(json)? {
        let message = message(item, body)?;
        actions += message.actions.len();
        if actions > MAX_BATCH {
            let why = "it has more than 1,000 messages and subscriptions";
            return Err(Refusal::BodyTooLarge(why.into()));
        }
        messages.push(message);
    }
    Ok(McpRequest {
        messages,
        batch: json.is_array(),
        opens_stream: false,
    })
}

impl<'a> McpRequest<'a> {
    /// At least one.
    pub fn actions(&self) -> impl Iterator<Item = &McpAction<'a>> {
        self.messages.iter().flat_map(|message| &message.actions)
    }

    /// Whether the response may list tools. A GET's stream can, in 2024 and when it resumes.
    pub fn may_list_tools(&self) -> bool {
        self.opens_stream || self.actions().any(|action| *action == McpAction::ListTools)
    }
}

fn message<'a>(json: Json<'a>, body: &BufferedBody) -> Result<JsonRpcMessage<'a>, Refusal> {
    let malformed = || unreadable("its body is not a JSON-RPC message");
    // No other member is allowed, or a REST call with a `result` could pass for a response.
    const MEMBERS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
    if !json.members().all(|(key, _)| MEMBERS.contains(&&*key)) {
        return Err(malformed());
    }
    let (id, method) = (json.get("id")?, json.get("method")?);
    let is_response = json.get("result")?.is_some() || json.get("error")?.is_some();
    let method = match (method, is_response) {
        (Some(method), false) => method.as_str().ok_or_else(malformed)?,
        (None, true) => "".into(),
        _ => return Err(malformed()),
    };
    check_header_agrees(body, "mcp-method", &method)?;
    if is_response {
        return Ok(JsonRpcMessage::new(None, vec![McpAction::Housekeeping]));
    }

    let params = object(json, "params")?;
    let action = match &*method {
        "tools/list" => McpAction::ListTools,
        "tools/call" => McpAction::Tool {
            name: string(params, "name")?,
            arguments: object(params, "arguments")?,
        },
        "prompts/get" => prompt(params)?,
        "resources/read" | "resources/subscribe" => resource(params)?,
        "subscriptions/listen" => {
            let actions = subscriptions(object(params, "notifications")?)?;
            return Ok(JsonRpcMessage::new(id, actions));
        }
        "completion/complete" => {
            let subject = object(params, "ref")?;
            match &*string(subject, "type")? {
                "ref/prompt" => prompt(subject)?,
                "ref/resource" => resource(subject)?,
                _ => McpAction::Other,
            }
        }
        _ if method.starts_with("notifications/") || HOUSEKEEPING.contains(&&*method) => {
            McpAction::Housekeeping
        }
        _ => McpAction::Other,
    };
    if let McpAction::Tool { name, .. }
    | McpAction::Prompt { name, .. }
    | McpAction::Resource { uri: name } = &action
    {
        check_header_agrees(body, "mcp-name", name)?;
    }
    Ok(JsonRpcMessage {
        expects_task: (params.members()).any(|(key, value)| key == "task" && value.is_object()),
        ..JsonRpcMessage::new(id, vec![action])
    })
}

/// Listening for changes to the lists is housekeeping. Each resource is judged as if it were read.
fn subscriptions(filter: Json<'_>) -> Result<Vec<McpAction<'_>>, Refusal> {
    let mistyped = || unreadable("its MCP `resourceSubscriptions` is not a list of URIs");
    let uris = filter.get_non_null("resourceSubscriptions")?;
    if uris.is_some_and(|uris| !uris.is_array()) {
        return Err(mistyped());
    }
    let uris = uris.into_iter().flat_map(Json::items).take(MAX_BATCH + 1);
    let mut actions = uris
        .map(|uri| resource_at(uri.as_str().ok_or_else(mistyped)?))
        .collect::<Result<Vec<_>, _>>()?;
    if actions.is_empty() {
        actions.push(McpAction::Housekeeping);
    }
    Ok(actions)
}

fn prompt(params: Json<'_>) -> Result<McpAction<'_>, Refusal> {
    Ok(McpAction::Prompt {
        name: string(params, "name")?,
        arguments: object(params, "arguments")?,
    })
}

fn resource(params: Json<'_>) -> Result<McpAction<'_>, Refusal> {
    resource_at(string(params, "uri")?)
}

/// Refuses dot segments, with which a URI could escape a pattern such as `file:///public/**`.
fn resource_at(uri: Cow<'_, str>) -> Result<McpAction<'_>, Refusal> {
    let once = percent_decode(&uri);
    let twice = percent_decode(&once);
    let is_dots = |segment: &str| matches!(segment.trim(), "." | "..");
    if twice.contains(char::is_control) || twice.split(['/', '\\', '?', '#', ';']).any(is_dots) {
        return Err(unreadable(
            "its resource's URI holds a dot segment or a control character",
        ));
    }
    Ok(McpAction::Resource { uri })
}

/// A router in front of the server may route by the header, so it must agree with the body.
fn check_header_agrees(
    body: &BufferedBody,
    header: &'static str,
    value: &str,
) -> Result<(), Refusal> {
    let sent = body.header(&HeaderName::from_static(header))?;
    let encoded = (sent.strip_prefix("=?base64?")).and_then(|rest| rest.strip_suffix("?="));
    let agrees = match encoded {
        Some(encoded) => STANDARD
            .decode(encoded)
            .is_ok_and(|sent| sent == value.as_bytes()),
        None => sent.is_empty() || sent == value,
    };
    let mismatch = || unreadable(format!("its `{header}` {MISMATCH}"));
    agrees.then_some(()).ok_or_else(mismatch)
}

pub(super) fn is_header_mismatch(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::UnreadableBody(why) if why.ends_with(MISMATCH))
}

fn string<'a>(json: Json<'a>, key: &str) -> Result<Cow<'a, str>, Refusal> {
    (json.get(key)?.and_then(Json::as_str))
        .filter(|text| !text.contains(char::is_control))
        .ok_or_else(|| unreadable(format!("its MCP `{key}` is missing or not a line of text")))
}

/// An absent object is an empty one.
fn object<'a>(json: Json<'a>, key: &str) -> Result<Json<'a>, Refusal> {
    match json.get_non_null(key)? {
        Some(value) if value.is_object() => Ok(value),
        Some(_) => Err(unreadable(format!("its MCP `{key}` is not an object"))),
        None => Ok(Json::already_checked("{}")),
    }
}
