//! The `approvals` block: as typed, and as `policy` takes it.

use schemars::JsonSchema;
use serde::Deserialize;

use super::context::Context;
use super::error::Fault;
use super::values;
use super::yaml::At;
use crate::policy::{self, WebhookFormat};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    /// How long a client is kept waiting before it is told to retry. Default: 50s.
    hold: Option<At<String>>,
    /// When a request without an answer counts as rejected. Default: 30m.
    expire: Option<At<String>>,
    /// Where each held request is announced.
    webhook: Option<Webhook>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Webhook {
    /// The name of a secret that holds the URL.
    url: At<String>,
    /// Default: plain.
    format: Option<Format>,
    /// The name of a secret that signs each message.
    secret: Option<At<String>>,
    /// A PEM file of CA certificates to trust beside the system's.
    ca_file: Option<At<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// The request's details as JSON.
    Plain,
    /// A message for a Slack incoming webhook.
    Slack,
}

pub fn compile(typed: &Approvals, context: &mut Context) -> Result<policy::Approvals, Fault> {
    let mut approvals = policy::Approvals::default();
    if let Some(expire) = &typed.expire {
        approvals.expire = expire.read(|text| values::duration(text))?;
    }
    if let Some(hold) = &typed.hold {
        approvals.hold = match hold.as_str() {
            "0s" => Default::default(),
            _ => hold.read(|text| values::duration(text))?,
        };
    }
    if let Some(typed) = &typed.webhook {
        let mut secret = |name| context.gateway_secret(name);
        approvals.webhook = Some(policy::Webhook {
            url: secret(&typed.url)?,
            format: match typed.format {
                Some(Format::Slack) => WebhookFormat::Slack,
                Some(Format::Plain) | None => WebhookFormat::Plain,
            },
            secret: typed.secret.as_ref().map(secret).transpose()?,
            roots: context.roots(typed.ca_file.as_ref())?,
        });
    }
    Ok(approvals)
}
