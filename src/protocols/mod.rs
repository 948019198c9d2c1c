//! Reads what a request does: pure functions from bytes to facts.
//!
//! The bytes go to the origin as they came, so a fact is worth something only if the origin reads
//! them as we do. Wherever parsers are known to differ, the request is refused.

mod body;
pub mod form;
pub mod git;
pub mod graphql;
pub mod json;
pub mod llm;
pub mod mcp;
#[cfg(test)]
pub mod testing;

pub use body::Body;
pub use form::reads_as as field_reads_as;
pub use json::{Json, Number};

use crate::common::refusal::{Refusal, Why};

/// How deep JSON and GraphQL may nest.
const MAX_DEPTH: usize = 128;

/// The most messages or operations in one request.
const MAX_BATCH: usize = 1000;

/// `why` may quote the policy, but never the request, which could hold a secret.
pub fn unreadable(why: impl Into<Why>) -> Refusal {
    Refusal::UnreadableBody(why.into())
}

/// The objects that a request consists of: itself, or the items of its array.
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

/// Letter case as the most lenient parsers see it, with `ſ` for `s` and the Kelvin sign for `k`.
fn fold_case(text: &str) -> impl Iterator<Item = char> {
    let before_nul = text.chars().take_while(|&c| c != '\0');
    let dotless = before_nul.map(|c| if c == 'İ' { 'i' } else { c });
    (dotless.flat_map(char::to_uppercase)).flat_map(char::to_lowercase)
}
