//! The policy file as it is written. The JSON Schema publishes the doc comments in this folder, and
//! each type under its `rename`.

mod approvals;
mod connectors;
mod deciders;
mod inject;
mod limits;
mod roles;
mod rule;
mod secrets;
mod service;
mod teams;

use schemars::JsonSchema;
use serde::Deserialize;

use super::explain::Verdict;
use crate::common::spanned::{List, Map, Spanned, Text, present};

pub use approvals::*;
pub use connectors::*;
pub use deciders::*;
pub use inject::*;
pub use limits::*;
pub use roles::*;
pub use rule::*;
pub use secrets::*;
pub use service::*;
pub use teams::*;

/// What sandboxes may reach through a Keystile gateway, and which secrets it attaches.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Keystile policy")]
pub struct PolicySyntax {
    /// The version of this format.
    #[schemars(extend("const" = 1))]
    pub version: Option<Spanned<u32>>,
    /// Teams' files, each with its own services, roles and tests. With this key, every client needs a role.
    pub include: List<IncludeSyntax>,
    /// A policy in this one's folder, without secrets or roles, that must let each request out too.
    pub boundary: Option<Spanned<String>>,
    /// Services of yours that a rule's `decide` can ask about a request.
    pub deciders: Map<DeciderSyntax>,
    /// Processes of `keystile connector` that may log in, for services with `upstream.via`.
    pub connectors: Map<ConnectorSyntax>,
    /// What happens to a host that no service lists. Default: deny.
    pub unmatched: Option<Spanned<UnmatchedSyntax>>,
    /// Host names that are refused on every port, whatever else the policy says.
    pub block: List<String>,
    /// Where each secret comes from. References only, never values.
    pub secrets: Map<Spanned<SecretSyntax>>,
    /// How to reach Vault or OpenBao. What is left out comes from VAULT_* and BAO_* variables.
    pub vault: Option<VaultSyntax>,
    /// Hosts, with their rules and their secret.
    pub services: Map<ServiceSyntax>,
    /// Kinds of sandbox. Without this key, any client may use every service.
    #[serde(deserialize_with = "present")]
    #[schemars(with = "Map<RoleSyntax>")]
    pub roles: Option<Spanned<Map<RoleSyntax>>>,
    /// How requests that need a person's approval are held and announced.
    pub approvals: ApprovalsSyntax,
    /// For each pattern of model names, the price of a million tokens.
    pub prices: Map<PriceSyntax>,
    /// Names of secrets that are planted in sandboxes, for `leak_guard` to look for.
    pub canaries: List<String>,
    /// Defaults for `keystile run`, to which its flags add.
    pub run: Option<RunSyntax>,
    /// Requests and their expected verdicts, which `keystile check` runs.
    pub tests: List<TestSyntax>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "Unmatched", rename_all = "snake_case")]
pub enum UnmatchedSyntax {
    /// Refuse the request.
    Deny,
    /// Hold the request until a person approves it. It carries no secret.
    Ask,
    /// Forward the request without a secret, and record it.
    Observe,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a test with `request` and `expect`")]
#[schemars(rename = "Test")]
pub struct TestSyntax {
    /// `METHOD URL`, `CONNECT HOST:PORT` for a tunnel, or `CONNECT postgres://HOST:PORT/DATABASE`.
    pub request: Spanned<String>,
    /// The request's headers.
    #[serde(default)]
    pub headers: Map<Spanned<Text>>,
    /// The request's body: text, or a structure to send as JSON.
    pub data: Option<serde_json::Value>,
    /// Services that the sandbox has already used.
    #[serde(default)]
    pub after: List<String>,
    /// The role that sends it. Needed if the policy has several.
    pub role: Option<Spanned<String>>,
    /// Values for the role's `params`.
    #[serde(default)]
    pub params: Map<Text>,
    /// The verdict.
    pub expect: Verdict,
    /// The deciding rule, such as `github-api.no-payroll`.
    pub rule: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Run", default, deny_unknown_fields)]
pub struct RunSyntax {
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
    /// The name of a secret: an SSH key that signs the command's git commits and tags, and stays outside.
    pub sign: Option<Spanned<String>>,
}
