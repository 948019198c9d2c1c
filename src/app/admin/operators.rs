//! Authenticates the API's callers and checks their rights.

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::Admin;
use super::connections::AuthenticatedFlag;
use super::error::AdminError;

/// A caller with a valid token. Every operator may view.
#[derive(Clone, Serialize)]
pub struct Operator {
    pub(super) name: Arc<str>,
    pub(super) rights: Vec<Right>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Right {
    View,
    Approve,
    Manage,
}

pub async fn describe(operator: Operator) -> Json<Operator> {
    Json(operator)
}

impl Operator {
    /// Checks the right and returns the operator's name for the audit log. Every change needs that
    /// name, so none can skip the check.
    pub fn authorize(&self, right: Right) -> Result<&str, AdminError> {
        if self.rights.contains(&right) {
            return Ok(&self.name);
        }
        let right = match right {
            Right::View => "view",
            Right::Approve => "approve",
            Right::Manage => "manage",
        };
        let why = format!("the operator `{}` lacks the right `{right}`", self.name);
        Err(AdminError::new(StatusCode::FORBIDDEN, "forbidden", why))
    }
}

impl FromRequestParts<Arc<Admin>> for Operator {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self, AdminError> {
        let operator = admin.credentials.find(bearer(&parts.headers)?).await;
        let operator = operator
            .ok_or_else(|| AdminError::unauthenticated("the token is not an operator's"))?;
        if let Some(authenticated) = parts.extensions.get::<AuthenticatedFlag>() {
            authenticated.set();
        }
        Ok(operator)
    }
}

pub fn bearer(headers: &HeaderMap) -> Result<&str, AdminError> {
    let value = (headers.get(AUTHORIZATION)).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(AdminError::unauthenticated(
            "send a token as `Authorization: Bearer TOKEN`",
        )),
    }
}
