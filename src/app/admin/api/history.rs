//! `/v1/requests`: searches this gateway's audit log.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{AdminState, ApiResult};
use crate::access::actor::RoleScope;
use crate::app::admin::Admin;
use crate::app::admin::error::AdminError;
use crate::app::admin::extract::PageQuery;
use crate::app::admin::operators::Operator;
use crate::common::Host;
use crate::telemetry::audit::history::{History, Position};
use crate::telemetry::audit::reader::{ParsedRecord, RecordFilter};
use crate::telemetry::audit::summary::AuditSummary;

/// A search then returns what it has found, and where to go on.
const MAX_SEARCH_TIME: Duration = Duration::from_secs(5);
const MAX_SUMMARY_ROWS: usize = 25;

/// Each takes a thread.
static SEARCHES: Semaphore = Semaphore::const_new(4);

struct HistoryQuery {
    filter: RecordFilter,
    events: Vec<String>,
    page: PageQuery,
    roles: RoleScope,
}

pub async fn list(
    State(admin): AdminState,
    operator: Operator,
    uri: Uri,
) -> ApiResult<Json<Value>> {
    let mut query = HistoryQuery::of(&uri, &operator)?;
    if query.events.is_empty() {
        query.events.push("request".into());
    }
    let limit = query.page.limit;
    let add = move |rows: &mut Vec<_>, record: ParsedRecord| {
        rows.push(record.row());
        if rows.len() < limit {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    search(
        admin,
        query,
        Vec::new(),
        add,
        |rows| json!({ "items": rows }),
    )
    .await
}

pub async fn summary(
    State(admin): AdminState,
    operator: Operator,
    uri: Uri,
) -> ApiResult<Json<Value>> {
    let add = |summary: &mut AuditSummary, record: ParsedRecord| {
        summary.add(&record);
        ControlFlow::Continue(())
    };
    let query = HistoryQuery::of(&uri, &operator)?;
    search(admin, query, AuditSummary::new(), add, |it| {
        it.to_json(MAX_SUMMARY_ROWS).into()
    })
    .await
}

async fn search<T: Send + 'static>(
    admin: Arc<Admin>,
    query: HistoryQuery,
    mut found: T,
    add: impl Fn(&mut T, ParsedRecord) -> ControlFlow<()> + Send + 'static,
    finish: impl FnOnce(T) -> Value + Send + 'static,
) -> ApiResult<Json<Value>> {
    let after = Some(&query.page.after).filter(|it| !it.is_empty());
    let before = after
        .map(|it| it.parse::<Position>())
        .transpose()
        .map_err(AdminError::bad_request)?;
    let history = admin.history.clone();
    let run = move || {
        let deadline = Instant::now() + MAX_SEARCH_TIME;
        let own_id = query.own_sandbox_id(&history, deadline)?;
        let mut visit = |record: ParsedRecord| match query.wants(&record, own_id.as_ref()) {
            true => add(&mut found, record),
            false => ControlFlow::Continue(()),
        };
        let searched = history.search(&query.filter, before.as_ref(), deadline, &mut visit)?;
        Ok((finish(found), searched))
    };
    let _turn = SEARCHES.acquire().await;
    let done = tokio::task::spawn_blocking(run)
        .await
        .unwrap_or_else(|error| Err(std::io::Error::other(error)));
    let (mut reply, mut searched) = done.map_err(|error| {
        let why = format!("the audit log cannot be read: {error}");
        AdminError::new(StatusCode::SERVICE_UNAVAILABLE, "audit_unavailable", why)
    })?;
    searched
        .gaps
        .extend(admin.replicas.describe_others(&admin.gateway.store).await);
    let more = json!({
        "next": searched.next.map(|it| it.to_string()),
        "gaps": searched.gaps,
        "skipped_lines": searched.unreadable_lines,
    });
    if let (Some(reply), Value::Object(more)) = (reply.as_object_mut(), more) {
        reply.extend(more);
    }
    Ok(Json(reply))
}

impl HistoryQuery {
    fn of(uri: &Uri, operator: &Operator) -> ApiResult<Self> {
        let (mut filter, mut events) = (RecordFilter::default(), Vec::new());
        let mut rest = form_urlencoded::Serializer::new(String::new());
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            let invalid = |why: &str| AdminError::bad_request(format!("`{name}`: {why}"));
            match &*name {
                "sandbox" => filter.sandboxes.push(value.into()),
                "role" => filter.roles.push(value.into()),
                "service" => filter.services.push(value.into()),
                "event" => events.push(value.into()),
                "host" => {
                    let host = Host::parse(&value)
                        .map_err(|_| invalid("expected one host, without scheme, port or path"))?;
                    filter.hosts.push(host.as_str().into());
                }
                "label" => {
                    let (key, value) = value
                        .split_once('=')
                        .ok_or_else(|| invalid("expected KEY=VALUE"))?;
                    filter.labels.push((key.into(), value.into()));
                }
                "verdict" if RecordFilter::VERDICTS.contains(&&*value) => {
                    filter.verdicts.push(value.into())
                }
                "verdict" => return Err(invalid("expected allow, deny, ask or observe")),
                "since" => filter.since = Some(RecordFilter::parse_since(&value).map_err(invalid)?),
                "until" => filter.until = Some(RecordFilter::parse_until(&value).map_err(invalid)?),
                _ => drop(rest.append_pair(&name, &value)),
            }
        }
        let rest = format!("/?{}", rest.finish())
            .parse()
            .map_err(AdminError::bad_request)?;
        Ok(Self {
            filter,
            events,
            page: PageQuery::of(&rest)?,
            roles: operator.visible_roles(),
        })
    }

    /// The id of the one sandbox that is asked for, if its role is one of the operator's few. Some
    /// of its records, such as those of leases, name no role.
    fn own_sandbox_id(
        &self,
        history: &History,
        deadline: Instant,
    ) -> std::io::Result<Option<String>> {
        let mut id = None;
        if self.roles != RoleScope::All && self.filter.sandboxes.len() == 1 {
            let filter = RecordFilter {
                sandboxes: self.filter.sandboxes.clone(),
                ..RecordFilter::default()
            };
            history.search(&filter, None, deadline, &mut |record| {
                let Some(role) = &record.role else {
                    return ControlFlow::Continue(());
                };
                id = record.sandbox_id.filter(|_| self.roles.covers(role));
                ControlFlow::Break(())
            })?;
        }
        Ok(id)
    }

    fn wants(&self, record: &ParsedRecord, own_id: Option<&String>) -> bool {
        let is_own =
            own_id.is_some() && record.sandbox_id.as_ref().or(record.claimed_id.as_ref()) == own_id;
        let is_named = |event: &String| event == "all" || *event == record.event;
        (self.events.is_empty() || self.events.iter().any(is_named))
            && (is_own
                || self
                    .roles
                    .covers(record.role.as_deref().unwrap_or_default()))
    }
}
