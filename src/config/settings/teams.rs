//! `include`, and an included file, as they are written.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{RoleSyntax, ServiceSyntax, TestSyntax};
use crate::common::spanned::{List, Map, Spanned};

#[derive(JsonSchema)]
#[schemars(untagged, rename = "Include")]
pub enum IncludeSyntax {
    /// A file in the policy's folder, or a pattern such as `teams/*.yaml`. It is given nothing.
    Short(String),
    Long(Box<LongIncludeSyntax>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "LongInclude", deny_unknown_fields)]
pub struct LongIncludeSyntax {
    /// A file in the policy's folder, or a pattern such as `teams/*.yaml`.
    pub file: Spanned<String>,
    /// The secrets that it may name.
    #[serde(default)]
    pub secrets: List<String>,
    /// The policy's own services that its roles may use.
    #[serde(default)]
    pub services: List<String>,
    /// The deciders that its rules may name.
    #[serde(default)]
    pub deciders: List<String>,
    /// The connectors that its services may go through.
    #[serde(default)]
    pub connectors: List<String>,
    /// The keys that it may set although they could divert a secret.
    #[serde(default)]
    pub may_set: List<MaySet>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MaySet {
    /// A service's `address`, `networks` and `ca_file`.
    Upstream,
    /// `insecure_http`, and a database's `tls: false`.
    InsecureHttp,
    /// A role's `identify`.
    Identify,
    /// The paths of private files: `client_cert`, `client_key` and `token_file`.
    Files,
    /// A `max_body` above the default, which takes memory that all teams share.
    MaxBody,
}

/// A team's file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TeamSyntax {
    pub version: Option<Spanned<u32>>,
    pub services: Map<ServiceSyntax>,
    pub roles: Map<RoleSyntax>,
    pub tests: List<TestSyntax>,
}

impl<'de> Deserialize<'de> for IncludeSyntax {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IncludeVisitor)
    }
}

struct IncludeVisitor;

impl<'de> Visitor<'de> for IncludeVisitor {
    type Value = IncludeSyntax;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a file, such as `teams/*.yaml`, or `{ file: PATH, secrets: [NAME] }`")
    }

    fn visit_str<E>(self, text: &str) -> Result<IncludeSyntax, E> {
        Ok(IncludeSyntax::Short(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<IncludeSyntax, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(IncludeSyntax::Long)
    }
}
