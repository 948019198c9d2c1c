//! Stage 4: the operating system has the `request` record. No lookup, connection or byte for the
//! origin comes before it.

use std::pin::pin;
use std::sync::Arc;

use super::admitted::Admitted;
use super::identified::{PendingRequest, PipelineRequest, RequestContext};
use super::permitted::Authorization;
use crate::access::approval::Consent;
use crate::common::{Refusal, boxed_cold};
use crate::policy::Permit;
use crate::proxy::exchange::Exchange;
use crate::telemetry::audit::RequestId;

pub struct Recorded<'c, P> {
    request: Box<PendingRequest<'c, P>>,
    authorization: Authorization,
    exchange: Arc<Exchange>,
}

/// Uses up a person's approval if the request may have reached its origin, even if the client has
/// disconnected since.
struct ConsentGuard<'a> {
    consent: Option<Box<Consent>>,
    exchange: &'a Exchange,
}

impl<'c, P: PipelineRequest> Admitted<'c, P> {
    /// Writes the record and then runs `forward`. Both are cancelled if the exchange is aborted.
    pub async fn record_then<T, F: Future<Output = Result<T, Refusal>>>(
        self,
        forward: impl FnOnce(Recorded<'c, P>) -> F,
    ) -> Result<T, (Refusal, RequestId)> {
        let (mut request, authorization, exchange) = self.into_parts();
        let mut guard = ConsentGuard {
            consent: request.context.take_consent(),
            exchange: &exchange,
        };
        let forwarded = async {
            exchange.record(request.context.snapshot()).await?;
            let exchange = exchange.clone();
            forward(Recorded {
                request,
                authorization,
                exchange,
            })
            .await
        };
        let result = exchange.until_aborted(pin!(forwarded)).await;
        // A request that never reached its origin may be retried without a new approval.
        if let Some(consent) = guard.consent.take_if(|_| !exchange.was_sent()) {
            boxed_cold(consent.give_back()).await;
        }
        result.map_err(|refusal| (refusal, exchange.id()))
    }
}

impl<'c, P> Recorded<'c, P> {
    pub(super) fn parts(&mut self) -> (&RequestContext<'c>, &mut P, &Permit, &Arc<Exchange>) {
        let PendingRequest { context, protocol } = &mut *self.request;
        (
            context,
            protocol,
            self.authorization.permit(),
            &self.exchange,
        )
    }
}

impl Drop for ConsentGuard<'_> {
    fn drop(&mut self) {
        if let Some(consent) = self.consent.take_if(|_| self.exchange.was_sent()) {
            consent.spend();
        }
    }
}
