//! `/v1/explain` and `/v1/roles`: dry runs against the current policy. Nothing is sent or recorded.

use axum::Json;
use axum::extract::State;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::error::Problem;
use crate::app::admin::extract::Body;
use crate::app::admin::operators::Operator;
use crate::common::sandbox::Params;
use crate::config::{Judgement, Persona, Trial};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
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

pub async fn roles(State(admin): AdminState, _: Operator) -> Json<Value> {
    let snapshot = admin.gateway.snapshot.load();
    let roles = snapshot.policy.roles().iter();
    let roles = roles.map(|role| json!({ "name": role.name, "params": role.params }));
    Json(json!({ "items": roles.collect::<Vec<_>>() }))
}

pub async fn explain(
    State(admin): AdminState,
    _: Operator,
    Body(asked): Body<Question>,
) -> ApiResult<Json<Value>> {
    let snapshot = admin.gateway.snapshot.load_full();
    let policy = &snapshot.policy;
    let headers = headers(&asked.headers)?;
    let trial = Trial::parse(&asked.method, asked.url.trim(), headers, asked.data.into())
        .map_err(Problem::bad_request)?;
    let persona = Persona::new(policy, asked.role.as_deref(), asked.params, &asked.after)
        .map_err(Problem::bad_request)?;
    let identities = &admin.gateway.identities;
    let unblocked = match &trial {
        Trial::Request(target, ..) => identities.check_host(&target.origin().host),
        Trial::Tunnel(host, _) => identities.check_host(host),
        Trial::Unreadable(_) => Ok(()),
    };
    let judgement = Judgement(unblocked.and_then(|()| trial.judge(policy, &persona).0));
    Ok(Json(json!(judgement.explain(policy))))
}

fn headers(pairs: &[(String, String)]) -> ApiResult<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name: HeaderName = name.parse().map_err(Problem::bad_request)?;
        let value: HeaderValue = value.parse().map_err(Problem::bad_request)?;
        (headers.try_append(name, value)).map_err(Problem::bad_request)?;
    }
    Ok(headers)
}
