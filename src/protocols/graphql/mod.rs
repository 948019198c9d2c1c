//! GraphQL over HTTP.

mod aliases;
mod descriptions;
mod document;
mod refusal;
mod request;
mod rule;
#[cfg(test)]
mod tests;

pub use aliases::{find_aliased, is_endpoint};
pub use document::Operation;
#[cfg(any(test, fuzzing))]
pub use document::RootField;
pub use refusal::refusal;
pub use request::read;
pub use rule::{GraphqlAction, GraphqlRule, GraphqlSyntax};
