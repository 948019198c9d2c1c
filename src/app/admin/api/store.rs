//! `/v1/store`: accepts a store that has lost data.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::{AdminState, ApiResult};
use crate::app::admin::operators::{Operator, Right};
use crate::common::Refusal;

pub async fn accept(State(admin): AdminState, operator: Operator) -> ApiResult<Json<Value>> {
    let operator = operator.authorize(Right::Manage)?;
    let (store, audit) = (&admin.gateway.store, &admin.gateway.audit);
    let accepted = store.check_for_loss().await.map_err(Refusal::from)?;
    if accepted {
        // This lifts a restriction, so the record comes first.
        let record = json!({ "action": "accept", "operator": operator });
        audit.commit("store", &record).await?;
        if let Err(error) = store.accept().await {
            audit.retract("store", record);
            return Err(Refusal::from(error).into());
        }
        admin.gateway.identities.refresh().await;
    }
    Ok(Json(json!({ "accepted": accepted })))
}
