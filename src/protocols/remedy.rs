//! The condition of a rule that `keystile run` suggests for a refused request.

/// What a rule suggested for a refused request needs beside its method and path. The sandbox chose
/// every name here.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RemedyCondition {
    None,
    Websocket,
    Fetch,
    Push(String),
    Force(String),
    Delete(String),
    Tool(String),
    Prompt(String),
    /// An operation type, and a root field.
    Field(&'static str, String),
}
