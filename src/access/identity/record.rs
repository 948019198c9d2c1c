//! A sandbox as the store keeps it, under its name, and as operators see it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::proof::LoginProof;
use super::token::{self, TokenDigest};
use crate::common::limit::Limit;
use crate::common::{Labels, Params, Sandbox, Secret, text};
use crate::policy::{Policy, Role};
use crate::store::MergeVersions;
use crate::telemetry::audit::timestamp;

pub const KIND: &str = "sandbox";

/// The sandbox of an address, a JWT or a certificate that has been silent for this long is forgotten.
pub const IDLE_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);
/// Added to `IDLE_RETENTION`, so that a busy sandbox is renewed only once in this time.
const RENEWAL_SLACK: Duration = Duration::from_secs(60 * 60);
/// Keeps every date within what RFC 3339 can write.
const MAX_LIFETIME: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    /// Random, so that a name that is used again shares nothing with its last holder.
    pub id: Arc<str>,
    pub kind: SandboxKind,
    pub role: Arc<str>,
    pub params: Params,
    /// The sandbox's own limits, which apply in addition to its role's.
    #[serde(default)]
    pub limits: Vec<Arc<Limit>>,
    /// A JWT's `sub`, or a certificate's name.
    pub subject: Option<String>,
    pub created: SystemTime,
    pub expires: Option<SystemTime>,
    pub revoked: bool,
    /// When the record is deleted.
    pub forget: Option<SystemTime>,
    pub tokens: Vec<StoredToken>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<ParentLink>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ParentLink {
    pub id: Arc<str>,
    pub name: Arc<str>,
    /// How many ancestors the child has.
    pub depth: usize,
    /// How its first ancestor had logged in. That one's role must still accept this.
    pub login: LoginProof,
}

/// How a sandbox proves who it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxKind {
    Issued,
    Token,
    Network,
    Jwt,
    Certificate,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredToken {
    pub sha256: TokenDigest,
    pub expires: Option<SystemTime>,
    /// The claims of the JWT that the token was exchanged for. The role must still accept them.
    pub claims: Option<Arc<serde_json::Value>>,
    /// Names the keys that verified that JWT. Absent from the records of version 0.1.
    #[serde(default)]
    pub key_source: Option<Arc<str>>,
}

#[derive(Serialize)]
pub struct SandboxSummary {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub role: Arc<str>,
    kind: SandboxKind,
    pub(super) state: SandboxState,
    params: Params,
    labels: Labels,
    parent: Option<Arc<str>>,
    subject: Option<String>,
    created_at: String,
    pub expires_at: Option<String>,
    /// For looking up the sandbox's limits, marks and leases.
    #[serde(skip)]
    pub sandbox: Arc<Sandbox>,
}

impl SandboxRecord {
    pub fn new(kind: SandboxKind, role: &Role, params: Params, ttl: Option<Duration>) -> Self {
        let created = SystemTime::now();
        let life = ttl.into_iter().chain(role.lifetime).min();
        let mut record = Self {
            id: token::new_id().into(),
            kind,
            role: role.name.clone(),
            params,
            limits: Vec::new(),
            subject: None,
            created,
            expires: life.map(|life| add_lifetime(created, life)),
            revoked: false,
            forget: None,
            tokens: Vec::new(),
            labels: Labels::new(),
            parent: None,
        };
        record.extend_retention(created);
        record
    }

    /// A record for a sandbox that the store does not have.
    pub fn describing(sandbox: &Sandbox) -> Self {
        Self {
            id: sandbox.id.clone(),
            kind: SandboxKind::Issued,
            role: sandbox.role.clone(),
            params: sandbox.params.clone(),
            limits: sandbox.limits.clone(),
            subject: None,
            created: SystemTime::now(),
            expires: sandbox.expires,
            revoked: false,
            forget: None,
            tokens: Vec::new(),
            labels: sandbox.labels.clone(),
            parent: None,
        }
    }

    /// Makes a token that lasts as long as the sandbox.
    pub fn add_token(&mut self) -> Secret {
        let (token, sha256) = token::generate(&self.id);
        self.tokens.push(StoredToken {
            sha256,
            expires: None,
            claims: None,
            key_source: None,
        });
        token
    }

    /// Sets `forget` for a sandbox that has just been seen. A kind that could register again as a
    /// new sandbox is kept past its expiry.
    pub fn extend_retention(&mut self, now: SystemTime) {
        self.forget = match self.kind {
            SandboxKind::Issued => self.expires,
            SandboxKind::Network | SandboxKind::Jwt | SandboxKind::Certificate if !self.revoked => {
                self.expires.max(Some(now + IDLE_RETENTION + RENEWAL_SLACK))
            }
            _ => None,
        };
    }

    pub fn into_revoked(mut self) -> Self {
        self.revoked = true;
        self.forget = None;
        self.without_tokens()
    }

    fn without_tokens(mut self) -> Self {
        self.tokens.clear();
        self
    }

    /// The time after which a call from the sandbox must postpone `forget`.
    pub fn renew_at(&self) -> Option<SystemTime> {
        let forget = self.forget.filter(|_| self.kind != SandboxKind::Issued)?;
        Some(forget.checked_sub(IDLE_RETENTION).unwrap_or(forget))
    }

    /// When the sandbox ends, by its own expiry or by its role's current `lifetime`.
    pub fn deadline(&self, role: Option<&Arc<Role>>) -> Option<SystemTime> {
        let lifetime = role.and_then(|role| role.lifetime);
        let by_role = lifetime.map(|life| add_lifetime(self.created, life));
        self.expires.into_iter().chain(by_role).min()
    }

    pub fn state(&self, policy: &Policy) -> SandboxState {
        let deadline = self.deadline(policy.role(&self.role));
        if self.revoked {
            SandboxState::Revoked
        } else if has_passed(deadline, SystemTime::now()) {
            SandboxState::Expired
        } else {
            SandboxState::Live
        }
    }

    pub fn sandbox(&self, name: &str) -> Sandbox {
        let (id, role, params) = (self.id.clone(), self.role.clone(), self.params.clone());
        let mut sandbox = Sandbox::new(id, name.into(), role, params, self.expires);
        sandbox.limits = self.limits.clone();
        sandbox.labels = self.labels.clone();
        sandbox
    }

    pub fn summary(&self, name: &str, policy: &Policy) -> SandboxSummary {
        SandboxSummary {
            id: self.id.clone(),
            name: name.into(),
            role: self.role.clone(),
            kind: self.kind,
            state: self.state(policy),
            params: self.params.clone(),
            labels: self.labels.clone(),
            parent: self.parent.as_ref().map(|parent| parent.name.clone()),
            subject: self.subject.clone(),
            created_at: timestamp(self.created),
            expires_at: self.deadline(policy.role(&self.role)).map(timestamp),
            sandbox: self.sandbox(name).into(),
        }
    }

    /// The fields of a `sandbox` audit event.
    pub fn event(&self, name: &str, action: &str, operator: Option<&str>) -> serde_json::Value {
        serde_json::json!({
            "action": action,
            "sandbox": name,
            "sandbox_id": self.id,
            "role": self.role,
            "kind": self.kind,
            "params": self.params,
            "labels": self.labels,
            "parent_id": self.parent.as_ref().map(|parent| &parent.id),
            "subject": self.subject,
            "expires_at": self.expires.map(timestamp),
            "operator": operator,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Live,
    Expired,
    Revoked,
}

impl SandboxKind {
    pub const ALL: [Self; 5] = [
        Self::Issued,
        Self::Token,
        Self::Network,
        Self::Jwt,
        Self::Certificate,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Issued => "issued",
            Self::Token => "token",
            Self::Network => "network",
            Self::Jwt => "jwt",
            Self::Certificate => "certificate",
        }
    }
}

/// After a loss of data, a revoked sandbox stays revoked, and one that can log in again keeps the
/// id that keys its counts. No token is restored, since the local copy may have missed its
/// revocation.
pub fn merge(versions: MergeVersions<SandboxRecord>) -> Option<SandboxRecord> {
    let (copy, stored) = (versions.copy, versions.stored);
    let Some(copy) = copy else {
        let stored = stored.filter(|stored| stored.kind != SandboxKind::Issued);
        return stored.map(SandboxRecord::without_tokens);
    };
    if copy.kind == SandboxKind::Issued {
        return stored.filter(|stored| stored.id == copy.id || stored.created > copy.created);
    }
    match stored {
        Some(stored) if stored.revoked => Some(stored),
        Some(stored) if !copy.revoked && stored.id == copy.id => Some(stored),
        // A replica unaware of the loss may have registered the sandbox again. Keeping either id
        // would discard the other's counts and marks.
        Some(stored) if !copy.revoked => {
            tracing::warn!(
                "`{}` has had two ids across the store's loss of data, so it is revoked until \
                 `keystile sandbox reinstate`",
                text::printable(versions.key)
            );
            Some(stored.into_revoked())
        }
        _ => Some(copy.without_tokens()),
    }
}

pub fn is_revoked(json: &str) -> bool {
    serde_json::from_str(json).is_ok_and(|record: SandboxRecord| record.revoked)
}

pub fn add_lifetime(start: SystemTime, life: Duration) -> SystemTime {
    start + life.min(MAX_LIFETIME)
}

pub fn has_passed(time: Option<SystemTime>, now: SystemTime) -> bool {
    time.is_some_and(|time| time <= now)
}
