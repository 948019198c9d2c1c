//! `/v1/sandboxes` and `/v1/exchange`: creates, lists and revokes sandbox identities.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::access::identity::{Applied, Issued, Order, Summary};
use crate::access::limits;
use crate::app::admin::Admin;
use crate::app::admin::error::Problem;
use crate::app::admin::extract::{Body, Page, Segment};
use crate::app::admin::operators::{Operator, Right, bearer};
use crate::common::limit::Limit;
use crate::common::refusal::Refusal;
use crate::common::sandbox::Params;
use crate::policy::Policy;

/// How many sandboxes' counts are read from the store at once.
const AT_ONCE: usize = 32;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    role: String,
    name: Option<String>,
    ttl: Option<String>,
    #[serde(default)]
    params: Params,
    #[serde(default)]
    limits: BTreeMap<String, Value>,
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

#[derive(Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    sandbox: &'a Summary,
    limits: Vec<limits::Use>,
}

pub async fn list(State(admin): AdminState, _: Operator, page: Page) -> ApiResult<Response> {
    let snapshot = admin.gateway.snapshot.load_full();
    let sandboxes = (admin.gateway.identities).list(&snapshot.policy, &page.after, page.limit);
    let sandboxes = sandboxes.await?;
    let mut items = Vec::new();
    for some in sandboxes.chunks(AT_ONCE) {
        let each = some
            .iter()
            .map(|one| with_use(&admin, &snapshot.policy, one));
        items.extend(try_join_all(each).await?);
    }
    Ok(page.reply(&items, |item| &item.sandbox.name))
}

pub async fn describe(
    State(admin): AdminState,
    _: Operator,
    Segment(name): Segment,
) -> ApiResult<Response> {
    let snapshot = admin.gateway.snapshot.load_full();
    let sandbox = admin.gateway.identities.describe(&snapshot.policy, &name);
    let sandbox = sandbox.await?;
    Ok(Json(with_use(&admin, &snapshot.policy, &sandbox).await?).into_response())
}

async fn with_use<'a>(
    admin: &Admin,
    policy: &Policy,
    sandbox: &'a Summary,
) -> Result<Described<'a>, Refusal> {
    let limits = admin.gateway.limits.report(&sandbox.sandbox, policy);
    let limits = limits.await?;
    Ok(Described { sandbox, limits })
}

pub async fn create(
    State(admin): AdminState,
    operator: Operator,
    Body(create): Body<Create>,
) -> ApiResult<Response> {
    let operator = operator.acting(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let order = Order {
        limits: lowered(&snapshot.policy, &create)?,
        role: create.role,
        name: create.name,
        ttl: create.ttl.as_deref().map(ttl).transpose()?,
        params: create.params,
    };
    let issued = (admin.gateway.identities).create(&snapshot.policy, order, operator);
    Ok(created(&admin, &snapshot.policy, &issued.await?))
}

/// The one route whose credential is a sandbox's JWT and not an operator's token.
pub async fn exchange(
    State(admin): AdminState,
    headers: HeaderMap,
    Body(exchange): Body<Exchange>,
) -> ApiResult<Response> {
    let jwt = bearer(&headers)?;
    let ttl = exchange.ttl.as_deref().map(ttl).transpose()?;
    let snapshot = admin.gateway.snapshot.load_full();
    let issued = (admin.gateway.identities).exchange(&snapshot.policy, jwt, ttl);
    Ok(created(&admin, &snapshot.policy, &issued.await?))
}

pub async fn revoke(
    State(admin): AdminState,
    operator: Operator,
    Segment(name): Segment,
) -> ApiResult<Applied<Summary>> {
    let operator = operator.acting(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let sandbox = (admin.gateway.identities).revoke(&snapshot.policy, &name, operator);
    Ok(sandbox.await?)
}

pub async fn reinstate(
    State(admin): AdminState,
    operator: Operator,
    Segment(name): Segment,
) -> ApiResult<StatusCode> {
    let operator = operator.acting(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let identities = &admin.gateway.identities;
    (identities.reinstate(&snapshot.policy, &name, operator)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn lowered(policy: &Policy, create: &Create) -> ApiResult<Vec<Arc<Limit>>> {
    let of_role = policy.role(&create.role).map(|role| role.limits.as_slice());
    let each = create.limits.iter().map(|(key, value)| {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        limits::lower(of_role.unwrap_or_default(), key, &text).map_err(Problem::bad_request)
    });
    each.collect()
}

fn ttl(text: &str) -> ApiResult<Duration> {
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
