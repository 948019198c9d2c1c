//! `/v1/blocks`: lists, adds and removes host blocks.

use axum::extract::State;
use axum::response::Response;
use http::StatusCode;

use super::{AdminState, ApiResult};
use crate::access::identity::{Applied, Block};
use crate::app::admin::extract::{Page, Segment};
use crate::app::admin::operators::{Operator, Right};

pub async fn list(State(admin): AdminState, _: Operator, page: Page) -> ApiResult<Response> {
    let blocks = admin.gateway.identities.blocked(&page.after, page.limit);
    Ok(page.reply(&blocks.await?, |block| &block.host))
}

pub async fn add(
    State(admin): AdminState,
    operator: Operator,
    Segment(host): Segment,
) -> ApiResult<Applied<Block>> {
    let operator = operator.acting(Right::Manage)?;
    Ok(admin.gateway.identities.block(&host, operator).await?)
}

pub async fn remove(
    State(admin): AdminState,
    operator: Operator,
    Segment(host): Segment,
) -> ApiResult<StatusCode> {
    let operator = operator.acting(Right::Manage)?;
    admin.gateway.identities.unblock(&host, operator).await?;
    Ok(StatusCode::NO_CONTENT)
}
