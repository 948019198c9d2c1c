//! The `approvals` block as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::spanned::Spanned;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Approvals", default, deny_unknown_fields)]
pub struct ApprovalsSyntax {
    /// How long a client is kept waiting before it is told to retry. Default: 50s.
    pub hold: Option<Spanned<String>>,
    /// When a request without an answer counts as rejected. Default: 30m.
    pub expire: Option<Spanned<String>>,
    /// Where each held request is announced.
    pub webhook: Option<WebhookSyntax>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Webhook", deny_unknown_fields)]
pub struct WebhookSyntax {
    /// The name of a secret that holds the URL.
    pub url: Spanned<String>,
    /// Default: plain.
    pub format: Option<WebhookFormatSyntax>,
    /// The name of a secret that signs each message.
    pub secret: Option<Spanned<String>>,
    /// A PEM file of CA certificates to trust beside the system's.
    pub ca_file: Option<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Format", rename_all = "snake_case")]
pub enum WebhookFormatSyntax {
    /// The request's details as JSON.
    Plain,
    /// A message for a Slack incoming webhook.
    Slack,
}
