//! Body protocols. Each folder owns one protocol's rule syntax, parser, matcher and form of refusal,
//! and `registry` lists them. `llm` reads model calls for a service's settings, and has no rules.
//! `postgres` is a wire protocol of its own.
//!
//! A body goes to the origin unchanged, so a verdict on it is sound only if the origin parses it as
//! we do. Wherever parsers are known to differ, the request is refused.

mod body;
pub mod form;
pub mod git;
pub mod git_ids;
pub mod graphql;
pub mod json;
pub mod llm;
pub mod matching;
pub mod mcp;
pub mod postgres;
mod registry;
mod remedy;
#[cfg(test)]
pub mod testing;

pub use body::BufferedBody;
pub use form::reads_as as field_reads_as;
pub use git::GitSyntax;
pub use graphql::GraphqlSyntax;
pub use json::Json;
pub use mcp::McpSyntax;
pub(crate) use registry::body_syntax;
pub use registry::{
    BodyCondition, BodyNeed, BodyRule, BodySyntax, ParsedRequest, Protocol, RequestAction,
    ToolFilter, find_aliased, first_remedy, may_alias_fields,
};
pub use remedy::RemedyCondition;

use crate::common::{Refusal, Why};

/// How deep a document may nest.
const MAX_DEPTH: usize = 128;

/// The most messages or operations in one request.
const MAX_BATCH: usize = 1000;

/// A refusal in a protocol's own form.
pub struct RefusalBody {
    /// Replaces the refusal's usual status, for clients that show only the body of a 200.
    pub status: Option<http::StatusCode>,
    pub content_type: &'static str,
    pub bytes: Vec<u8>,
}

/// `why` may quote the policy, but never the request, which could hold a secret.
pub fn unreadable(why: impl Into<Why>) -> Refusal {
    Refusal::UnreadableBody(why.into())
}

/// Appends a name that the client chose to the description of an action.
fn with_name(action: &str, name: &str) -> String {
    format!("{action} `{}`", crate::common::text::truncate(name, 200))
}

/// The objects of a batch: the items of an array, or else the one object.
fn batch(json: Json<'_>) -> Result<Vec<Json<'_>>, Refusal> {
    let items: Vec<_> = match json.is_array() {
        true => json.items().take(MAX_BATCH + 1).collect(),
        false => vec![json],
    };
    if items.len() > MAX_BATCH {
        let why = "its batch has more than 1,000 items";
        return Err(Refusal::BodyTooLarge(why.into()));
    }
    if items.is_empty() || !items.iter().all(|item| item.is_object()) {
        return Err(unreadable(
            "its JSON is neither an object nor a list of them",
        ));
    }
    Ok(items)
}

/// Folds case as the most lenient parsers do (`ſ` is `s`, the Kelvin sign is `k`), up to a NUL.
fn fold_case(text: &str) -> impl Iterator<Item = char> {
    let before_nul = text.chars().take_while(|&c| c != '\0');
    let dotless = before_nul.map(|c| if c == 'İ' { 'i' } else { c });
    (dotless.flat_map(char::to_uppercase)).flat_map(char::to_lowercase)
}
