//! Stage 3: the request fits within every limit, and has an [`Exchange`].

use std::sync::Arc;

use super::identified::{PendingRequest, PipelineRequest, Refused};
use super::permitted::{Authorization, Permitted};
use crate::access::limits::LimitGuard;
use crate::common::Refusal;
use crate::policy::Permit;
use crate::proxy::exchange::{Exchange, ExchangeParams};

pub struct Admitted<'c, P>(Box<PendingRequest<'c, P>>, Authorization, Arc<Exchange>);

impl<'c, P: PipelineRequest> Permitted<'c, P> {
    pub async fn admit(self) -> Result<Admitted<'c, P>, Refused<'c, P>> {
        let (mut request, mut verdict) = self.into_parts();
        // Keep the body only if a later policy may need it to judge the open exchange again.
        let context = &request.context;
        if context.approval_id().is_none() {
            (context.sandbox()).drop_unjudged_body(context.policy(), &mut verdict.subject);
        }
        let limit_guard = match admit(&mut request, verdict.authorization.permit()).await {
            Ok(limit_guard) => limit_guard,
            Err(refusal) => return Err(Refused { request, refusal }),
        };
        // From here on the watchdog can abort the exchange, and its end is always recorded.
        let context = &request.context;
        let params = ExchangeParams {
            id: context.id(),
            arrived: context.arrived(),
            peer: context.client().peer.clone(),
            sandbox: context.sandbox().clone(),
            subject: verdict.subject,
            hides_path: request.protocol.summary().is_path_hidden(),
            approval: context.approval_id().cloned(),
            approver: context.approver().cloned(),
            bytes_head: request.protocol.bytes_head(),
            _slot: verdict.slot,
            limit_guard,
        };
        let permit = verdict.authorization.permit();
        let exchange = Exchange::begin(context.gateway(), context.snapshot(), params, permit);
        context.client().track(&exchange);
        Ok(Admitted(request, verdict.authorization, exchange))
    }
}

async fn admit<P: PipelineRequest>(
    request: &mut PendingRequest<'_, P>,
    permit: &Permit,
) -> Result<LimitGuard, Refusal> {
    let PendingRequest { context, protocol } = request;
    let limit_guard = protocol.admit(context, permit).await?;
    // Reading the body may have taken minutes, in which the sandbox may have been revoked.
    let gateway = context.gateway();
    (context.sandbox()).confirm(gateway, &gateway.snapshot.load(), protocol.host())?;
    Ok(limit_guard)
}

impl<'c, P> Admitted<'c, P> {
    pub(super) fn into_parts(self) -> (Box<PendingRequest<'c, P>>, Authorization, Arc<Exchange>) {
        (self.0, self.1, self.2)
    }
}
