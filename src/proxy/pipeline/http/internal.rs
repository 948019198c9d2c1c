//! `https://keystile.internal`: what a sandbox can ask the gateway itself. Nothing here goes out.

use std::time::Duration;

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{HttpRequest, sign};
use crate::access::identity::{IdentityError, IssuedToken};
use crate::common::Refusal;
use crate::policy::{BodyNeed, Caller, NamePattern, Policy, RuleKind, Service};
use crate::proxy::pipeline::identified::{
    Identified, PendingRequest, PipelineRequest, Refused, RequestContext,
};
use crate::telemetry::audit::timestamp;

pub const HOST: &str = "keystile.internal";
const MAX_BODY: usize = 4096;
const ROUTES: &str =
    "it has GET /v1/self, GET and POST /v1/children, DELETE /v1/children/ID and POST /v1/sign";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreateChild {
    role: String,
    ttl: Option<String>,
}

impl Identified<'_, HttpRequest> {
    pub fn is_internal(&self) -> bool {
        self.protocol().host().as_str() == HOST
    }
}

pub async fn answer(
    identified: Identified<'_, HttpRequest>,
) -> Result<Response<Vec<u8>>, Refused<'_, HttpRequest>> {
    let mut request = identified.into_request();
    let (status, body) = match route(&mut request).await {
        Ok(answer) => answer,
        Err(refusal) => return Err(Refused { request, refusal }),
    };
    let mut response = Response::new(format!("{body}\n").into_bytes());
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, "application/json"),
        (CACHE_CONTROL, "no-store"),
    ];
    (response.headers_mut()).extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    Ok(response)
}

async fn route(
    request: &mut PendingRequest<'_, HttpRequest>,
) -> Result<(StatusCode, Value), Refusal> {
    let PendingRequest { context, protocol } = request;
    let (gateway, snapshot, caller) = (context.gateway(), context.snapshot(), context.sandbox());
    let (identities, policy, sandbox) = (&gateway.identities, context.policy(), caller.sandbox());
    let _slot = caller.request_slot(gateway, snapshot, protocol.header_bytes())?;
    let max = match protocol.target.path() {
        "/v1/sign" => sign::MAX_OBJECT,
        _ => MAX_BODY,
    };
    protocol.read_body(context, BodyNeed::Whole { max }).await?;
    let snapshot_now = gateway.snapshot.load_full();
    identities.revalidate(
        caller.identity(),
        &snapshot_now.policy,
        &snapshot_now.keyring,
    )?;
    caller.quota.admit_internal_call()?;
    gateway.limits.check_suspended(sandbox, policy).await?;

    let (method, path) = (protocol.target.method(), protocol.target.path());
    match (method, path, path.strip_prefix("/v1/children/")) {
        (&Method::GET, "/v1/self", _) => Ok((StatusCode::OK, describe(context).await?)),
        (&Method::GET, "/v1/children", _) => {
            let children = identities.list_descendants(policy, sandbox).await?;
            Ok((StatusCode::OK, json!({ "items": children })))
        }
        (&Method::POST, "/v1/children", _) => {
            let (role, ttl) = parse(protocol.buffered.as_deref().unwrap_or_default())?;
            let child = identities.create_child(policy, caller.identity(), &role, ttl);
            Ok((StatusCode::CREATED, created(context, &child.await?)))
        }
        (&Method::POST, "/v1/sign", _) => {
            let object = protocol.buffered.as_deref().unwrap_or_default();
            Ok((StatusCode::OK, sign::sign(context, object).await?))
        }
        (&Method::DELETE, _, Some(name)) => {
            let name = percent_decode_str(name).decode_utf8_lossy();
            let revoked = identities.revoke_descendant(policy, sandbox, &name).await?;
            Ok((StatusCode::OK, json!(revoked.value)))
        }
        _ => Err(Refusal::NotFound(
            format!("{HOST} has no such route; {ROUTES}").into(),
        )),
    }
}

fn parse(body: &[u8]) -> Result<(String, Option<Duration>), Refusal> {
    let why =
        r#"its body must be JSON such as {"role": "reviewer", "ttl": "15m"}, with no other key"#;
    let malformed = || Refusal::BadRequest(why.into());
    let CreateChild { role, ttl } = serde_json::from_slice(body).map_err(|_| malformed())?;
    let read = |text: String| {
        humantime::parse_duration(&text)
            .ok()
            .filter(|ttl| !ttl.is_zero())
    };
    Ok((
        role,
        ttl.map(|it| read(it).ok_or_else(malformed)).transpose()?,
    ))
}

fn created(context: &RequestContext<'_>, child: &IssuedToken) -> Value {
    child.response(context.policy(), &context.gateway().settings.advertise)
}

async fn describe(context: &RequestContext<'_>) -> Result<Value, Refusal> {
    let (gateway, policy, caller) = (context.gateway(), context.policy(), context.sandbox());
    let sandbox = caller.sandbox();
    if policy.uses_marks() {
        caller.load_marks(&gateway.store).await?;
    }
    let marks = caller.marks();
    let services = policy.services_of(&sandbox.role).iter();
    let services = services.filter_map(|it| describe_service(policy, caller.caller(&marks), it));
    Ok(json!({
        "name": sandbox.name, "id": sandbox.id, "role": sandbox.role,
        "params": sandbox.params, "labels": sandbox.labels,
        "expires_at": caller.identity().deadline(policy).map(timestamp),
        "parent": sandbox.parent().map(|parent| &parent.name),
        "ancestor_roles": sandbox.ancestor_roles(),
        "has_boundary": !policy.boundaries().is_empty(),
        "children": policy.role(&sandbox.role).map_or(&[][..], |role| &role.children),
        "services": Vec::from_iter(services),
        "marks": &**marks,
        "limits": gateway.limits.report(sandbox, policy).await?,
    }))
}

/// As in a refusal, a rule shows its methods and path, and none of its conditions' values.
fn describe_service(policy: &Policy, caller: Caller, service: &Service) -> Option<Value> {
    let is_open = |names: &NamePattern| match names {
        NamePattern::Exact(host) => !policy.refuses_host(caller, host),
        _ => true,
    };
    let hosts = service.hosts.iter().filter(|host| is_open(&host.names));
    let hosts = Vec::from_iter(hosts.map(ToString::to_string));
    let rules = |kind| {
        let rules = policy
            .rules_of(service)
            .iter()
            .filter(|it| it.effect.kind() == kind);
        Vec::from_iter(rules.map(|rule| {
            let has_conditions = !rule.conditions.is_empty() || !rule.unless.is_empty();
            json!({ "name": rule.name, "request": rule.request.as_str(), "has_conditions": has_conditions })
        }))
    };
    (!hosts.is_empty()).then(|| {
        json!({
            "name": service.name, "hosts": hosts, "tunnel": service.tunnel,
            "databases": service.postgres.as_ref().map(|it| &it.databases),
            "attaches_secret": service.credential.is_some(),
            "allow": rules(RuleKind::Allow), "ask": rules(RuleKind::Ask), "deny": rules(RuleKind::Deny),
        })
    })
}

impl From<IdentityError> for Refusal {
    fn from(error: IdentityError) -> Self {
        match error {
            IdentityError::Invalid(why) => Self::BadRequest(why.into()),
            IdentityError::NotFound(why) => Self::NotFound(why.into()),
            IdentityError::Forbidden(why) => Self::NoRule {
                service: None,
                why: why.into(),
            },
            IdentityError::Conflict(why) => Self::BudgetSpent(why.into()),
            IdentityError::Refused(refusal) => refusal,
        }
    }
}
