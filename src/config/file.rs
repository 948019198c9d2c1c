//! The policy as it is typed. Doc comments here are the descriptions in the JSON Schema.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::approvals::Approvals;
use super::judgement::Verdict;
use super::limits::{Limit, Price};
use super::roles::Role;
use super::run::Run;
use super::secrets::{Secret, Vault};
use super::yaml::{At, List, Map};
pub use crate::common::spanned::Text;
use crate::common::spanned::present;
use crate::protocols::llm::usage::Meter;
use crate::protocols::matching::BodyValues;
use crate::protocols::{GitSyntax, GraphqlSyntax, McpSyntax};
use crate::scan::leak;

/// What sandboxes may reach through a Keystile gateway, and which secrets it attaches.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Keystile policy")]
pub struct File {
    /// The version of this format.
    #[schemars(extend("const" = 1))]
    pub version: Option<At<u32>>,
    /// What happens to a host that no service lists. Default: deny.
    pub unmatched: Option<At<Unmatched>>,
    /// Host names that are refused on every port, whatever else the policy says.
    pub block: List<String>,
    /// Where each secret comes from. References only, never values.
    pub secrets: Map<At<Secret>>,
    /// How to reach Vault or OpenBao. What is left out comes from VAULT_* and BAO_* variables.
    pub vault: Option<Vault>,
    /// Hosts, with their rules and their secret.
    pub services: Map<Service>,
    /// Kinds of sandbox. Without this key, any client may use every service.
    #[serde(deserialize_with = "present")]
    #[schemars(with = "Map<Role>")]
    pub roles: Option<At<Map<Role>>>,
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

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    /// A built-in service or agent to start from. Other keys replace its own, but its deny rules stay.
    #[schemars(extend("examples" = super::preset::all().map(|p| p.name).collect::<Vec<_>>()))]
    pub preset: Option<At<String>>,
    /// `api.example.com`, `host:8443`, `http://host`, `*.example.com`, `**.example.com` or `**`.
    pub hosts: List<String>,
    /// Pass bytes on unread. A tunnel has no rules and no secret.
    pub tunnel: Option<At<bool>>,
    /// The name of an entry under `secrets`.
    pub secret: Option<At<String>>,
    /// Where the secret goes in a request. Default: bearer.
    pub inject: Option<At<Inject>>,
    /// What the sandbox holds in the secret's place.
    pub placeholder: List<Placeholder>,
    /// The default for this service's rules: inject if it has a secret, else keep.
    pub auth: Option<At<Auth>>,
    /// More places from which the sandbox's own credentials are removed.
    pub strip: Option<At<Strip>>,
    /// Let cookies pass although other credentials are removed.
    pub cookies: Option<At<bool>>,
    /// Let the secret go to an `http://` host.
    pub insecure_http: Option<At<bool>>,
    /// How the origin reads `%2F` in a path. Default: ambiguous.
    pub encoded_slash: Option<At<EncodedSlash>>,
    /// Requests that may go out.
    pub allow: List<Rule>,
    /// Requests that may go out beside those of the preset.
    pub also_allow: List<Rule>,
    /// Requests that wait for a person's approval, even if an allow rule matches.
    pub ask: List<Rule>,
    /// Requests that are refused even if another rule matches.
    pub deny: List<Rule>,
    /// Budgets and rates for this service.
    pub limits: List<Limit>,
    /// Whose usage reports `tokens` and `spend` limits read.
    pub meter: Option<At<Meter>>,
    /// Hosts that a model's vendor may be asked to contact; `**` is any. Default with a `meter`: none.
    pub vendor_fetch: List<String>,
    /// JSON keys whose text is overwritten in replies, as `key` or `parent.key`. Adds to a preset's.
    pub mask_fields: List<String>,
    /// The largest body that is held in order to read it. Default: 32MiB.
    pub max_body: Option<At<Text>>,
    /// Look for secrets in what goes out. Default: do not.
    pub leak_guard: Option<At<leak::Mode>>,
    /// How the hosts are reached.
    pub upstream: Option<Upstream>,
    /// The same as `upstream.timeouts`.
    pub timeouts: Option<At<Timeouts>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Inject {
    /// `Authorization: Bearer SECRET`.
    Bearer,
    /// The secret is the value of the header with this name.
    Header(String),
    /// Basic authentication with this user name, and the secret as password.
    Basic(String),
    /// The secret is the value of the query parameter with this name.
    Query(String),
    /// Sign the request for AWS. The secret's source is `aws`.
    Sigv4 {
        /// The name that AWS signs this service by, such as s3.
        service: String,
        /// Such as eu-west-1.
        region: String,
    },
    /// The secret replaces one segment of the path.
    Path {
        /// Which segment, counted from 1.
        segment: usize,
        /// Text that stays before the secret, as `bot` does in `/botTOKEN/`.
        #[serde(default)]
        prefix: String,
    },
    /// The secret is the value of the form field with this name.
    Form(String),
    /// The secret is the value at this JSON Pointer in the body.
    Json(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`{ env: NAME }`")]
pub struct Placeholder {
    /// The variables that `keystile env` sets.
    pub env: List<String>,
    /// Their value, for clients that check its shape. Default: keystile-placeholder.
    pub value: Option<At<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Auth {
    /// Remove the sandbox's credentials and attach the secret.
    Inject,
    /// Remove the sandbox's credentials and attach nothing.
    None,
    /// Pass on the sandbox's credentials and attach nothing.
    Keep,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Strip {
    /// Header names.
    pub headers: List<String>,
    /// Names of query parameters.
    pub query: List<String>,
    /// Names of top-level fields of a form, multipart or JSON body.
    pub body: List<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EncodedSlash {
    /// It may be data or a separator, so rules are held to both readings.
    Ambiguous,
    /// It is always data.
    Literal,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    /// HOST:PORT to dial instead. TLS still verifies the request's host.
    pub address: Option<At<String>>,
    /// Networks that may be dialled although they are not public, such as 10.20.0.0/16.
    pub networks: List<String>,
    /// A PEM file of CA certificates to trust beside the system's.
    pub ca_file: Option<At<String>>,
    /// A PEM file with the certificate chain that the gateway shows to the origin.
    pub client_cert: Option<At<String>>,
    /// A PEM file with that certificate's private key.
    pub client_key: Option<At<String>>,
    /// How long to wait for the origin.
    pub timeouts: Option<At<Timeouts>>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For name resolution, TCP and TLS together. Default: 10s.
    pub connect: Option<At<String>>,
    /// From the end of the request to the reply's headers. Default: 15m.
    pub response: Option<At<String>>,
    /// Between bytes, once the reply has begun. Default: 15m.
    pub idle: Option<At<String>>,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum Rule {
    /// Methods and a path, such as `GET|POST /v1/items/**`.
    Short(String),
    Long(Box<LongRule>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LongRule {
    /// What refusals and the audit log call this rule.
    pub name: Option<At<String>>,
    /// Methods and a path, such as `GET|POST /v1/items/**`.
    pub request: At<String>,
    /// Query parameters, each with a pattern for its value.
    #[serde(default)]
    pub query: Map<At<Text>>,
    /// Headers, each with a pattern for its value.
    #[serde(default)]
    pub headers: Map<At<Text>>,
    /// Services, of which the sandbox must already have used one.
    #[serde(default)]
    pub after: List<String>,
    /// Places in a JSON body, as JSON Pointers, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub json: Option<At<BodyValues>>,
    /// Fields of a URL-encoded body, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub form: Option<At<BodyValues>>,
    /// What a git client does.
    #[serde(default, deserialize_with = "present")]
    pub git: Option<At<GitSyntax>>,
    /// What an MCP client does.
    #[serde(default, deserialize_with = "present")]
    pub mcp: Option<At<McpSyntax>>,
    /// What a GraphQL request does.
    #[serde(default, deserialize_with = "present")]
    pub graphql: Option<At<GraphqlSyntax>>,
    /// In allow and ask: WebSocket upgrades match too. In deny: only they match.
    pub websocket: Option<bool>,
    /// In allow and ask: what becomes of credentials.
    pub auth: Option<At<Auth>>,
    /// In deny: what the agent is told. In ask: what the approver is told.
    pub message: Option<At<String>>,
    /// In ask and deny: conditions that excuse a request.
    #[serde(default)]
    pub unless: List<Unless>,
    /// In allow and ask: budgets and rates for the requests that match.
    #[serde(default)]
    pub limits: List<Limit>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "conditions, such as `request` or `query`"
)]
pub struct Unless {
    /// Methods and a path.
    pub request: Option<At<String>>,
    /// Query parameters, each with a pattern for its value.
    pub query: Map<At<Text>>,
    /// Headers, each with a pattern for its value.
    pub headers: Map<At<Text>>,
    /// Services, of which the sandbox must already have used one.
    #[serde(default)]
    pub after: List<String>,
    /// Places in a JSON body, as JSON Pointers, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub json: Option<At<BodyValues>>,
    /// Fields of a URL-encoded body, and what each must hold.
    #[serde(default, deserialize_with = "present")]
    pub form: Option<At<BodyValues>>,
    /// What a git client does.
    #[serde(default, deserialize_with = "present")]
    pub git: Option<At<GitSyntax>>,
    /// What an MCP client does.
    #[serde(default, deserialize_with = "present")]
    pub mcp: Option<At<McpSyntax>>,
    /// What a GraphQL request does.
    #[serde(default, deserialize_with = "present")]
    pub graphql: Option<At<GraphqlSyntax>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a test with `request` and `expect`")]
pub struct Test {
    /// `METHOD URL`, or `CONNECT HOST:PORT` for a tunnel.
    pub request: At<String>,
    /// The request's headers.
    #[serde(default)]
    pub headers: Map<At<Text>>,
    /// The request's body: text, or a structure to send as JSON.
    pub data: Option<serde_json::Value>,
    /// Services that the sandbox has already used.
    #[serde(default)]
    pub after: List<String>,
    /// The role that sends it. Needed if the policy has several.
    pub role: Option<At<String>>,
    /// Values for the role's `params`.
    #[serde(default)]
    pub params: Map<Text>,
    /// The verdict.
    pub expect: Verdict,
    /// The deciding rule, such as `github-api.no-payroll`.
    pub rule: Option<String>,
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RuleVisitor)
    }
}

struct RuleVisitor;

impl<'de> Visitor<'de> for RuleVisitor {
    type Value = Rule;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a rule, such as `GET /v1/**`")
    }

    fn visit_str<E>(self, text: &str) -> Result<Rule, E> {
        Ok(Rule::Short(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Rule, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(Rule::Long)
    }
}
