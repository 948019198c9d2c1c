//! `/v1/approvals`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use serde::Deserialize;

use super::Admin;
use super::api::{Body, Page, Segment};
use super::operators::{Operator, Right};
use super::problem::Problem;
use crate::access::approval::{Answer, Error, Shown};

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
    State(admin): State<Arc<Admin>>,
    _: Operator,
    page: Page,
) -> Result<Response, Problem> {
    let waiting = admin
        .gateway
        .approvals
        .list(&page.after, page.limit)
        .await?;
    Ok(page.reply(&waiting, |approval| &approval.id))
}

pub async fn describe(
    State(admin): State<Arc<Admin>>,
    _: Operator,
    Segment(id): Segment,
) -> Result<Json<Shown>, Problem> {
    Ok(Json(admin.gateway.approvals.describe(&id).await?))
}

pub async fn approve(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(id): Segment,
    Body(body): Body<Approve>,
) -> Result<Json<Shown>, Problem> {
    let operator = operator.acting(Right::Approve)?;
    let time = body
        .r#for
        .as_deref()
        .map(humantime::parse_duration)
        .transpose();
    let time = time.map_err(|_| Problem::bad_request("`for` is a duration, such as 15m"))?;
    Ok(Json(
        admin
            .gateway
            .approvals
            .answer(&id, Answer::Approve(time), operator)
            .await?,
    ))
}

pub async fn reject(
    State(admin): State<Arc<Admin>>,
    operator: Operator,
    Segment(id): Segment,
    Body(body): Body<Reject>,
) -> Result<Json<Shown>, Problem> {
    let operator = operator.acting(Right::Approve)?;
    Ok(Json(
        admin
            .gateway
            .approvals
            .answer(&id, Answer::Reject(body.reason), operator)
            .await?,
    ))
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
