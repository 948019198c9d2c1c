//! Stage 2: the policy allows the request, or a person has approved it.

use super::identified::{Identified, PendingRequest, PipelineRequest, Refused};
use crate::access::approval::Approved;
use crate::common::{Refusal, boxed_cold};
use crate::policy::{ApprovalRequired, Decision, Permit};
use crate::proxy::authenticated::Subject;
use crate::proxy::quota::RequestSlot;

pub struct Permitted<'c, P> {
    request: Box<PendingRequest<'c, P>>,
    verdict: Box<PositiveVerdict>,
}

/// What was judged, and why it may go out.
pub struct PositiveVerdict {
    pub(super) subject: Subject,
    pub(super) authorization: Authorization,
    pub(super) slot: RequestSlot,
}

/// Only `policy` can make a `Permit`, and only a person's consent an `Approved`.
pub enum Authorization {
    Allowed(Permit),
    Approved(Approved),
}

impl Authorization {
    pub fn permit(&self) -> &Permit {
        match self {
            Self::Allowed(permit) => permit,
            Self::Approved(approved) => approved.permit(),
        }
    }
}

impl<'c, P: PipelineRequest> Identified<'c, P> {
    pub async fn judge(self) -> Result<Permitted<'c, P>, Refused<'c, P>> {
        let mut request = self.into_request();
        match judge(&mut request).await {
            Ok(verdict) => Ok(Permitted { request, verdict }),
            Err(refusal) => Err(Refused { request, refusal }),
        }
    }
}

impl<'c, P> Permitted<'c, P> {
    pub(super) fn into_parts(self) -> (Box<PendingRequest<'c, P>>, Box<PositiveVerdict>) {
        (self.request, self.verdict)
    }
}

async fn judge<P: PipelineRequest>(
    request: &mut PendingRequest<'_, P>,
) -> Result<Box<PositiveVerdict>, Refusal> {
    // First, so that a request that waits for its body or for approval counts against the quota.
    let (context, header_bytes) = (&request.context, request.protocol.header_bytes());
    let (gateway, sandbox) = (context.gateway(), context.sandbox());
    let slot = sandbox.request_slot(gateway, context.snapshot(), header_bytes)?;
    let (subject, authorization) = match decide(request).await? {
        (subject, Decision::Permit(permit)) => (subject, Authorization::Allowed(permit)),
        (subject, Decision::Ask(ask)) => {
            drop(subject);
            boxed_cold(wait_for_approval(request, ask)).await?
        }
    };
    Ok(Box::new(PositiveVerdict {
        subject,
        authorization,
        slot,
    }))
}

async fn decide<P: PipelineRequest>(
    request: &mut PendingRequest<'_, P>,
) -> Result<(Subject, Decision), Refusal> {
    let PendingRequest { context, protocol } = request;
    let (gateway, snapshot, sandbox) = (context.gateway(), context.snapshot(), context.sandbox());
    sandbox.confirm(gateway, snapshot, protocol.host())?;
    let (limits, policy) = (&gateway.limits, context.policy());
    limits.check_suspended(sandbox.sandbox(), policy).await?;
    let subject = protocol.subject(context).await?;
    let decision = sandbox.judge(policy, &subject, &[])?;
    Ok((subject, decision))
}

/// Holds the request for a person, then decides again, since the policy may have changed.
async fn wait_for_approval<P: PipelineRequest>(
    request: &mut PendingRequest<'_, P>,
    ask: ApprovalRequired,
) -> Result<(Subject, Authorization), Refusal> {
    request.context.begin_approval(&ask);
    let consent = request.protocol.ask(&request.context, &ask).await?;
    request.context.resume_with(consent);
    let (subject, decision) = decide(request).await?;
    let authorization = match decision {
        Decision::Permit(permit) => Authorization::Allowed(permit),
        Decision::Ask(ask) => Authorization::Approved(request.context.approve(&subject, ask)?),
    };
    Ok((subject, authorization))
}
