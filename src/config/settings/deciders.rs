//! An entry of `deciders` as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::spanned::{List, Spanned};

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Decider", deny_unknown_fields)]
pub struct DeciderSyntax {
    /// The name of a secret that holds the URL.
    pub url: Spanned<String>,
    /// The name of a secret that signs each call.
    pub secret: Spanned<String>,
    /// How long it has to answer, after which the request is refused. Default: 3s.
    pub timeout: Option<Spanned<String>>,
    /// What it is told beside the sandbox, method, host and path.
    #[serde(default)]
    pub send: List<RequestPart>,
    /// A PEM file of CA certificates to trust beside the system's.
    pub ca_file: Option<Spanned<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestPart {
    /// The query.
    Query,
    /// The body, which must then be JSON or text of at most 1 MiB.
    Body,
}
