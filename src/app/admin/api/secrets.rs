//! `/v1/secrets`: the state of each secret, and fetching one anew. No response holds a value.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::{PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right};
use crate::common::Refusal;
use crate::secrets::{SecretAction, SecretSignal};

pub async fn list(State(admin): AdminState, _: Operator, page: PageQuery) -> Response {
    let mut secrets = admin.gateway.snapshot.load().keyring.status();
    secrets.retain(|secret| secret.name > page.after);
    secrets.sort_by(|a, b| a.name.cmp(&b.name));
    secrets.truncate(page.limit);
    page.response(&secrets, |secret| &secret.name)
}

pub async fn refresh(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(name): PathSegment,
) -> ApiResult<Json<Value>> {
    let operator = operator.authorize(Right::Manage)?;
    let gateway = &admin.gateway;
    let snapshot = gateway.snapshot.load_full();
    if snapshot.keyring.spec(&name).is_none() {
        return Err(AdminError::not_found(
            "the policy has no secret of that name",
        ));
    }
    let signal = SecretSignal {
        action: SecretAction::Refresh,
        secret: name.as_str().into(),
        operator: Some(operator.into()),
    };
    signal.send(&gateway.store).await.map_err(Refusal::from)?;
    gateway.audit.record("secret", &signal);
    let fetched = snapshot.keyring.refetch(&name).await;
    Ok(Json(json!({ "name": name, "error": fetched.err() })))
}
