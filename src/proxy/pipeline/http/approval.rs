//! Holds a request that matches an `ask` rule until a person decides.

use std::sync::{Arc, OnceLock};

use super::HttpRequest;
use crate::access::approval::{self, Approval, Consent, WebhookClient};
use crate::common::{BODY_LIMIT, Refusal};
use crate::policy::{ApprovalRequired, BodyNeed};
use crate::proxy::pipeline::identified::{PipelineRequest, RequestContext};
use crate::proxy::report::{AskDetails, RequestSummary};
use crate::proxy::{Gateway, Snapshot, headers};

/// Records the request if its future is dropped, which happens when the client disconnects.
struct RecordIfAbandoned<'a> {
    context: &'a RequestContext<'a>,
    ask: &'a ApprovalRequired,
    approval_id: &'a OnceLock<Arc<str>>,
    /// `None` once the wait has ended.
    summary: Option<RequestSummary<'a>>,
}

impl HttpRequest {
    pub(super) async fn wait_for_approval(
        &mut self,
        context: &RequestContext<'_>,
        ask: &ApprovalRequired,
    ) -> Result<Consent, Refusal> {
        let max = ask.service().map_or(BODY_LIMIT, |it| it.max_body);
        self.read_body(context, BodyNeed::Whole { max }).await?;
        // The person sees the headers as they would be sent, without those named in `Connection`.
        let mut headers = self.head.headers.clone();
        headers::strip_request(&mut headers, self.target.is_websocket());
        self.search_before_approval(context, ask, &headers)?;
        let (gateway, snapshot) = (context.gateway(), context.snapshot());
        let request = approval::ApprovalRequest {
            sandbox: context.sandbox().sandbox(),
            policy: &snapshot.policy,
            ask,
            target: &self.target,
            hides_path: self.hides_path,
            is_registered: gateway.settings.sandbox.is_none() && !snapshot.policy.is_anonymous(),
            headers: &headers,
            body: self.buffered.as_deref().unwrap_or_default(),
            summary: self.parse_push(max).map(|push| push.describe()),
            masker: &snapshot.all_secrets,
        };
        let announce = |approval: &Approval| {
            let (gateway, snapshot) = (gateway.clone(), snapshot.clone());
            tokio::spawn(announce(gateway, snapshot, approval.clone()));
        };
        let approval_id = &OnceLock::new();
        let mut guard = RecordIfAbandoned {
            context,
            ask,
            approval_id,
            summary: Some(self.summary()),
        };
        let approvals = &gateway.approvals;
        let consent = approvals.hold(&request, approval_id, announce).await;
        guard.summary = None;
        consent
    }
}

impl Drop for RecordIfAbandoned<'_> {
    fn drop(&mut self) {
        if let Some(summary) = self.summary.take() {
            let mut ask = AskDetails::new(self.ask);
            ask.id = self.approval_id.get().cloned();
            let reporter = self.context.reporter(summary);
            reporter.record_abandoned(self.context.id(), &ask);
        }
    }
}

async fn announce(gateway: Arc<Gateway>, snapshot: Arc<Snapshot>, approval: Approval) {
    let Approval { id, sandbox, .. } = &approval;
    tracing::warn!(
        "a request of `{sandbox}` waits for approval {id}; see `keystile approvals watch`"
    );
    let Some(settings) = &snapshot.policy.approvals().webhook else {
        return;
    };
    let sent = async {
        let key = match &settings.secret {
            Some(name) => Some(snapshot.keyring.value(name).await?),
            None => None,
        };
        let url = snapshot.keyring.value(&settings.url).await?;
        let hook = WebhookClient {
            settings,
            url,
            key,
            dialer: &gateway.dialer,
        };
        hook.announce(&approval).await
    };
    if let Err(error) = sent.await {
        tracing::warn!("the webhook did not hear of approval {id}: {error:#}");
    }
}
