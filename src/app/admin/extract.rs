//! Extractors for the API's handlers, which reject a bad request in the API's own error format.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::AdminError;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// A JSON body, whatever its content type. No body reads as `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = AdminError;

    async fn from_request(request: Request, state: &S) -> Result<Self, AdminError> {
        let bytes = Bytes::from_request(request, state).await?;
        let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        let parsed = serde_json::from_slice(if json.is_empty() { b"{}" } else { json });
        (parsed.map(Self)).map_err(|error| AdminError::bad_request(format!("in the body: {error}")))
    }
}

/// The route's one variable segment, decoded.
pub struct PathSegment(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathSegment {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, AdminError> {
        Ok(Self(Path::from_request_parts(parts, state).await?.0))
    }
}

/// The pagination parameters of a list.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PageQuery {
    pub after: String,
    pub limit: usize,
}

impl Default for PageQuery {
    fn default() -> Self {
        Self {
            after: String::new(),
            limit: DEFAULT_PAGE,
        }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for PageQuery {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, AdminError> {
        Self::of(&parts.uri)
    }
}

impl PageQuery {
    pub fn of(uri: &http::Uri) -> Result<Self, AdminError> {
        let Query(page) = Query::<Self>::try_from_uri(uri)?;
        match page.limit {
            1..=MAX_PAGE => Ok(page),
            _ => Err(AdminError::bad_request(format!(
                "`limit` is 1 to {MAX_PAGE}"
            ))),
        }
    }
    pub fn response<T: Serialize>(&self, items: &[T], key: impl Fn(&T) -> &str) -> Response {
        let next = items.last().filter(|_| items.len() == self.limit).map(key);
        Json(serde_json::json!({ "items": items, "next": next })).into_response()
    }
}
