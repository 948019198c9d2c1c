//! `/v1/blocks`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use http::StatusCode;

use super::Admin;
use super::api::{Page, Segment};
use super::operators::{Operator, Right};
use super::problem::Problem;
use crate::access::identity::{Applied, Block};

pub async fn list(
    State(admin): State<Arc<Admin>>,
    _: Operator,
    page: Page,
) -> Result<Response, Problem> {
    let blocks = admin.gateway.identities.blocked(&page.after, page.limit);
    Ok(page.reply(&blocks.await?, |block| &block.host))
}

pub async fn add(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(host): Segment,
) -> Result<Applied<Block>, Problem> {
    let operator = operator.acting(Right::Manage)?;
    Ok(admin.gateway.identities.block(&host, operator).await?)
}

pub async fn remove(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(host): Segment,
) -> Result<StatusCode, Problem> {
    let operator = operator.acting(Right::Manage)?;
    admin.gateway.identities.unblock(&host, operator).await?;
    Ok(StatusCode::NO_CONTENT)
}
