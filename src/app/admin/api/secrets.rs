//! `/v1/secrets`: the state of each secret's leases, and never a value.

use axum::extract::State;
use axum::response::Response;

use super::AdminState;
use crate::app::admin::extract::PageQuery;
use crate::app::admin::operators::Operator;

pub async fn list(State(admin): AdminState, _: Operator, page: PageQuery) -> Response {
    let mut secrets = admin.gateway.snapshot.load().keyring.status();
    secrets.retain(|secret| secret.name > page.after);
    secrets.sort_by(|a, b| a.name.cmp(&b.name));
    secrets.truncate(page.limit);
    page.response(&secrets, |secret| &secret.name)
}
