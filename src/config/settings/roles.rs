//! The `roles` block as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::limits::LimitSyntax;
use crate::common::spanned::{List, Map, Spanned, Text};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Role", default, deny_unknown_fields)]
pub struct RoleSyntax {
    /// The names of the services that sandboxes of this role may use.
    pub services: List<String>,
    /// How a client proves that it has this role. `keystile sandbox create` always works.
    pub identify: List<IdentifySyntax>,
    /// Names that rules and per-sandbox secrets use as `${name}`. Each sandbox has its own values.
    pub params: List<String>,
    /// The longest that a sandbox lasts, such as 2h.
    pub lifetime: Option<Spanned<String>>,
    /// Budgets and rates across all its services.
    pub limits: List<LimitSyntax>,
    /// Roles of the same file that its sandboxes may create children with.
    pub children: List<String>,
    /// With false, a request that has no rule goes out without a secret, and is recorded as `observe`.
    pub enforce: Option<Spanned<bool>>,
}

/// Exactly one of `token`, `network`, `jwt` and `certificate`.
#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "`token`, `network`, `jwt` or `certificate`"
)]
#[schemars(rename = "Identify")]
pub struct IdentifySyntax {
    /// The name of a secret, whose value the client sends as its proxy password.
    pub token: Option<Spanned<String>>,
    /// A network, such as 10.8.0.0/16. Each source address in it is one sandbox.
    pub network: Option<Spanned<String>>,
    /// A signed token that the client sends as its proxy password.
    pub jwt: Option<Spanned<JwtSyntax>>,
    /// A client certificate, shown on the proxy's port under `serve --tls-cert`.
    pub certificate: Option<Spanned<CertificateSyntax>>,
}

/// Takes `ca_file`, and one of the other keys. Each name that matches is one sandbox.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Certificate", deny_unknown_fields)]
pub struct CertificateSyntax {
    /// A PEM file of the CA certificates that may issue it.
    pub ca_file: Spanned<String>,
    /// A pattern for its one URI, such as a SPIFFE id. `*` stays within a segment, and `**` spans them.
    pub uri: Option<Spanned<Text>>,
    /// A pattern for one of its DNS names.
    pub dns: Option<Spanned<Text>>,
    /// A pattern for its subject's common name.
    pub common_name: Option<Spanned<Text>>,
}

/// A claim is given by its name or, if that starts with `/`, by a JSON Pointer.
#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Jwt", deny_unknown_fields)]
pub struct JwtSyntax {
    /// The exact value of `iss`. Keys are found under it by OIDC discovery.
    pub issuer: Spanned<String>,
    /// A value that `aud` must hold.
    pub audience: Spanned<String>,
    /// A pattern for `sub`.
    pub subject: Spanned<Text>,
    /// More claims, each with a pattern for its value.
    #[serde(default)]
    pub claims: Map<Spanned<Text>>,
    /// The claim that tells sandboxes apart. Default: the pod's uid, else the subject.
    pub sandbox_claim: Option<Spanned<String>>,
    /// For each of the role's `params`, the claim that fills it.
    #[serde(default)]
    pub params: Map<Spanned<String>>,
    /// Where the issuer's keys are, in place of discovery.
    pub jwks_url: Option<Spanned<String>>,
    /// A file that holds the issuer's keys, in place of discovery.
    pub jwks_file: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust when fetching keys.
    pub ca_file: Option<Spanned<String>>,
    /// A file that holds a bearer token to send when fetching keys.
    pub token_file: Option<Spanned<String>>,
}
