//! `/v1/approvals`: lists and decides held requests.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use serde::Deserialize;

use super::{AdminState, ApiResult};
use crate::access::approval::{Answer, Error, Shown};
use crate::app::admin::error::Problem;
use crate::app::admin::extract::{Body, Page, Segment};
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

pub async fn list(State(admin): AdminState, _: Operator, page: Page) -> ApiResult<Response> {
    let waiting = admin.gateway.approvals.list(&page.after, page.limit);
    Ok(page.reply(&waiting.await?, |approval| &approval.id))
}

pub async fn describe(
    State(admin): AdminState,
    _: Operator,
    Segment(id): Segment,
) -> ApiResult<Json<Shown>> {
    Ok(Json(admin.gateway.approvals.describe(&id).await?))
}

pub async fn approve(
    State(admin): AdminState,
    operator: Operator,
    Segment(id): Segment,
    Body(body): Body<Approve>,
) -> ApiResult<Json<Shown>> {
    let operator = operator.acting(Right::Approve)?;
    let time = body.r#for.as_deref().map(humantime::parse_duration);
    let invalid = |_| Problem::bad_request("`for` is a duration, such as 15m");
    let answer = Answer::Approve(time.transpose().map_err(invalid)?);
    let approval = admin.gateway.approvals.answer(&id, answer, operator);
    Ok(Json(approval.await?))
}

pub async fn reject(
    State(admin): AdminState,
    operator: Operator,
    Segment(id): Segment,
    Body(body): Body<Reject>,
) -> ApiResult<Json<Shown>> {
    let operator = operator.acting(Right::Approve)?;
    let answer = Answer::Reject(body.reason);
    let approval = admin.gateway.approvals.answer(&id, answer, operator);
    Ok(Json(approval.await?))
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound => Self::not_found(error),
            Error::Decided => Self::new(StatusCode::CONFLICT, "conflict", error),
            Error::Invalid(why) => Self::bad_request(why),
            Error::Refused(refusal) => refusal.into(),
        }
    }
}
