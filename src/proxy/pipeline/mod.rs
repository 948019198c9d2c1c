//! The only path from a sandbox to an origin.
//!
//! ```text
//! Identified -> Permitted -> Admitted -> Recorded -> Outbound -> Masked
//! ```
//!
//! Each stage has its own file and private fields, and can be made only by consuming the stage
//! before it. Every [`PipelineRequest`] shares the first four. `tests/compile_fail` checks that
//! none can be skipped.

pub(super) mod admitted;
pub(super) mod http;
pub(super) mod identified;
pub(super) mod masked;
pub(super) mod outbound;
pub(super) mod permitted;
pub(super) mod postgres;
pub(super) mod recorded;
mod relay;
mod tunnel;

use std::sync::Arc;
use std::time::Instant;

use ::http::{Request, Response};
use futures_util::future::BoxFuture;

pub use masked::{InterimResponses, Masked, Upgrade};
pub use outbound::OriginPools;

use super::authenticated::AuthenticatedSandbox;
use super::client::ClientConnection;
use super::loopback::LoopbackServer;
use super::refusal_format::RefusalFormat;
use super::report::RequestSummary;
use super::scope::OriginScope;
use super::{Snapshot, headers};
use crate::common::{Body, Host, Refusal, boxed_cold};
use crate::telemetry::audit::RequestId;
use admitted::Admitted;
use http::HttpRequest;
use identified::{Identified, PipelineRequest, Refused, RequestContext};
use outbound::Outbound;
use recorded::Recorded;
use tunnel::Tunnel;

/// Forwards or refuses one HTTP request.
pub async fn request(
    client: &ClientConnection,
    scope: &OriginScope,
    request: Request<Body>,
    interim: &InterimResponses,
) -> Response<Masked> {
    let _busy = client.busy();
    if matches!(scope, OriginScope::Proxy)
        && let Some(server) = LoopbackServer::named_by(client, request.uri())
    {
        let refuse = |refusal| RefusalFormat::PLAIN.refuse(&refusal, RequestId::new());
        return match boxed_cold(server.forward(client, request)).await {
            Ok(response) => response.map(Masked::loopback),
            Err(refusal) => refuse(refusal).map(Masked::own),
        };
    }
    let (format, identified) = match identify(client, scope, request).await {
        Ok(found) => found,
        Err(response) => return response,
    };
    if identified.is_internal() {
        return boxed_cold(answer_internal(identified, format)).await;
    }
    let admitted = match admit(identified).await {
        Ok(admitted) => admitted,
        Err(refused) => return (boxed_cold(http::refuse(refused, format)).await).map(Masked::own),
    };
    match admitted.record_then(|it| forward(it, interim)).await {
        Ok(response) => response,
        Err((refusal, id)) => format.refuse(&refusal, id).map(Masked::own),
    }
}

/// Opens or refuses an opaque tunnel, which has nothing to strip, inject or mask.
pub async fn tunnel(
    client: &ClientConnection,
    sandbox: AuthenticatedSandbox,
    snapshot: Arc<Snapshot>,
    host: Host,
    port: u16,
) -> Result<Upgrade, (Refusal, RequestId)> {
    let tunnel = Tunnel { host, port };
    let identified = Identified::new(client, snapshot, sandbox, Instant::now(), tunnel);
    match admit(identified).await {
        Ok(admitted) => admitted.record_then(outbound::connect).await,
        Err(mut refused) => Err(refused.record().await),
    }
}

/// Authenticates the client and parses the `Target`, the only reading of host, method and path.
async fn identify<'c>(
    client: &'c ClientConnection,
    scope: &OriginScope,
    request: Request<Body>,
) -> Result<(RefusalFormat, Identified<'c, HttpRequest>), Response<Masked>> {
    let (arrived, (head, body)) = (Instant::now(), request.into_parts());
    let format = RefusalFormat::of(&head, scope);
    let snapshot = client.gateway.snapshot.load_full();
    let sandbox = client.sandbox_for(&snapshot, &head.headers).await;
    let target = headers::check_head(&head).and_then(|()| scope.parse(&head));
    match (sandbox, target) {
        (Ok(sandbox), Ok(target)) => {
            let request = HttpRequest::new(target, head, body);
            let identified = Identified::new(client, snapshot, sandbox, arrived, request);
            Ok((format, identified))
        }
        (ref sandbox @ Err(ref refusal), ref target)
        | (ref sandbox, ref target @ Err(ref refusal)) => {
            let unparsed = RequestSummary::unparsed(&head, scope);
            let summary = target.as_ref().map_or(unparsed, RequestSummary::target);
            let reporter = client.reporter(sandbox.as_ref().ok(), summary);
            let id = boxed_cold(reporter.refusal(refusal)).await;
            Err(format.refuse(refusal, id).map(Masked::own))
        }
    }
}

async fn answer_internal(
    identified: Identified<'_, HttpRequest>,
    format: RefusalFormat,
) -> Response<Masked> {
    let response = match http::internal::answer(identified).await {
        Ok(response) => response,
        Err(mut refused) => {
            let (refusal, id) = refused.record().await;
            format.refuse(&refusal, id)
        }
    };
    response.map(Masked::own)
}

/// Sends a request of the gateway's own in the name of the sandbox of `context`. The future is
/// boxed, since this runs inside another request's pipeline.
fn send_own<'a>(
    context: &'a RequestContext<'_>,
    request: HttpRequest,
) -> BoxFuture<'a, Result<Response<Body>, Refusal>> {
    let (client, sandbox) = (context.client(), context.sandbox().clone());
    let snapshot = client.gateway.snapshot.load_full();
    Box::pin(async move {
        let identified = Identified::new(client, snapshot, sandbox, Instant::now(), request);
        let admitted = match admit(identified).await {
            Ok(admitted) => admitted,
            Err(mut refused) => return Err(refused.record().await.0),
        };
        let interim = InterimResponses::default();
        let sent = admitted.record_then(|it| forward(it, &interim)).await;
        Ok(sent.map_err(|(refusal, _)| refusal)?.map(Body::new))
    })
}

async fn admit<P: PipelineRequest>(
    identified: Identified<'_, P>,
) -> Result<Admitted<'_, P>, Refused<'_, P>> {
    identified.judge().await?.admit().await
}

async fn forward(
    recorded: Recorded<'_, HttpRequest>,
    interim: &InterimResponses,
) -> Result<Response<Masked>, Refusal> {
    let outbound = Outbound::inject(recorded).await?;
    let response = outbound.send(interim).await?;
    response.mask().await
}
