//! Records a refused HTTP request and builds its response.

use http::Response;
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::{BODY_TIMEOUT, HttpRequest};
use crate::common::{BODY_LIMIT, Refusal};
use crate::policy::{Protocol, Remedy};

use crate::proxy::pipeline::identified::{Refused, RequestContext};
use crate::proxy::refusal_format::RefusalFormat;

/// If rules read the body in some protocol, the response is in that protocol's error format.
pub async fn refuse(
    mut refused: Refused<'_, HttpRequest>,
    format: RefusalFormat,
) -> Response<Vec<u8>> {
    let (context, request) = (&refused.request.context, &refused.request.protocol);
    if request.is_expected(context, &refused.refusal)
        && context.sandbox().quota.allows_quiet_refusal()
    {
        refused.refusal = Refusal::Quiet(refused.refusal.into());
    }
    if let Some(observer) = context.gateway().refusal_observer.get() {
        let remedy = request.remedy(context, &refused.refusal);
        observer(context.id(), &refused.refusal, remedy);
    }
    let (refusal, id) = refused.record().await;

    let (context, request) = (&refused.request.context, &mut refused.request.protocol);
    let (sandbox, policy) = (context.sandbox(), context.policy());
    let (target, headers) = (&request.target, &request.head.headers);
    let protocol = policy.protocol(sandbox.caller(&sandbox.marks()), target, headers);
    let response = format.refuse_action(
        protocol,
        target,
        &request.buffered_body(BODY_LIMIT),
        &refusal,
        id,
    );
    // git reads no response until it has sent its whole pack.
    if protocol == Some(Protocol::Git) {
        let drain = async { while let Some(Ok(_)) = request.body.frame().await {} };
        let _ = timeout(BODY_TIMEOUT, drain).await;
    }
    response
}

impl HttpRequest {
    /// Whether an agent's preset expects this refusal. Never if the URL holds a secret or canary.
    fn is_expected(&self, context: &RequestContext<'_>, refusal: &Refusal) -> bool {
        let (snapshot, marks) = (context.snapshot(), context.sandbox().marks());
        let (caller, target) = (context.sandbox().caller(&marks), &self.target);
        (snapshot.policy).is_expected_refusal(caller, target, &self.head.headers, refusal)
            && !(snapshot.all_secrets).finds_secret(target.path_and_query().as_str().as_bytes())
    }

    fn remedy(&self, context: &RequestContext<'_>, refusal: &Refusal) -> Remedy {
        let (snapshot, marks) = (context.snapshot(), context.sandbox().marks());
        let buffered = self.buffered.as_deref().unwrap_or_default();
        // A suggested rule quotes names from the body, which must not include a secret.
        if !matches!(refusal, Refusal::NoRule { .. }) || snapshot.all_secrets.finds_secret(buffered)
        {
            return Remedy::default();
        }
        let (caller, body) = (
            context.sandbox().caller(&marks),
            self.buffered_body(BODY_LIMIT),
        );
        (snapshot.policy).remedy(caller, &self.target, &self.head.headers, &body)
    }
}
