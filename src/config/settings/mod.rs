//! The policy file as it is typed. In this folder, the names and doc comments of the types are
//! published in the JSON Schema, so a type may share its name with its compiled form.

pub mod approvals;
pub mod limits;
pub mod roles;
mod rule;
pub mod run;
pub mod secrets;
mod service;

use schemars::JsonSchema;
use serde::Deserialize;

pub use rule::{Auth, LongRule, Rule, Unless};
pub use service::{EncodedSlash, Inject, Placeholder, Service, Strip, Upstream};

use super::explain::Verdict;
use crate::common::spanned::{List, Map, Spanned, Text, present};
use approvals::Approvals;
use limits::Price;
use roles::Role;
use run::Run;
use secrets::{Secret, Vault};

/// What sandboxes may reach through a Keystile gateway, and which secrets it attaches.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Keystile policy")]
pub struct PolicyFile {
    /// The version of this format.
    #[schemars(extend("const" = 1))]
    pub version: Option<Spanned<u32>>,
    /// What happens to a host that no service lists. Default: deny.
    pub unmatched: Option<Spanned<Unmatched>>,
    /// Host names that are refused on every port, whatever else the policy says.
    pub block: List<String>,
    /// Where each secret comes from. References only, never values.
    pub secrets: Map<Spanned<Secret>>,
    /// How to reach Vault or OpenBao. What is left out comes from VAULT_* and BAO_* variables.
    pub vault: Option<Vault>,
    /// Hosts, with their rules and their secret.
    pub services: Map<Service>,
    /// Kinds of sandbox. Without this key, any client may use every service.
    #[serde(deserialize_with = "present")]
    #[schemars(with = "Map<Role>")]
    pub roles: Option<Spanned<Map<Role>>>,
    /// How requests that need a person's approval are held and announced.
    pub approvals: Approvals,
    /// For each pattern of model names, the price of a million tokens.
    pub prices: Map<Price>,
    /// Names of secrets that are planted in sandboxes, for `leak_guard` to look for.
    pub canaries: List<String>,
    /// Defaults for `keystile run`, to which its flags add.
    pub run: Option<Run>,
    /// Requests and their expected verdicts, which `keystile check` runs.
    pub tests: List<Test>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unmatched {
    /// Refuse the request.
    Deny,
    /// Hold the request until a person approves it. It carries no secret.
    Ask,
    /// Forward the request without a secret, and record it.
    Observe,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a test with `request` and `expect`")]
pub struct Test {
    /// `METHOD URL`, or `CONNECT HOST:PORT` for a tunnel.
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
