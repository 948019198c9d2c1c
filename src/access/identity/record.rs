//! A sandbox as the store keeps it, under its name, and as operators see it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::token::{self, Digest};
use crate::common::limit::Limit;
use crate::common::sandbox::{Params, Sandbox};
use crate::common::text;
use crate::policy::{Policy, Role};
use crate::store::Versions;
use crate::telemetry::audit::timestamp;

pub const KIND: &str = "sandbox";

/// An address or a JWT's sandbox that has been silent for this long is forgotten.
pub const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// Added to `IDLE_RETENTION`, so that a busy sandbox is renewed only once in this time.
const SLACK: Duration = Duration::from_secs(60 * 60);
/// Keeps every date within what RFC 3339 can write.
const LONGEST_LIFE: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Random, so that a name that is used again shares nothing with its last holder.
    pub id: Arc<str>,
    pub kind: Kind,
    pub role: Arc<str>,
    pub params: Params,
    /// The sandbox's own limits, which apply in addition to its role's.
    #[serde(default)]
    pub limits: Vec<Arc<Limit>>,
    /// A JWT's `sub`.
    pub subject: Option<String>,
    pub created: SystemTime,
    pub expires: Option<SystemTime>,
    pub revoked: bool,
    /// When the record is deleted.
    pub forget: Option<SystemTime>,
    pub tokens: Vec<Token>,
}

/// How a sandbox proves who it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Issued,
    Token,
    Network,
    Jwt,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub sha256: Digest,
    pub expires: Option<SystemTime>,
    /// The claims of the JWT that the token was exchanged for. The role must still accept them.
    pub claims: Option<Arc<serde_json::Value>>,
    /// Names the keys that verified that JWT. Earlier versions did not record it.
    #[serde(default)]
    pub key_source: Option<Arc<str>>,
}

#[derive(Serialize)]
pub struct Summary {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub role: Arc<str>,
    kind: Kind,
    state: State,
    params: Params,
    subject: Option<String>,
    created_at: String,
    pub expires_at: Option<String>,
    /// For looking up the sandbox's limits, marks and leases.
    #[serde(skip)]
    pub sandbox: Sandbox,
}

impl Record {
    pub fn new(kind: Kind, role: &Role, params: Params, ttl: Option<Duration>) -> Self {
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
            expires: life.map(|life| after(created, life)),
            revoked: false,
            forget: None,
            tokens: Vec::new(),
        };
        record.remember(created);
        record
    }

    /// Sets `forget` for a sandbox that has just been seen. A kind that could register again as a
    /// new sandbox is kept past its expiry.
    pub fn remember(&mut self, now: SystemTime) {
        self.forget = match self.kind {
            Kind::Issued => self.expires,
            Kind::Network | Kind::Jwt if !self.revoked => {
                self.expires.max(Some(now + MEMORY + SLACK))
            }
            _ => None,
        };
    }

    pub fn into_revoked(self) -> Self {
        Self {
            revoked: true,
            forget: None,
            ..self.without_tokens()
        }
    }

    fn without_tokens(mut self) -> Self {
        self.tokens.clear();
        self
    }

    /// The time after which a call from the sandbox must postpone `forget`.
    pub fn renewal(&self) -> Option<SystemTime> {
        let forget = self.forget.filter(|_| self.kind != Kind::Issued)?;
        Some(forget.checked_sub(MEMORY).unwrap_or(forget))
    }

    /// When the sandbox ends, by its own expiry or by its role's current `lifetime`.
    pub fn deadline(&self, role: Option<&Arc<Role>>) -> Option<SystemTime> {
        let lifetime = role.and_then(|role| role.lifetime);
        let by_role = lifetime.map(|life| after(self.created, life));
        self.expires.into_iter().chain(by_role).min()
    }

    pub fn state(&self, policy: &Policy) -> State {
        let deadline = self.deadline(policy.role(&self.role));
        if self.revoked {
            State::Revoked
        } else if has_passed(deadline, SystemTime::now()) {
            State::Expired
        } else {
            State::Live
        }
    }

    pub fn sandbox(&self, name: &str) -> Sandbox {
        let (id, role, params) = (self.id.clone(), self.role.clone(), self.params.clone());
        let mut sandbox = Sandbox::new(id, name.into(), role, params, self.expires);
        sandbox.limits = self.limits.clone();
        sandbox
    }

    pub fn summary(&self, name: &str, policy: &Policy) -> Summary {
        Summary {
            id: self.id.clone(),
            name: name.into(),
            role: self.role.clone(),
            kind: self.kind,
            state: self.state(policy),
            params: self.params.clone(),
            subject: self.subject.clone(),
            created_at: timestamp(self.created),
            expires_at: self.deadline(policy.role(&self.role)).map(timestamp),
            sandbox: self.sandbox(name),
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
            "subject": self.subject,
            "expires_at": self.expires.map(timestamp),
            "operator": operator,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Expired,
    Revoked,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Issued, Self::Token, Self::Network, Self::Jwt];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Issued => "issued",
            Self::Token => "token",
            Self::Network => "network",
            Self::Jwt => "jwt",
        }
    }
}

/// After a loss of data, a revoked sandbox stays revoked, and one that can log in again keeps the
/// id that keys its counts. No token is restored, since the local copy may have missed its
/// revocation.
pub fn merge(versions: Versions<Record>) -> Option<Record> {
    let (copy, stored) = (versions.copy, versions.stored);
    let Some(copy) = copy else {
        let stored = stored.filter(|stored| stored.kind != Kind::Issued);
        return stored.map(Record::without_tokens);
    };
    if copy.kind == Kind::Issued {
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
    serde_json::from_str(json).is_ok_and(|record: Record| record.revoked)
}

pub fn after(start: SystemTime, life: Duration) -> SystemTime {
    start + life.min(LONGEST_LIFE)
}

pub fn has_passed(time: Option<SystemTime>, now: SystemTime) -> bool {
    time.is_some_and(|time| time <= now)
}
