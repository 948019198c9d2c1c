//! `/v1/approvals`: lists and decides held requests.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RejectAll {
    ids: Vec<String>,
    reason: Option<String>,
}

pub async fn list(
    State(admin): AdminState,
    operator: Operator,
    page: PageQuery,
) -> ApiResult<Json<Value>> {
    let waiting = admin
        .gateway
        .approvals
        .list(&operator.visible_roles())
        .await?;
    let mut rest = waiting.iter().filter(|(key, _)| *key > page.after);
    let (keys, items): (Vec<_>, Vec<_>) = rest
        .by_ref()
        .take(page.limit)
        .map(|(key, it)| (key, it))
        .unzip();
    Ok(Json(
        json!({ "items": items, "next": rest.next().and(keys.last()) }),
    ))
}

pub async fn grants(
    State(admin): AdminState,
    operator: Operator,
    page: PageQuery,
) -> ApiResult<Response> {
    let mut grants = admin
        .gateway
        .approvals
        .grants(&operator.visible_roles())
        .await?;
    grants.retain(|grant| grant.id > page.after);
    grants.truncate(page.limit);
    Ok(page.response(&grants, |grant| &grant.id))
}

pub async fn end_grant(
    State(admin): AdminState,
    operator: Operator,
    PathSegment(id): PathSegment,
) -> ApiResult<Json<ApprovalDetails>> {
    let operator = &operator.authorize(Right::Approve)?;
    Ok(Json(
        admin.gateway.approvals.end_grant(&id, operator).await?,
    ))
}

/// Leaves out those that are no longer waiting.
pub async fn reject_all(
    State(admin): AdminState,
    operator: Operator,
    JsonBody(body): JsonBody<RejectAll>,
) -> ApiResult<Json<Value>> {
    let (operator, mut rejected) = (&operator.authorize(Right::Approve)?, Vec::new());
    for id in &body.ids {
        let decision = OperatorDecision::Reject(body.reason.clone());
        match admin.gateway.approvals.decide(id, decision, operator).await {
            Ok(approval) => rejected.push(approval),
            Err(ApprovalError::NotFound | ApprovalError::Decided) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Json(json!({ "items": rejected })))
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
            ApprovalError::NotFound | ApprovalError::NoGrant => Self::not_found(error),
            ApprovalError::Decided => Self::new(StatusCode::CONFLICT, "conflict", error),
            ApprovalError::Invalid(why) => Self::bad_request(why),
            ApprovalError::Refused(refusal) => refusal.into(),
        }
    }
}
