//! `/v1/oidc`: the two steps of a sign-in that the console and `keystile sign-in` cannot do alone.
//! Neither needs a token.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::Admin;
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::JsonBody;
use crate::app::admin::oidc::{CodeGrant, Oidc};
use crate::app::admin::operators::Operator;

pub async fn settings(State(admin): AdminState) -> ApiResult<Json<Value>> {
    let Some(oidc) = &admin.oidc else {
        return Ok(Json(json!({ "enabled": false })));
    };
    let endpoints = oidc.endpoints().await.map_err(issuer_failed)?;
    Ok(Json(json!({
        "enabled": true,
        "issuer": endpoints.issuer,
        "authorization_endpoint": endpoints.authorization_endpoint,
        "client_id": oidc.settings.client_id,
        "scope": oidc.settings.scope,
    })))
}

pub async fn token(
    State(admin): AdminState,
    JsonBody(grant): JsonBody<CodeGrant>,
) -> ApiResult<Json<Value>> {
    let token = enabled(&admin)?
        .redeem(&grant)
        .await
        .map_err(issuer_failed)?;
    let operator = Operator::with_token(&admin, &token).await?;
    let record = json!({ "action": "sign_in", "operator": operator.name });
    admin.gateway.audit.commit("operator", &record).await?;
    Ok(Json(json!({ "token": token })))
}

fn enabled(admin: &Admin) -> ApiResult<&Oidc> {
    (admin.oidc.as_ref()).ok_or_else(|| AdminError::not_found("the gateway has no --oidc-issuer"))
}

fn issuer_failed(error: anyhow::Error) -> AdminError {
    let why = format!("the sign-in failed at the issuer: {error:#}");
    AdminError::new(StatusCode::BAD_GATEWAY, "upstream_failed", why)
}
