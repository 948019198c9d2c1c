//! A rule of `allow`, `ask` or `deny` as it is written.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::limits::LimitSyntax;
use crate::common::spanned::{List, Map, Spanned, Text, present};
use crate::protocols::matching::BodyValues;
use crate::protocols::{GitSyntax, GraphqlSyntax, McpSyntax};

#[derive(JsonSchema)]
#[schemars(untagged, rename = "Rule")]
pub enum RuleSyntax {
    /// Methods and a path, such as `GET|POST /v1/items/**`.
    Short(String),
    Long(Box<LongRuleSyntax>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "LongRule", deny_unknown_fields)]
pub struct LongRuleSyntax {
    /// What refusals and the audit log call this rule.
    pub name: Option<Spanned<String>>,
    /// Methods and a path, such as `GET|POST /v1/items/**`.
    pub request: Spanned<String>,
    /// Query parameters, each with a pattern for its value.
    #[serde(default)]
    pub query: Map<Spanned<Text>>,
    /// Headers, each with a pattern for its value.
    #[serde(default)]
    pub headers: Map<Spanned<Text>>,
    /// Services, of which the sandbox must already have used one.
    #[serde(default)]
    pub after: List<String>,
    /// Places in a JSON body, as JSON Pointers, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub json: Option<Spanned<BodyValues>>,
    /// Fields of a URL-encoded body, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub form: Option<Spanned<BodyValues>>,
    /// What a git client does.
    #[serde(default, deserialize_with = "present")]
    pub git: Option<Spanned<GitSyntax>>,
    /// What an MCP client does.
    #[serde(default, deserialize_with = "present")]
    pub mcp: Option<Spanned<McpSyntax>>,
    /// What a GraphQL request does.
    #[serde(default, deserialize_with = "present")]
    pub graphql: Option<Spanned<GraphqlSyntax>>,
    /// In allow and ask: WebSocket upgrades match too. In deny: only they match.
    pub websocket: Option<bool>,
    /// In allow and ask: what becomes of credentials.
    pub auth: Option<Spanned<AuthSyntax>>,
    /// In deny: what the agent is told. In ask: what the approver is told.
    pub message: Option<Spanned<String>>,
    /// In ask and deny: conditions that excuse a request.
    #[serde(default)]
    pub unless: List<UnlessSyntax>,
    /// In allow and ask: budgets and rates for the requests that match.
    #[serde(default)]
    pub limits: List<LimitSyntax>,
    /// In allow and ask: an entry of `deciders` that must agree to the requests that match.
    pub decide: Option<Spanned<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "conditions, such as `request` or `query`"
)]
#[schemars(rename = "Unless")]
pub struct UnlessSyntax {
    /// Methods and a path.
    pub request: Option<Spanned<String>>,
    /// Query parameters, each with a pattern for its value.
    pub query: Map<Spanned<Text>>,
    /// Headers, each with a pattern for its value.
    pub headers: Map<Spanned<Text>>,
    /// Services, of which the sandbox must already have used one.
    #[serde(default)]
    pub after: List<String>,
    /// Places in a JSON body, as JSON Pointers, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub json: Option<Spanned<BodyValues>>,
    /// Fields of a URL-encoded body, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub form: Option<Spanned<BodyValues>>,
    /// What a git client does.
    #[serde(default, deserialize_with = "present")]
    pub git: Option<Spanned<GitSyntax>>,
    /// What an MCP client does.
    #[serde(default, deserialize_with = "present")]
    pub mcp: Option<Spanned<McpSyntax>>,
    /// What a GraphQL request does.
    #[serde(default, deserialize_with = "present")]
    pub graphql: Option<Spanned<GraphqlSyntax>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "Auth", rename_all = "snake_case")]
pub enum AuthSyntax {
    /// Remove the sandbox's credentials and attach the secret.
    Inject,
    /// Remove the sandbox's credentials and attach nothing.
    None,
    /// Pass on the sandbox's credentials and attach nothing.
    Keep,
}

impl<'de> Deserialize<'de> for RuleSyntax {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RuleVisitor)
    }
}

struct RuleVisitor;

impl<'de> Visitor<'de> for RuleVisitor {
    type Value = RuleSyntax;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a rule, such as `GET /v1/**`")
    }

    fn visit_str<E>(self, text: &str) -> Result<RuleSyntax, E> {
        Ok(RuleSyntax::Short(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<RuleSyntax, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(RuleSyntax::Long)
    }
}
