//! The routes under `/v1`, and what their handlers share. `openapi.json` describes them.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Path, Query, Request};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post, put};
use axum::{Json, Router};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::operators::Operator;
use super::problem::Problem;
use super::{
    Admin, approvals, blocks, explain, marks, operators, sandboxes, secrets, store, traffic,
};
use crate::access::identity::Applied;

const DESCRIPTION: &str = include_str!("openapi.json");
const MAX_BODY: usize = 64 * 1024;
const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

fn routes() -> Vec<(&'static str, MethodRouter<Arc<Admin>>)> {
    vec![
        ("/v1/openapi.json", get(description)),
        ("/v1/sandboxes", get(sandboxes::list)),
        ("/v1/sandboxes", post(sandboxes::create)),
        ("/v1/sandboxes/{name}", get(sandboxes::describe)),
        ("/v1/sandboxes/{name}", delete(sandboxes::revoke)),
        ("/v1/sandboxes/{name}/reinstate", post(sandboxes::reinstate)),
        ("/v1/exchange", post(sandboxes::exchange)),
        ("/v1/approvals", get(approvals::list)),
        ("/v1/approvals/{id}", get(approvals::describe)),
        ("/v1/approvals/{id}/approve", post(approvals::approve)),
        ("/v1/approvals/{id}/reject", post(approvals::reject)),
        ("/v1/marks", get(marks::list)),
        ("/v1/marks/{id}", delete(marks::clear)),
        ("/v1/blocks", get(blocks::list)),
        ("/v1/blocks/{host}", put(blocks::add)),
        ("/v1/blocks/{host}", delete(blocks::remove)),
        ("/v1/store/accept", post(store::accept)),
        ("/v1/operator", get(operators::describe)),
        ("/v1/traffic", get(traffic::records)),
        ("/v1/traffic/summary", get(traffic::summary)),
        ("/v1/secrets", get(secrets::list)),
        ("/v1/roles", get(explain::roles)),
        ("/v1/explain", post(explain::explain)),
    ]
}

pub fn router() -> Router<Arc<Admin>> {
    let add = |router: Router<_>, (path, route)| router.route(path, route);
    (routes().into_iter().fold(Router::new(), add))
        .fallback(async || Problem::not_found("there is no such route; see /v1/openapi.json"))
        .method_not_allowed_fallback(async || {
            let why = "this route does not take that method; see /v1/openapi.json";
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", why)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn(run_to_the_end))
}

/// A caller's hang-up must not stop a change between the store and the audit log.
async fn run_to_the_end(request: Request, next: Next) -> impl IntoResponse {
    let response = tokio::spawn(next.run(request)).await;
    let headers = [
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (
        headers,
        response.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR),
    )
}

async fn description(_: Operator) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], DESCRIPTION)
}

/// 202 says that the change is in force here, and still on its way to the store.
impl<T: Serialize> IntoResponse for Applied<T> {
    fn into_response(self) -> Response {
        let status = match self.is_stored {
            true => StatusCode::OK,
            false => StatusCode::ACCEPTED,
        };
        (status, Json(self.value)).into_response()
    }
}

/// A JSON body, whatever its content type. No body reads as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let bytes = Bytes::from_request(request, state).await?;
        let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        let parsed = serde_json::from_slice(if json.is_empty() { b"{}" } else { json });
        (parsed.map(Self)).map_err(|error| Problem::bad_request(format!("in the body: {error}")))
    }
}

/// The route's one variable segment, decoded.
pub struct Segment(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        Ok(Self(Path::from_request_parts(parts, state).await?.0))
    }
}

/// Which part of a list is wanted.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Page {
    pub after: String,
    pub limit: usize,
}

impl Default for Page {
    fn default() -> Self {
        Self {
            after: String::new(),
            limit: DEFAULT_PAGE,
        }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Page {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Query(page) = Query::<Self>::try_from_uri(&parts.uri)?;
        match page.limit {
            1..=MAX_PAGE => Ok(page),
            _ => Err(Problem::bad_request(format!("`limit` is 1 to {MAX_PAGE}"))),
        }
    }
}

impl Page {
    pub fn reply<T: Serialize>(&self, items: &[T], key: impl Fn(&T) -> &str) -> Response {
        let next = items.last().filter(|_| items.len() == self.limit).map(key);
        Json(serde_json::json!({ "items": items, "next": next })).into_response()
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
        let description: serde_json::Value = serde_json::from_str(DESCRIPTION).unwrap();
        let described: BTreeMap<&str, usize> = (description["paths"].as_object().unwrap().iter())
            .map(|(path, operations)| (path.as_str(), operations.as_object().unwrap().len()))
            .collect();
        assert_eq!(served, described);
    }
}
