//! An entry of `connectors` as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::spanned::Spanned;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a connector with `token`")]
#[schemars(rename = "Connector")]
pub struct ConnectorSyntax {
    /// The name of a secret, whose value the connector has in its --token-file.
    pub token: Spanned<String>,
}
