//! Compiles the `approvals` block.

use super::CompileContext;
use crate::common::spanned::Diagnostic;
use crate::config::settings::{ApprovalsSyntax, WebhookFormatSyntax};
use crate::config::values;
use crate::policy::{Approvals, Webhook, WebhookFormat};

pub fn compile(
    typed: &ApprovalsSyntax,
    context: &mut CompileContext,
) -> Result<Approvals, Diagnostic> {
    let mut approvals = Approvals::default();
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
        approvals.webhook = Some(Webhook {
            url: secret(&typed.url)?,
            format: match typed.format {
                Some(WebhookFormatSyntax::Slack) => WebhookFormat::Slack,
                Some(WebhookFormatSyntax::Plain) | None => WebhookFormat::Plain,
            },
            secret: typed.secret.as_ref().map(secret).transpose()?,
            roots: context.files.roots(typed.ca_file.as_ref())?,
        });
    }
    Ok(approvals)
}
