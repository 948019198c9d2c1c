//! `/v1/explain` and `/v1/roles`: dry runs against the current policy. Nothing is sent or recorded.

use axum::Json;
use axum::extract::State;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::JsonBody;
use crate::app::admin::operators::Operator;
use crate::common::Params;
use crate::config::{DryRun, DryRunOutcome, DryRunSandbox};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainRequest {
    method: String,
    url: String,
    role: Option<String>,
    #[serde(default)]
    params: Params,
    #[serde(default)]
    after: Vec<String>,
    #[serde(default)]
    headers: Vec<(String, String)>,
    #[serde(default)]
    data: String,
}

pub async fn roles(State(admin): AdminState, operator: Operator) -> Json<Value> {
    let (snapshot, visible) = (admin.gateway.snapshot.load(), operator.visible_roles());
    let roles = snapshot
        .policy
        .roles()
        .iter()
        .filter(|role| visible.covers(&role.name));
    let roles = roles.map(|role| json!({ "name": role.name, "params": role.params }));
    Json(json!({ "items": roles.collect::<Vec<_>>() }))
}

pub async fn explain(
    State(admin): AdminState,
    operator: Operator,
    JsonBody(body): JsonBody<ExplainRequest>,
) -> ApiResult<Json<Value>> {
    let snapshot = admin.gateway.snapshot.load_full();
    let policy = &snapshot.policy;
    if !(operator.visible_roles()).covers(body.role.as_deref().unwrap_or_default()) {
        return Err(AdminError::forbidden(
            "name a `role` that this operator may view",
        ));
    }
    let headers = headers(&body.headers)?;
    let has_type = headers.contains_key(CONTENT_TYPE);
    let mut dry_run = DryRun::parse(&body.method, body.url.trim(), headers, body.data.into())
        .map_err(AdminError::bad_request)?;
    // Unlike a command's `--data`, this describes a request as it is sent. Only git's is written for it.
    if let DryRun::Request(_, headers, _) = &mut dry_run
        && !has_type
        && !(headers.get(CONTENT_TYPE))
            .is_some_and(|it| it.as_bytes().starts_with(b"application/x-git-"))
    {
        headers.remove(CONTENT_TYPE);
    }
    let sandbox = DryRunSandbox::new(policy, body.role.as_deref(), body.params, &body.after)
        .map_err(AdminError::bad_request)?;
    let identities = &admin.gateway.identities;
    let unblocked = match &dry_run {
        DryRun::Request(target, ..) => identities.check_host(&target.origin().host),
        DryRun::Tunnel(host, _) => identities.check_host(host),
        DryRun::Database(target) => identities.check_host(&target.host),
        DryRun::Unreadable(_) => Ok(()),
    };
    let outcome = DryRunOutcome(unblocked.and_then(|()| dry_run.judge(policy, &sandbox).0));
    Ok(Json(json!(
        outcome.explain(policy, dry_run.note(policy, &sandbox))
    )))
}

fn headers(pairs: &[(String, String)]) -> ApiResult<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name: HeaderName = name.parse().map_err(AdminError::bad_request)?;
        let value: HeaderValue = value.parse().map_err(AdminError::bad_request)?;
        (headers.try_append(name, value)).map_err(AdminError::bad_request)?;
    }
    Ok(headers)
}
