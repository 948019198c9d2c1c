//! Refusals as JSON-RPC responses.

use serde_json::json;

use super::request::{self, JsonRpcMessage, McpAction, McpRequest};
use crate::common::Target;
use crate::protocols::{BufferedBody, RefusalBody};

/// From the range of error codes that JSON-RPC leaves to applications.
pub(super) const REFUSED: i32 = -31403;

pub fn refusal(target: &Target, body: &BufferedBody, reason: &str) -> Option<RefusalBody> {
    // These parameters identify the 2024 transport, which ignores the body of a POST's 200.
    let query = target.query().unwrap_or_default();
    if query.contains("sessionId=") || query.contains("session_id=") {
        return None;
    }
    Some(RefusalBody {
        status: Some(http::StatusCode::OK),
        content_type: "application/json",
        bytes: request::read(target, body).ok()?.refusal(reason)?.into(),
    })
}

impl McpRequest<'_> {
    /// A response for each request, or `None` if there are only notifications. A tool call gets a
    /// failed result, which clients show to the model; they need not show it an error.
    pub fn refusal(&self, reason: &str) -> Option<String> {
        let content = json!([{ "type": "text", "text": reason }]);
        let result = json!({ "resultType": "complete", "isError": true, "content": content });
        let error = json!({ "code": REFUSED, "message": reason });
        let answer = |JsonRpcMessage { id, actions }: &JsonRpcMessage| {
            let id = id.as_ref()?.raw();
            Some(match actions.as_slice() {
                [McpAction::Tool { .. }] => {
                    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#)
                }
                _ => format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#),
            })
        };
        let answers: Vec<_> = self.messages.iter().filter_map(answer).collect();
        match answers.join(",") {
            joined if joined.is_empty() => None,
            joined if self.batch => Some(format!("[{joined}]")),
            joined => Some(joined),
        }
    }
}
