//! The routes under `/v1`, with a module for each larger resource. `openapi.json` describes them.

mod approvals;
mod blocks;
mod explain;
mod history;
mod marks;
mod oidc;
mod sandboxes;
mod secrets;
mod traffic;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post, put};
use axum::{Json, Router};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde::Serialize;
use serde_json::{Value, json};

use super::error::AdminError;
use super::operators::{Operator, Right};
use super::{Admin, operators};
use crate::access::identity::AppliedChange;
use crate::common::Refusal;

pub use traffic::Traffic;

const OPENAPI: &str = include_str!("openapi.json");
const MAX_BODY: usize = 64 * 1024;
/// Room for the largest body that rules read by default, as a JSON string.
const MAX_EXPLAINED: usize = 2 * crate::common::BODY_LIMIT;

type AdminState = State<Arc<Admin>>;
type ApiResult<T> = Result<T, AdminError>;

fn routes() -> Vec<(&'static str, MethodRouter<Arc<Admin>>)> {
    vec![
        ("/v1/openapi.json", get(description)),
        ("/v1/sandboxes", get(sandboxes::list)),
        ("/v1/sandboxes", post(sandboxes::create)),
        ("/v1/sandboxes", delete(sandboxes::revoke_all)),
        ("/v1/sandboxes/{name}", get(sandboxes::describe)),
        ("/v1/sandboxes/{name}", delete(sandboxes::revoke)),
        ("/v1/sandboxes/{name}/reinstate", post(sandboxes::reinstate)),
        ("/v1/exchange", post(sandboxes::exchange)),
        ("/v1/approvals", get(approvals::list)),
        ("/v1/approvals/{id}", get(approvals::describe)),
        ("/v1/approvals/{id}/approve", post(approvals::approve)),
        ("/v1/approvals/{id}/reject", post(approvals::reject)),
        ("/v1/approvals/reject", post(approvals::reject_all)),
        ("/v1/grants", get(approvals::grants)),
        ("/v1/grants/{id}", delete(approvals::end_grant)),
        ("/v1/requests", get(history::list)),
        ("/v1/requests/summary", get(history::summary)),
        ("/v1/marks", get(marks::list)),
        ("/v1/marks/{id}", delete(marks::clear)),
        ("/v1/blocks", get(blocks::list)),
        ("/v1/blocks/{host}", put(blocks::add)),
        ("/v1/blocks/{host}", delete(blocks::remove)),
        ("/v1/store/accept", post(accept_store)),
        ("/v1/operator", get(operators::describe)),
        ("/v1/oidc", get(oidc::settings)),
        ("/v1/oidc/token", post(oidc::token)),
        ("/v1/traffic", get(traffic::records)),
        ("/v1/traffic/summary", get(traffic::summary)),
        ("/v1/secrets", get(secrets::list)),
        ("/v1/secrets/{name}/refresh", post(secrets::refresh)),
        ("/v1/roles", get(explain::roles)),
        (
            "/v1/explain",
            post(explain::explain).layer(DefaultBodyLimit::max(MAX_EXPLAINED)),
        ),
    ]
}

pub fn router() -> Router<Arc<Admin>> {
    let add = |router: Router<_>, (path, route)| router.route(path, route);
    (routes().into_iter().fold(Router::new(), add))
        .fallback(async || AdminError::not_found("there is no such route; see /v1/openapi.json"))
        .method_not_allowed_fallback(async || {
            let why = "this route does not take that method; see /v1/openapi.json";
            AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", why)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn(run_uncancelled))
}

/// Runs the handler in its own task, so that a client's disconnect cannot cancel a change between
/// the store and the audit log.
async fn run_uncancelled(request: Request, next: Next) -> impl IntoResponse {
    let response = tokio::spawn(next.run(request)).await;
    let headers = [
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let failed = |_| StatusCode::INTERNAL_SERVER_ERROR;
    (headers, response.map_err(failed))
}

async fn description(_: Operator) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], OPENAPI)
}

async fn accept_store(State(admin): AdminState, operator: Operator) -> ApiResult<Json<Value>> {
    let operator = operator.authorize_for_all(Right::Manage)?;
    let (store, audit) = (&admin.gateway.store, &admin.gateway.audit);
    let accepted = store.check_for_loss().await.map_err(Refusal::from)?;
    if accepted {
        // This lifts a restriction, so the record comes first.
        let record = json!({ "action": "accept", "operator": operator });
        audit.commit("store", &record).await?;
        if let Err(error) = store.accept().await {
            audit.retract("store", record);
            return Err(Refusal::from(error).into());
        }
        admin.gateway.identities.refresh().await;
    }
    Ok(Json(json!({ "accepted": accepted })))
}

/// 202 means that the change is in force on this gateway but not yet in the store.
impl<T: Serialize> IntoResponse for AppliedChange<T> {
    fn into_response(self) -> Response {
        let status = match self.is_stored {
            true => StatusCode::OK,
            false => StatusCode::ACCEPTED,
        };
        (status, Json(self.value)).into_response()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The integration tests call each described operation, so equal numbers mean equal sets.
    #[test]
    fn every_route_is_described() {
        let mut served = BTreeMap::new();
        for (path, _) in routes() {
            *served.entry(path).or_default() += 1;
        }
        let description: serde_json::Value = serde_json::from_str(OPENAPI).unwrap();
        let described: BTreeMap<&str, usize> = (description["paths"].as_object().unwrap().iter())
            .map(|(path, operations)| (path.as_str(), operations.as_object().unwrap().len()))
            .collect();
        assert_eq!(served, described);
    }
}
