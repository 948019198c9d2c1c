//! `/v1/blocks`: lists, adds and removes host blocks.

use axum::extract::State;
use axum::response::Response;
use http::StatusCode;

use super::{AdminState, ApiResult};
use crate::access::identity::{AppliedChange, BlockedHost};
use crate::app::admin::extract::{PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right};

pub async fn list(State(admin): AdminState, _: Operator, page: PageQuery) -> ApiResult<Response> {
    let blocks = admin
        .gateway
        .identities
        .list_blocks(&page.after, page.limit);
    Ok(page.response(&blocks.await?, |block| &block.host))
}

pub async fn add(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(host): PathSegment,
) -> ApiResult<AppliedChange<BlockedHost>> {
    let operator = operator.authorize_for_all(Right::Manage)?;
    Ok(admin.gateway.identities.block(&host, operator).await?)
}

pub async fn remove(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(host): PathSegment,
) -> ApiResult<StatusCode> {
    let operator = operator.authorize_for_all(Right::Manage)?;
    admin.gateway.identities.unblock(&host, operator).await?;
    Ok(StatusCode::NO_CONTENT)
}
