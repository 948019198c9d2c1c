//! Refusals as JSON-RPC responses, with the statuses and codes of MCP's Streamable HTTP transport.

use http::{HeaderName, StatusCode};
use serde_json::json;

use super::request::{self, JsonRpcMessage, McpAction, McpRequest};
use crate::common::{Refusal, Target};
use crate::protocols::{BufferedBody, RefusalBody};

/// From the range of error codes that JSON-RPC leaves to applications.
pub(super) const REFUSED: i32 = -31403;
const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const HEADER_MISMATCH: i32 = -32020;

/// From this revision on, an unknown method gets a 404. Before it, a 404 ends the client's session.
const SESSIONLESS: &str = "2026-07-28";

/// `code` is the refusal's.
pub fn refusal(
    target: &Target,
    body: &BufferedBody,
    code: &str,
    reason: &str,
) -> Option<RefusalBody> {
    // These parameters identify the 2024 transport, which ignores the body of a POST's 200.
    let query = target.query().unwrap_or_default();
    if query.contains("sessionId=") || query.contains("session_id=") || body.is_empty() {
        return None;
    }
    let (status, text) = match request::read(target, body) {
        Ok(request) => match request.refusal(code, reason) {
            Some(text) if request.is_unknown_method(code) && is_sessionless(body) => {
                (Some(StatusCode::NOT_FOUND), text)
            }
            Some(text) => (Some(StatusCode::OK), text),
            // A notification has no response, so only the status can say that it failed.
            None => (None, error(None, REFUSED, code, reason)),
        },
        Err(why) => (None, unreadable(body, &why, code, reason)),
    };
    Some(RefusalBody {
        status,
        content_type: "application/json",
        bytes: text.into(),
    })
}

impl McpRequest<'_> {
    /// A response for each request, or `None` if there are only notifications. A tool call gets a
    /// failed result, which clients show to the model; they need not show it an error.
    pub fn refusal(&self, code: &str, reason: &str) -> Option<String> {
        let content = json!([{ "type": "text", "text": reason }]);
        let result = json!({ "resultType": "complete", "isError": true, "content": content });
        let answer = |message: &JsonRpcMessage| {
            let id = message.id.as_ref()?.raw();
            Some(match message.actions.as_slice() {
                [McpAction::Tool { .. }] if !message.expects_task => {
                    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#)
                }
                [McpAction::Other] if is_by_rule(code) => {
                    error(Some(id), METHOD_NOT_FOUND, code, reason)
                }
                _ => error(Some(id), REFUSED, code, reason),
            })
        };
        let answers: Vec<_> = self.messages.iter().filter_map(answer).collect();
        match answers.join(",") {
            joined if joined.is_empty() => None,
            joined if self.batch => Some(format!("[{joined}]")),
            joined => Some(joined),
        }
    }

    fn is_unknown_method(&self, code: &str) -> bool {
        is_by_rule(code) && !self.batch && self.actions().eq(&[McpAction::Other])
    }
}

/// Whether the refusal is for what the message asks, and so the method is not available.
fn is_by_rule(code: &str) -> bool {
    matches!(code, "no_rule" | "denied")
}

/// Revisions are dates, and so sort as text.
fn is_sessionless(body: &BufferedBody) -> bool {
    let revision = body.header(&HeaderName::from_static("mcp-protocol-version"));
    revision.is_ok_and(|revision| revision >= SESSIONLESS)
}

fn unreadable(body: &BufferedBody, why: &Refusal, code: &str, reason: &str) -> String {
    let Ok(json) = body.json() else {
        return error(Some("null"), PARSE_ERROR, code, reason);
    };
    let id = json.get("id").ok().flatten();
    let id = id.filter(|id| id.as_str().is_some() || id.as_number().is_some());
    let number = match request::is_header_mismatch(why) {
        true => HEADER_MISMATCH,
        false => INVALID_REQUEST,
    };
    error(Some(id.map_or("null", |id| id.raw())), number, code, reason)
}

/// `id` is JSON text.
fn error(id: Option<&str>, number: i32, code: &str, reason: &str) -> String {
    let id = id.map(|id| format!(r#""id":{id},"#)).unwrap_or_default();
    let error = json!({ "code": number, "message": reason, "data": { "code": code } });
    format!(r#"{{"jsonrpc":"2.0",{id}"error":{error}}}"#)
}
