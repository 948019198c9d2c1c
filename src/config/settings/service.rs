//! An entry of `services` as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::inject::InjectSyntax;
use super::limits::LimitSyntax;
use super::rule::{AuthSyntax, RuleSyntax};
use crate::common::spanned::{List, Spanned, Text};
use crate::config::preset_catalog;
use crate::protocols::llm::usage::Meter;
use crate::scan::leak;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Service", default, deny_unknown_fields)]
pub struct ServiceSyntax {
    /// A built-in service or agent to start from. Other keys replace its own, but its deny rules stay.
    #[schemars(extend("examples" = preset_catalog::all().map(|p| p.name).collect::<Vec<_>>()))]
    pub preset: Option<Spanned<String>>,
    /// `api.example.com`, `host:8443`, `http://host`, `*.example.com`, `**.example.com` or `**`.
    pub hosts: List<String>,
    /// Pass bytes on unread. A tunnel has no rules and no secret.
    pub tunnel: Option<Spanned<bool>>,
    /// The hosts are PostgreSQL servers, to which the gateway logs in with the secret.
    pub postgres: Option<Spanned<PostgresSyntax>>,
    /// The name of an entry under `secrets`, or `NAME.FIELD` for one of its `fields`.
    pub secret: Option<Spanned<String>>,
    /// Where the secret goes in a request, or a list of places with a secret each. Default: bearer.
    pub inject: Option<Spanned<List<InjectSyntax>>>,
    /// What the sandbox holds in the secret's place.
    pub placeholder: List<PlaceholderSyntax>,
    /// The default for this service's rules: inject if it has a secret, else keep.
    pub auth: Option<Spanned<AuthSyntax>>,
    /// More places from which the sandbox's own credentials are removed.
    pub strip: Option<Spanned<StripSyntax>>,
    /// Let cookies pass although other credentials are removed.
    pub cookies: Option<Spanned<bool>>,
    /// Let the secret go to an `http://` host.
    pub insecure_http: Option<Spanned<bool>>,
    /// How the origin reads `%2F` in a path. Default: ambiguous.
    pub encoded_slash: Option<Spanned<EncodedSlashSyntax>>,
    /// Requests that may go out.
    pub allow: List<RuleSyntax>,
    /// Requests that may go out beside those of the preset.
    pub also_allow: List<RuleSyntax>,
    /// Requests that wait for a person's approval, even if an allow rule matches.
    pub ask: List<RuleSyntax>,
    /// Requests that are refused even if another rule matches.
    pub deny: List<RuleSyntax>,
    /// With false, a request that has no rule goes out without a secret, and is recorded as `observe`.
    pub enforce: Option<Spanned<bool>>,
    /// Budgets and rates for this service.
    pub limits: List<LimitSyntax>,
    /// Whose usage reports `tokens` and `spend` limits read.
    pub meter: Option<Spanned<Meter>>,
    /// Hosts that a model's vendor may be asked to contact; `**` is any. Default with a `meter`: none.
    pub vendor_fetch: List<String>,
    /// JSON keys whose text is overwritten in replies, as `key` or `parent.key`. Adds to a preset's.
    pub mask_fields: List<String>,
    /// The largest body that is held in order to read it. Default: 32MiB.
    pub max_body: Option<Spanned<Text>>,
    /// Look for secrets in what goes out. Default: do not.
    pub leak_guard: Option<Spanned<leak::Mode>>,
    /// How the hosts are reached.
    pub upstream: Option<UpstreamSyntax>,
    /// The same as `upstream.timeouts`.
    pub timeouts: Option<Spanned<TimeoutsSyntax>>,
}

impl ServiceSyntax {
    pub fn has_secret(&self) -> bool {
        let mut places = self.inject.iter().flat_map(|list| &list.items);
        self.secret.is_some() || places.any(|place| place.0.secret.is_some())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`{ env: NAME }`")]
#[schemars(rename = "Placeholder")]
pub struct PlaceholderSyntax {
    /// The variables that `keystile env` sets.
    pub env: List<String>,
    /// Their value, for clients that check its shape. Default: keystile-placeholder.
    pub value: Option<Spanned<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Postgres", default, deny_unknown_fields)]
pub struct PostgresSyntax {
    /// The exact names of the databases that may be used.
    pub databases: List<String>,
    /// The user to log in as, where the secret has no `username` field.
    pub user: Option<Spanned<String>>,
    /// Reach the server over verified TLS. Default: true.
    pub tls: Option<Spanned<bool>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Strip", default, deny_unknown_fields)]
pub struct StripSyntax {
    /// Header names.
    pub headers: List<String>,
    /// Names of query parameters.
    pub query: List<String>,
    /// Names of top-level fields of a form, multipart or JSON body.
    pub body: List<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "EncodedSlash", rename_all = "snake_case")]
pub enum EncodedSlashSyntax {
    /// It may be data or a separator, so rules are held to both readings.
    Ambiguous,
    /// It is always data.
    Literal,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename = "Upstream", default, deny_unknown_fields)]
pub struct UpstreamSyntax {
    /// HOST:PORT to dial instead. TLS still verifies the request's host.
    pub address: Option<Spanned<String>>,
    /// The name of a connector, which dials the host or `address` from inside its own network.
    pub via: Option<Spanned<String>>,
    /// Networks that may be dialled although they are not public, such as 10.20.0.0/16.
    pub networks: List<String>,
    /// A PEM file of CA certificates to trust beside the system's.
    pub ca_file: Option<Spanned<String>>,
    /// A PEM file with the certificate chain that the gateway shows to the origin.
    pub client_cert: Option<Spanned<String>>,
    /// A PEM file with that certificate's private key.
    pub client_key: Option<Spanned<String>>,
    /// How long to wait for the origin.
    pub timeouts: Option<Spanned<TimeoutsSyntax>>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename = "Timeouts", default, deny_unknown_fields)]
pub struct TimeoutsSyntax {
    /// For name resolution, TCP and TLS together. Default: 10s.
    pub connect: Option<Spanned<String>>,
    /// From the end of the request to the reply's headers. Default: 15m.
    pub response: Option<Spanned<String>>,
    /// Between bytes, once the reply has begun. Default: 15m.
    pub idle: Option<Spanned<String>>,
}
