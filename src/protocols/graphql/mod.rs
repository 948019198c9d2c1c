//! GraphQL over HTTP.

mod aliases;
mod document;
mod request;
mod rule;
#[cfg(test)]
mod tests;

use serde_json::json;

pub use aliases::{find_aliased, is_endpoint};
pub use document::Operation;
#[cfg(any(test, fuzzing))]
pub use document::RootField;
pub use request::read;
pub use rule::{GraphqlAction, GraphqlRule, GraphqlSyntax};

use super::RefusalBody;

pub fn refusal(code: &str, reason: &str) -> RefusalBody {
    let errors = json!({ "errors": [{ "message": reason, "extensions": { "code": code } }] });
    RefusalBody {
        status: None,
        content_type: "application/graphql-response+json",
        bytes: errors.to_string().into(),
    }
}
