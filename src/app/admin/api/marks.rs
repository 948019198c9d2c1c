//! `/v1/marks`: lists and clears sandboxes' marks.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use serde::Serialize;
use serde_json::json;

use super::{AdminState, ApiResult};
use crate::access::actor::{Actor, RoleScope};
use crate::access::marks::{self, KIND, Marks};
use crate::app::admin::Admin;
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::{PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right};
use crate::common::Refusal;

#[derive(Serialize)]
struct MarkedSandbox {
    sandbox_id: String,
    services: Marks,
}

pub async fn list(
    State(admin): AdminState,
    operator: Operator,
    page: PageQuery,
) -> ApiResult<Response> {
    let entries = admin.gateway.store.list(KIND).await;
    let mut entries = entries.map_err(Refusal::from)?;
    let roles = operator.visible_roles();
    entries.retain(|entry| entry.key > page.after && is_within(&admin, &roles, &entry.key));
    entries.sort_by(|a, b| a.key.cmp(&b.key));
    entries.truncate(page.limit);
    let marked = entries.into_iter().map(|entry| MarkedSandbox {
        sandbox_id: entry.key,
        services: entry.value,
    });
    Ok(page.response(&marked.collect::<Vec<_>>(), |marked| &marked.sandbox_id))
}

/// Needed for an identity that outlives its sandbox, such as the anonymous one or a static token.
pub async fn clear(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(id): PathSegment,
) -> ApiResult<StatusCode> {
    let Actor {
        name: operator,
        roles,
    } = operator.authorize(Right::Manage)?;
    let gateway = &admin.gateway;
    let known = marks::load(&gateway.store, &id).await;
    if known.map_err(Refusal::from)?.is_empty() || !is_within(&admin, &roles, &id) {
        return Err(AdminError::not_found("no sandbox with that id has marks"));
    }
    // This lifts a restriction, so the record comes first.
    let record = json!({ "action": "cleared", "sandbox_id": id, "operator": operator });
    gateway.audit.commit("mark", &record).await?;
    if let Err(error) = marks::forget(&gateway.store, &id).await {
        gateway.audit.retract("mark", record);
        return Err(Refusal::from(error).into());
    }
    if let Some(quota) = gateway.quotas.find(&id) {
        quota.marks.store(Arc::default());
    }
    Ok(StatusCode::NO_CONTENT)
}

fn is_within(admin: &Admin, roles: &RoleScope, sandbox_id: &str) -> bool {
    roles.covers(
        &admin
            .gateway
            .identities
            .role_of(sandbox_id)
            .unwrap_or_default(),
    )
}
