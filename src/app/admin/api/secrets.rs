//! `/v1/secrets`: the state of each secret, and fetching one anew. No response holds a value.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::access::actor::RoleScope;
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::{PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right};
use crate::common::Refusal;
use crate::secrets::{SecretAction, SecretSignal, resolve};

pub async fn list(State(admin): AdminState, operator: Operator, page: PageQuery) -> Response {
    let snapshot = admin.gateway.snapshot.load();
    let mut secrets = snapshot.keyring.status();
    if let RoleScope::Only(roles) = operator.visible_roles() {
        let services = roles
            .iter()
            .flat_map(|role| snapshot.policy.services_of(role));
        let sent = Vec::from_iter(
            services
                .flat_map(|it| it.injections())
                .map(|it| &*it.secret),
        );
        secrets.retain(|secret| {
            let find = |name: &str| (name == secret.name).then_some(());
            sent.iter()
                .any(|reference| resolve(reference, find).is_some())
        });
        // It may quote the parameters of another role's sandbox.
        secrets.iter_mut().for_each(|secret| secret.error = None);
    }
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
    let operator = operator.authorize_for_all(Right::Manage)?;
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
