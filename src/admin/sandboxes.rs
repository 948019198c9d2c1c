//! `/v1/sandboxes` and `/v1/exchange`

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Admin;
use super::api::{Body, Page, Segment};
use super::operators::{Operator, Right, bearer};
use super::problem::Problem;
use crate::identity::{Issued, Order, Summary};
use crate::policy::Policy;
use crate::sandbox::Params;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    role: String,
    name: Option<String>,
    ttl: Option<String>,
    #[serde(default)]
    params: Params,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    ttl: Option<String>,
}

#[derive(Serialize)]
struct Created<'a> {
    #[serde(flatten)]
    sandbox: &'a Summary,
    token: &'a str,
    proxy_url: String,
    placeholders: Vec<Value>,
}

pub async fn list(
    State(admin): State<Arc<Admin>>,
    _: Operator,
    page: Page,
) -> Result<Response, Problem> {
    let snapshot = admin.gateway.snapshot.load_full();
    let sandboxes = (admin.gateway.identities).list(&snapshot.policy, &page.after, page.limit);
    Ok(page.reply(&sandboxes.await?, |sandbox| &sandbox.name))
}

pub async fn describe(
    State(admin): State<Arc<Admin>>,
    _: Operator,
    Segment(name): Segment,
) -> Result<Json<Summary>, Problem> {
    let snapshot = admin.gateway.snapshot.load_full();
    let sandbox = admin.gateway.identities.describe(&snapshot.policy, &name);
    Ok(Json(sandbox.await?))
}

pub async fn create(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Body(create): Body<Create>,
) -> Result<Response, Problem> {
    let operator = operator.acting(Right::Manage)?;
    let order = Order {
        role: create.role,
        name: create.name,
        ttl: create.ttl.as_deref().map(ttl).transpose()?,
        params: create.params,
    };
    let snapshot = admin.gateway.snapshot.load_full();
    let issued = (admin.gateway.identities).create(&snapshot.policy, order, operator);
    Ok(created(&admin, &snapshot.policy, &issued.await?))
}

/// The one route whose credential is a sandbox's JWT and not an operator's token.
pub async fn exchange(
    State(admin): State<Arc<Admin>>,
    headers: HeaderMap,
    Body(exchange): Body<Exchange>,
) -> Result<Response, Problem> {
    let jwt = bearer(&headers)?;
    let ttl = exchange.ttl.as_deref().map(ttl).transpose()?;
    let snapshot = admin.gateway.snapshot.load_full();
    let issued = (admin.gateway.identities).exchange(&snapshot.policy, jwt, ttl);
    Ok(created(&admin, &snapshot.policy, &issued.await?))
}

pub async fn revoke(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(name): Segment,
) -> Result<Json<Summary>, Problem> {
    let operator = operator.acting(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let sandbox = (admin.gateway.identities).revoke(&snapshot.policy, &name, operator);
    Ok(Json(sandbox.await?))
}

pub async fn reinstate(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(name): Segment,
) -> Result<StatusCode, Problem> {
    let operator = operator.acting(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let identities = &admin.gateway.identities;
    (identities.reinstate(&snapshot.policy, &name, operator)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn ttl(text: &str) -> Result<Duration, Problem> {
    (humantime::parse_duration(text).ok())
        .filter(|ttl| !ttl.is_zero())
        .ok_or_else(|| Problem::bad_request("`ttl` is a time above zero, such as 90s, 15m or 2h"))
}

#[expect(
    clippy::disallowed_methods,
    reason = "the one time that a token is shown"
)]
fn created(admin: &Admin, policy: &Policy, issued: &Issued) -> Response {
    let token = issued.token.expose();
    let placeholders = policy.placeholders(&issued.sandbox.role).into_iter();
    let created = Created {
        sandbox: &issued.sandbox,
        token,
        proxy_url: (admin.advertise).replacen("://", &format!("://sandbox:{token}@"), 1),
        placeholders: placeholders
            .map(|placeholder| json!({ "env": placeholder.env, "value": placeholder.value }))
            .collect(),
    };
    (StatusCode::CREATED, Json(created)).into_response()
}
