//! `/v1/sandboxes` and `/v1/exchange`: creates, lists and revokes sandbox identities.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use http::{HeaderMap, StatusCode, Uri};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::access::identity::{AppliedChange, CreateSandbox, IssuedToken, SandboxSummary};
use crate::access::limits;
use crate::app::admin::Admin;
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::{JsonBody, PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right, bearer};
use crate::common::limit::Limit;
use crate::common::{Labels, Params, Refusal, Sandbox, Secret};
use crate::policy::Policy;
use crate::secrets::SupplyError;

/// How many sandboxes' counts are read from the store at once.
const MAX_CONCURRENT_READS: usize = 32;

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
    #[serde(default)]
    labels: Labels,
    /// Read by `supplied_values`, since serde's errors would quote a value.
    #[serde(default)]
    secrets: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "struct Exchange")]
pub struct ExchangeJwt {
    ttl: Option<String>,
}

/// The `role` and `label` parameters of a query.
#[derive(Default)]
struct Selection {
    role: Option<String>,
    labels: Vec<(String, String)>,
}

impl Selection {
    /// Returns the rest of the query too.
    fn of(uri: &Uri) -> ApiResult<(Self, Uri)> {
        let (mut selection, mut rest) = (
            Self::default(),
            form_urlencoded::Serializer::new(String::new()),
        );
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            match (&*name, value.split_once('=')) {
                ("role", _) if selection.role.is_none() => selection.role = Some(value.into()),
                ("label", Some((key, value))) => selection.labels.push((key.into(), value.into())),
                ("role" | "label", _) => {
                    return Err(AdminError::bad_request(
                        "give one `role`, and each `label` as KEY=VALUE",
                    ));
                }
                _ => drop(rest.append_pair(&name, &value)),
            }
        }
        let rest = format!("/?{}", rest.finish()).parse();
        Ok((selection, rest.map_err(AdminError::bad_request)?))
    }

    fn matches(&self, sandbox: &Sandbox) -> bool {
        self.role
            .as_ref()
            .is_none_or(|role| **role == *sandbox.role)
            && (self.labels.iter()).all(|(key, value)| sandbox.labels.get(key) == Some(value))
    }
}

#[derive(Serialize)]
struct SandboxWithUsage<'a> {
    #[serde(flatten)]
    sandbox: &'a SandboxSummary,
    limits: Vec<limits::LimitReport>,
    suspended: bool,
}

pub async fn list(State(admin): AdminState, operator: Operator, uri: Uri) -> ApiResult<Response> {
    let (selection, rest) = Selection::of(&uri)?;
    let (page, roles) = (PageQuery::of(&rest)?, operator.visible_roles());
    let is_wanted = |sandbox: &Sandbox| roles.covers(&sandbox.role) && selection.matches(sandbox);
    let snapshot = admin.gateway.snapshot.load_full();
    let sandboxes =
        (admin.gateway.identities).list(&snapshot.policy, is_wanted, &page.after, page.limit);
    let sandboxes = sandboxes.await?;
    let mut items = Vec::new();
    for chunk in sandboxes.chunks(MAX_CONCURRENT_READS) {
        let read = |sandbox| with_usage(&admin, &snapshot.policy, sandbox);
        items.extend(try_join_all(chunk.iter().map(read)).await?);
    }
    Ok(page.response(&items, |item| &item.sandbox.name))
}

pub async fn describe(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(name): PathSegment,
) -> ApiResult<Response> {
    let (snapshot, roles) = (admin.gateway.snapshot.load_full(), operator.visible_roles());
    let sandbox = (admin.gateway.identities).describe(&snapshot.policy, &roles, &name);
    let sandbox = sandbox.await?;
    Ok(Json(with_usage(&admin, &snapshot.policy, &sandbox).await?).into_response())
}

async fn with_usage<'a>(
    admin: &Admin,
    policy: &Policy,
    sandbox: &'a SandboxSummary,
) -> Result<SandboxWithUsage<'a>, Refusal> {
    let limits = admin.gateway.limits.report(&sandbox.sandbox, policy);
    let limits = limits.await?;
    let checked = admin
        .gateway
        .limits
        .check_suspended(&sandbox.sandbox, policy)
        .await;
    let suspended = checked.is_err_and(|refusal| refusal.code() == "sandbox_suspended");
    Ok(SandboxWithUsage {
        sandbox,
        limits,
        suspended,
    })
}

pub async fn create(
    State(admin): AdminState,
    operator: Operator,
    JsonBody(create): JsonBody<Create>,
) -> ApiResult<Response> {
    let operator = &operator.authorize(Right::Manage)?;
    // First, since the errors below describe the role.
    if !operator.roles.covers(&create.role) {
        return Err(AdminError::forbidden(
            "this operator may not manage that role",
        ));
    }
    let snapshot = admin.gateway.snapshot.load_full();
    let supplied = supplied_values(&create.secrets)?;
    let supplied = snapshot.keyring.check_supplied(supplied)?;
    let request = CreateSandbox {
        limits: lowered_limits(&snapshot.policy, &create)?,
        role: create.role,
        name: create.name,
        ttl: create.ttl.as_deref().map(ttl).transpose()?,
        params: create.params,
        labels: create.labels,
    };
    let issued = (admin.gateway.identities).create(&snapshot.policy, request, operator);
    let issued = issued.await?;
    let (id, identities) = (&issued.sandbox.id, &admin.gateway.identities);
    if let Err(error) = snapshot.keyring.supply(id, supplied).await {
        identities.revoke(&snapshot.policy, id, operator).await?;
        return Err(error.into());
    }
    Ok(created_response(&admin, &snapshot.policy, &issued))
}

fn supplied_values(secrets: &Value) -> ApiResult<Vec<(&str, Secret)>> {
    let pairs = match secrets {
        Value::Null => Some(Vec::new()),
        Value::Object(values) => (values.iter())
            .map(|(name, value)| Some((name.as_str(), Secret::new(value.as_str()?))))
            .collect(),
        _ => None,
    };
    pairs.ok_or_else(|| {
        AdminError::bad_request("`secrets` is an object with a string for each name")
    })
}

impl From<SupplyError> for AdminError {
    fn from(error: SupplyError) -> Self {
        match error {
            SupplyError::Invalid(why) => Self::bad_request(why),
            SupplyError::Refused(refusal) => refusal.into(),
            SupplyError::Key(why) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "secret_unavailable", why)
            }
        }
    }
}

/// The one route whose credential is a sandbox's JWT and not an operator's token.
pub async fn exchange(
    State(admin): AdminState,
    headers: HeaderMap,
    JsonBody(exchange): JsonBody<ExchangeJwt>,
) -> ApiResult<Response> {
    let jwt = bearer(&headers)?;
    let ttl = exchange.ttl.as_deref().map(ttl).transpose()?;
    let snapshot = admin.gateway.snapshot.load_full();
    let issued = (admin.gateway.identities).exchange(&snapshot.policy, jwt, ttl);
    Ok(created_response(&admin, &snapshot.policy, &issued.await?))
}

pub async fn revoke(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(name): PathSegment,
) -> ApiResult<AppliedChange<SandboxSummary>> {
    let operator = &operator.authorize(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let sandbox = (admin.gateway.identities).revoke(&snapshot.policy, &name, operator);
    Ok(sandbox.await?)
}

pub async fn revoke_all(
    State(admin): AdminState,
    operator: Operator,
    uri: Uri,
) -> ApiResult<AppliedChange<Value>> {
    let operator = &operator.authorize(Right::Manage)?;
    let (selection, rest) = Selection::of(&uri)?;
    if rest.query() != Some("") || (selection.role.is_none() && selection.labels.is_empty()) {
        return Err(AdminError::bad_request(
            "select the sandboxes by `role`, `label` or both, and by nothing else",
        ));
    }
    let snapshot = admin.gateway.snapshot.load_full();
    let is_wanted = |sandbox: &Sandbox| selection.matches(sandbox);
    let revoked = (admin.gateway.identities).revoke_all(&snapshot.policy, is_wanted, operator);
    let AppliedChange { value, is_stored } = revoked.await;
    if value.is_empty() && is_stored {
        return Err(AdminError::not_found(
            "no live sandbox that you may manage matches",
        ));
    }
    Ok(AppliedChange {
        value: json!({ "items": value }),
        is_stored,
    })
}

pub async fn reinstate(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(name): PathSegment,
) -> ApiResult<StatusCode> {
    let operator = &operator.authorize(Right::Manage)?;
    let snapshot = admin.gateway.snapshot.load_full();
    let identities = &admin.gateway.identities;
    (identities.reinstate(&snapshot.policy, &name, operator)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn lowered_limits(policy: &Policy, create: &Create) -> ApiResult<Vec<Arc<Limit>>> {
    let of_role = policy.role(&create.role).map(|role| role.limits.as_slice());
    let each = create.limits.iter().map(|(key, value)| {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        limits::parse_override(of_role.unwrap_or_default(), key, &text)
            .map_err(AdminError::bad_request)
    });
    each.collect()
}

fn ttl(text: &str) -> ApiResult<Duration> {
    let why = "`ttl` is a time above zero, such as 90s, 15m or 2h";
    let ttl = humantime::parse_duration(text)
        .ok()
        .filter(|ttl| !ttl.is_zero());
    ttl.ok_or_else(|| AdminError::bad_request(why))
}

fn created_response(admin: &Admin, policy: &Policy, issued: &IssuedToken) -> Response {
    let created = issued.response(policy, &admin.gateway.settings.advertise);
    (StatusCode::CREATED, Json(created)).into_response()
}
