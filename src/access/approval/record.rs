//! Approvals and grants as the store keeps them. A released format: add fields with defaults.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::ApprovalRequest;
use super::preview::RequestPreview;
use crate::access::actor::RoleScope;
use crate::common::{Refusal, text};
use crate::telemetry::audit;

/// Keyed by the request's fingerprint.
pub const APPROVALS: &str = "approval";
/// Keyed by the approval's id, and kept only while the approval is pending.
pub const PREVIEWS: &str = "approval_view";
/// One for each client that is waiting, keyed by the approval's id and a random number.
pub const HOLDS: &str = "approval_hold";
/// Keyed by [`grant_key`].
pub const GRANTS: &str = "approval_grant";

#[derive(Clone, Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    pub(super) state: ApprovalState,
    pub(super) scope: String,
    pub sandbox: String,
    pub sandbox_id: String,
    /// For a child, the id of its first ancestor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    family_id: Option<String>,
    /// The store has its sandbox, so any gateway can tell when that ends.
    #[serde(default)]
    pub(super) is_registered: bool,
    /// Its place among those of its sandbox that wait, from 0.
    #[serde(default)]
    pub(super) turn: usize,
    pub role: String,
    /// Set if an ancestor's rule may be what asks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestor_roles: Vec<String>,
    pub service: Option<String>,
    pub rule: Option<String>,
    pub message: Option<String>,
    pub method: String,
    pub origin: String,
    pub host: String,
    /// Masked and truncated, as in the audit log.
    pub path: String,
    pub created: SystemTime,
    /// The deadline for a decision while pending, and afterwards the decision's expiry.
    pub expires: SystemTime,
    life: Duration,
    pub operator: Option<String>,
    pub reason: Option<String>,
    pub granted_until: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Pending,
    Approved,
    Rejected,
    Used,
}

#[derive(Serialize, Deserialize)]
pub struct ApprovalGrant {
    pub approval: String,
    /// Absent from the records of version 0.1.
    #[serde(default)]
    pub details: Option<Approval>,
}

pub fn grant_key(sandbox_id: &str, scope: &str) -> String {
    format!("{scope}:{sandbox_id}")
}

pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// An approval as the admin API gives it.
#[derive(Serialize)]
pub struct ApprovalDetails {
    pub id: String,
    state: ApprovalState,
    sandbox: String,
    sandbox_id: String,
    role: String,
    service: Option<String>,
    rule: Option<String>,
    message: Option<String>,
    method: String,
    /// Includes the query only if `request` is present.
    url: String,
    created_at: String,
    expires_at: String,
    operator: Option<String>,
    reason: Option<String>,
    granted_until: Option<String>,
    /// Whether a client is waiting for the answer now. Only in a list of those that are pending.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) client_waits: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<RequestPreview>,
}

impl Approval {
    pub(super) fn family_id(&self) -> &str {
        self.family_id.as_ref().unwrap_or(&self.sandbox_id)
    }
    /// A request that is sent through a child must not reach other approvers than its parent's.
    pub(super) fn is_within(&self, roles: &RoleScope) -> bool {
        roles.covers(&self.role) && self.ancestor_roles.iter().all(|role| roles.covers(role))
    }

    pub(super) fn new(request: &ApprovalRequest<'_>, scope: &str) -> Self {
        let (sandbox, ask) = (request.sandbox, request.ask);
        let (target, masker) = (request.target, request.masker);
        let (now, life) = (SystemTime::now(), request.policy.approvals().expire);
        Self {
            id: format!("ap_{:012x}", fastrand::u64(..1 << 48)),
            state: ApprovalState::Pending,
            scope: scope.into(),
            is_registered: request.is_registered,
            turn: 0,
            sandbox: sandbox.name.to_string(),
            sandbox_id: sandbox.id.to_string(),
            family_id: sandbox.parent().map(|_| sandbox.family_id().to_string()),
            role: sandbox.role.to_string(),
            ancestor_roles: match ask.outer_rules().is_empty() {
                true => Vec::new(),
                false => sandbox
                    .ancestor_roles()
                    .iter()
                    .map(|it| it.to_string())
                    .collect(),
            },
            service: ask.service().map(|service| service.name.to_string()),
            rule: ask.rule().map(|rule| rule.to_string()),
            message: ask.message().map(|message| message.to_string()),
            method: text::truncate(&masker.mask_text(target.method().as_str()), 32).into(),
            origin: masker.mask_text(&target.origin().to_string()).into(),
            host: masker.mask_text(target.origin().host.as_str()).into(),
            path: if request.hides_path {
                "/(withheld)".into()
            } else {
                text::truncate(&masker.mask_text(target.path()), audit::MAX_PATH).into()
            },
            created: now,
            expires: now + life,
            life,
            operator: None,
            reason: None,
            granted_until: None,
        }
    }

    /// What is known of a grant that has no details.
    pub(super) fn of_bare_grant(id: String, key: &str, until: Option<SystemTime>) -> Self {
        let (scope, sandbox_id) = key.split_once(':').unwrap_or_default();
        let time = until.unwrap_or(SystemTime::UNIX_EPOCH);
        Self {
            id,
            state: ApprovalState::Approved,
            scope: scope.into(),
            sandbox: sandbox_id.into(),
            sandbox_id: sandbox_id.into(),
            family_id: None,
            is_registered: false,
            turn: 0,
            role: String::new(),
            ancestor_roles: Vec::new(),
            service: None,
            rule: None,
            message: None,
            method: String::new(),
            origin: String::new(),
            host: String::new(),
            path: String::new(),
            created: time,
            expires: time,
            life: Duration::ZERO,
            operator: None,
            reason: None,
            granted_until: until,
        }
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.state == ApprovalState::Pending && self.expires <= SystemTime::now()
    }

    /// A decision is valid for as long as the approval could have been pending.
    pub(super) fn decide(&mut self, state: ApprovalState, operator: Option<&str>) {
        self.state = state;
        self.operator = operator.map(Into::into);
        self.expires = SystemTime::now() + self.life;
    }

    /// A pending approval is stored past its deadline, so that its expiry is audited.
    pub(super) fn stored_until(&self) -> SystemTime {
        match self.state {
            ApprovalState::Pending => self.expires + self.life.max(Duration::from_secs(60)),
            ApprovalState::Approved | ApprovalState::Rejected => self.expires,
            ApprovalState::Used => SystemTime::now() + Duration::from_secs(60),
        }
    }

    pub(super) fn rejection(&self) -> Refusal {
        let reason = self.reason.as_deref().unwrap_or("no reason was given");
        Refusal::ApprovalRejected(format!("approval {} was rejected: {reason}", self.id).into())
    }

    pub(super) fn into_details(self, request: Option<RequestPreview>) -> ApprovalDetails {
        let target = request.as_ref().map_or(&self.path, |it| &it.target);
        ApprovalDetails {
            url: format!("{}{target}", self.origin),
            id: self.id,
            state: self.state,
            sandbox: self.sandbox,
            sandbox_id: self.sandbox_id,
            role: self.role,
            service: self.service,
            rule: self.rule,
            message: self.message,
            method: self.method,
            created_at: rfc3339(self.created),
            expires_at: rfc3339(self.expires),
            operator: self.operator,
            reason: self.reason,
            granted_until: self.granted_until.map(rfc3339),
            client_waits: None,
            request,
        }
    }
}
