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
    /// `T: 'static` keeps `forward` from returning the request, to send it after the approval has
    /// been released.
    pub async fn record_then<T: 'static, F: Future<Output = Result<T, Refusal>>>(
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
            let recorded = Recorded {
                request,
                authorization,
                exchange,
            };
            forward(recorded).await
        };
        let result = exchange.until_aborted(pin!(forwarded)).await;
        let result = result.map_err(|refusal| (refusal, exchange.id()));
        // A request that never reached its origin may be retried without a new approval.
        let unspent = guard.consent.take_if(|_| !exchange.was_sent());
        // First, so that the `response` record and the freed limits do not wait for the store.
        drop(guard);
        drop(exchange);
        if let Some(consent) = unspent {
            boxed_cold(consent.give_back()).await;
        }
        result
    }
}

impl<'c, P> Recorded<'c, P> {
    pub(super) fn parts(&mut self) -> (&RequestContext<'c>, &mut P, &Permit, &Arc<Exchange>) {
        let PendingRequest { context, protocol } = &mut *self.request;
        let permit = self.authorization.permit();
        (context, protocol, permit, &self.exchange)
    }
}

impl Drop for ConsentGuard<'_> {
    fn drop(&mut self) {
        if let Some(consent) = self.consent.take_if(|_| self.exchange.was_sent()) {
            consent.spend();
        }
    }
}
