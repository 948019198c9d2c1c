//! Announces a new approval to a webhook, without the request's query, headers or body.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use serde_json::{Value, json};

use super::record::{Approval, rfc3339};
use crate::access::signature;
use crate::common::Secret;
use crate::common::text::printable;
use crate::net::upstream::{ApiClient, Dialer};
use crate::policy::{Webhook, WebhookFormat};

const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

/// The policy's webhook, with its secrets read.
pub struct WebhookClient<'a> {
    pub settings: &'a Webhook,
    pub url: Secret,
    pub key: Option<Secret>,
    pub dialer: &'a Arc<Dialer>,
}

impl WebhookClient<'_> {
    pub async fn announce(&self, approval: &Approval) -> anyhow::Result<()> {
        let body = match self.settings.format {
            WebhookFormat::Plain => plain(approval),
            WebhookFormat::Slack => slack(approval),
        };
        let body = body.to_string();
        for pause in RETRY_DELAYS {
            if self.post(&body).await.is_ok() {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
        }
        self.post(&body).await
    }

    #[expect(clippy::disallowed_methods, reason = "to call the webhook")]
    async fn post(&self, body: &str) -> anyhow::Result<()> {
        let url = self.url.expose().parse::<Uri>().ok();
        let url = url.context("its secret is not a URL")?;
        let api = ApiClient::new(self.dialer.clone(), &url, self.settings.roots.clone())?;
        let mut request = Request::post(url).header(CONTENT_TYPE, "application/json");
        if let Some(key) = &self.key {
            request = request.header(signature::HEADER, signature::sign(key, body));
        }
        let request = request.body(body.to_owned().into())?;
        let status = api.call(request).await?.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

fn plain(approval: &Approval) -> Value {
    json!({
        "event": "approval_requested", "id": approval.id, "sandbox": approval.sandbox,
        "sandbox_id": approval.sandbox_id, "role": approval.role, "service": approval.service,
        "rule": approval.rule, "message": approval.message, "method": approval.method,
        "url": format!("{}{}", approval.origin, approval.path),
        "expires_at": rfc3339(approval.expires),
    })
}

/// Text from a sandbox goes only in `plain_text`, where Slack creates no mentions or links.
fn slack(approval: &Approval) -> Value {
    let id = &approval.id;
    let plain = |text: String| json!({ "type": "section", "text": { "type": "plain_text", "text": printable(&text), "emoji": false } });
    let rule = approval.rule.as_deref().unwrap_or("unmatched");
    let message = (approval.message.as_ref()).map_or(String::new(), |text| format!(": {text}"));
    let commands = format!(
        "`keystile approvals show {id}`, then `approve` or `reject` it, by {}",
        rfc3339(approval.expires)
    );
    json!({
        "text": format!("A request waits for approval: {id}"),
        "unfurl_links": false,
        "blocks": [
            plain(format!("Sandbox {} ({}) asks to send", approval.sandbox, approval.role)),
            plain(format!("{} {}{}", approval.method, approval.origin, approval.path)),
            plain(format!("Rule {rule}{message}")),
            { "type": "context", "elements": [{ "type": "mrkdwn", "text": commands }] },
        ],
    })
}
