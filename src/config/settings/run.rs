//! The `run` block as it is typed.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::spanned::{List, Spanned, Text};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    /// A home that outlasts the run: `project` for one for each working folder, any other name, or
    /// false for none. Default: project with an agent's preset, else none.
    pub home: Option<Spanned<Text>>,
    /// Folders and files that the command may read.
    pub read: List<String>,
    /// Folders and files that the command may change.
    pub write: List<String>,
    /// Variables to pass on, as NAME, or to set, as NAME=VALUE.
    pub env: List<String>,
    /// Ports inside that the host's loopback reaches, as PORT or HOST_PORT:PORT.
    pub publish: List<Text>,
    /// Let the command make a sandbox of its own.
    pub nested: bool,
}
