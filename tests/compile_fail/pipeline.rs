//! Ways around the pipeline, each of which must fail to compile with the error that it names.
//! `main.rs` compiles this file as a module of `proxy`, so it has the access that the data path has.

use http::Response;

use super::Snapshot;
use super::client::ClientConnection;
use super::pipeline::admitted::Admitted;
use super::pipeline::http::HttpRequest;
use super::pipeline::identified::Identified;
use super::pipeline::masked::{InterimResponses, Masked, OriginResponse};
use super::pipeline::outbound::Outbound;
use super::pipeline::permitted::{Authorization, Permitted};
use super::pipeline::recorded::Recorded;
use super::session::http1::respond;
use crate::common::Body;
use crate::net::http1::Http1Server;
use crate::policy::{Decision, Permit};

/// The control: the whole sequence compiles, so the errors below come from the step left out.
async fn every_stage_in_order(
    request: Identified<'_, HttpRequest>,
    client: &ClientConnection,
    server: &mut Http1Server,
) -> Option<bool> {
    let admitted = request.judge().await.ok()?.admit().await.ok()?;
    let interim = InterimResponses::default();
    let forward = |recorded| async {
        let outbound = Outbound::inject(recorded).await?;
        outbound.send(&interim).await?.mask().await
    };
    let response = admitted.record_then(forward).await.ok()?;
    respond(client, server, response).await
}

fn sending_without_a_verdict(request: Identified<'_, HttpRequest>) {
    Outbound::inject(request); // error E0308
}

fn admitting_without_a_verdict(request: Identified<'_, HttpRequest>) {
    request.admit(); // error E0599
}

fn forging_a_permit(permit: &mut Permit) {
    permit.rule = None; // error E0616
}

fn sending_what_needs_approval(decision: Decision) -> Authorization {
    Authorization::Allowed(decision.permit()) // error E0308
}

fn changing_what_was_judged(permitted: Permitted<'_, HttpRequest>) {
    drop(permitted.verdict); // error E0616
}

fn sending_before_the_record(admitted: Admitted<'_, HttpRequest>) {
    Outbound::inject(admitted); // error E0308
}

fn forging_the_record(recorded: Recorded<'_, HttpRequest>) {
    drop(recorded.exchange); // error E0616
}

fn reaching_a_pool_directly(snapshot: &Snapshot, permit: &Permit) {
    snapshot.pools.get(permit); // error E0624
}

fn answering_with_an_unmasked_body(
    client: &ClientConnection,
    server: &mut Http1Server,
    raw: Response<Body>,
) {
    respond(client, server, raw); // error E0308
}

fn reading_a_response_before_it_is_masked(origin: OriginResponse) {
    drop(origin.response); // error E0616
}

fn calling_a_body_masked(body: Body) -> Masked {
    Masked(body) // error E0423
}
