//! The Model Context Protocol, in every revision from 2024-11-05 to 2026-07-28.

mod refusal;
mod request;
mod rule;
#[cfg(test)]
mod tests;
mod tool_list;

pub use refusal::refusal;
pub use request::{McpAction, McpRequest, read};
pub use rule::{McpRule, McpSyntax, ToolFilter, ToolNames};
pub use tool_list::ToolListBody;
