//! `/v1/approvals`: lists and decides held requests.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use serde::Deserialize;

use super::{AdminState, ApiResult};
use crate::access::approval::{ApprovalDetails, ApprovalError, OperatorDecision};
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::{JsonBody, PageQuery, PathSegment};
use crate::app::admin::operators::{Operator, Right};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Approve {
    r#for: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reject {
    reason: Option<String>,
}

pub async fn list(
    State(admin): AdminState,
    operator: Operator,
    page: PageQuery,
) -> ApiResult<Response> {
    let roles = operator.visible_roles();
    let waiting = admin
        .gateway
        .approvals
        .list(&roles, &page.after, page.limit);
    Ok(page.response(&waiting.await?, |approval| &approval.id))
}

pub async fn describe(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(id): PathSegment,
) -> ApiResult<Json<ApprovalDetails>> {
    Ok(Json(
        admin
            .gateway
            .approvals
            .describe(&operator.visible_roles(), &id)
            .await?,
    ))
}

pub async fn approve(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(id): PathSegment,
    JsonBody(body): JsonBody<Approve>,
) -> ApiResult<Json<ApprovalDetails>> {
    let operator = &operator.authorize(Right::Approve)?;
    let time = body.r#for.as_deref().map(humantime::parse_duration);
    let invalid = |_| AdminError::bad_request("`for` is a duration, such as 15m");
    let decision = OperatorDecision::Approve(time.transpose().map_err(invalid)?);
    let approval = admin.gateway.approvals.decide(&id, decision, operator);
    Ok(Json(approval.await?))
}

pub async fn reject(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(id): PathSegment,
    JsonBody(body): JsonBody<Reject>,
) -> ApiResult<Json<ApprovalDetails>> {
    let operator = &operator.authorize(Right::Approve)?;
    let decision = OperatorDecision::Reject(body.reason);
    let approval = admin.gateway.approvals.decide(&id, decision, operator);
    Ok(Json(approval.await?))
}

impl From<ApprovalError> for AdminError {
    fn from(error: ApprovalError) -> Self {
        match error {
            ApprovalError::NotFound => Self::not_found(error),
            ApprovalError::Decided => Self::new(StatusCode::CONFLICT, "conflict", error),
            ApprovalError::Invalid(why) => Self::bad_request(why),
            ApprovalError::Refused(refusal) => refusal.into(),
        }
    }
}
