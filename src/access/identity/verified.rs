//! Proof that a connection was authenticated, and the check that the proof is still valid.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::record::has_passed;
use super::table::Member;
use super::{Identities, jwt, unauthenticated};
use crate::common::refusal::Refusal;
use crate::common::sandbox::Sandbox;
use crate::common::secret::Secret;
use crate::policy::{Identify, Policy, Role};
use crate::secrets::Keyring;

#[derive(Clone)]
pub struct Pass(Holder);

#[derive(Clone)]
enum Holder {
    Anonymous(Arc<Sandbox>),
    Fixed(Arc<Sandbox>),
    Member(Arc<Login>),
}

struct Login {
    member: Arc<Member>,
    proof: Proof,
    /// The expiry of the presented token, which its sandbox may outlive.
    expires: Option<SystemTime>,
}

/// The evidence that the sandbox presented. The policy must still accept it.
pub enum Proof {
    Issued,
    Token {
        secret: Arc<str>,
        value: Secret,
    },
    Network(IpAddr),
    Claims {
        claims: Arc<serde_json::Value>,
        /// The location of the keys that verified the claims.
        key_source: Option<Arc<str>>,
    },
}

impl Pass {
    /// For a gateway that serves one sandbox, which it started itself.
    pub fn fixed(sandbox: Arc<Sandbox>) -> Self {
        Self(Holder::Fixed(sandbox))
    }

    pub(super) fn anonymous(sandbox: Arc<Sandbox>) -> Self {
        Self(Holder::Anonymous(sandbox))
    }

    pub(super) fn new(member: Arc<Member>, proof: Proof, expires: Option<SystemTime>) -> Self {
        Self(Holder::Member(Arc::new(Login {
            member,
            proof,
            expires,
        })))
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        match &self.0 {
            Holder::Anonymous(sandbox) | Holder::Fixed(sandbox) => sandbox,
            Holder::Member(login) => &login.member.sandbox,
        }
    }
}

impl Identities {
    /// Checks that the identity is still valid, without locking the tables or allocating.
    pub fn confirm(&self, pass: &Pass, policy: &Policy, keyring: &Keyring) -> Result<(), Refusal> {
        match &pass.0 {
            Holder::Anonymous(_) if policy.roles().is_empty() => Ok(()),
            Holder::Anonymous(_) => Err(unauthenticated("the gateway now asks for a login")),
            Holder::Fixed(sandbox) if sandbox.is_live() => Ok(()),
            Holder::Fixed(_) => Err(unauthenticated("this sandbox has ended")),
            Holder::Member(login) => {
                login.confirm(policy, keyring)?;
                self.check_fresh()
            }
        }
    }
}

impl Login {
    fn confirm(&self, policy: &Policy, keyring: &Keyring) -> Result<(), Refusal> {
        let (record, now) = (&self.member.record, SystemTime::now());
        // A refused call counts too, so a sandbox that keeps retrying is never registered as new.
        self.member.set_seen(true);
        let role = policy.role(&record.role);
        if has_passed(record.deadline(role), now) {
            return Err(unauthenticated("this sandbox has expired"));
        }
        if self.member.has_ended() {
            return Err(unauthenticated("this sandbox was revoked"));
        }
        if has_passed(self.expires, now) {
            return Err(unauthenticated(
                "the token has expired; connect again with a new one",
            ));
        }
        let role = role.ok_or_else(|| unauthenticated("this sandbox's role no longer exists"))?;
        if !(role.params.iter()).all(|name| record.params.contains_key(name)) {
            return Err(unauthenticated(
                "its role now has a parameter that this sandbox lacks",
            ));
        }
        match self.proof.is_accepted(role, keyring)? {
            true => Ok(()),
            false => Err(unauthenticated("its role no longer accepts this login")),
        }
    }
}

impl Proof {
    fn is_accepted(&self, role: &Role, keyring: &Keyring) -> Result<bool, Refusal> {
        let mut ways = role.identify.iter();
        Ok(match self {
            Self::Issued => true,
            Self::Network(address) => {
                ways.any(|way| matches!(way, Identify::Network(net) if net.contains(address)))
            }
            Self::Claims { claims, key_source } => ways.any(|way| {
                matches!(way, Identify::Jwt(rule) if jwt::fits(rule, claims)
                    && key_source.as_deref().is_none_or(|own| own == jwt::key_source(rule)))
            }),
            Self::Token {
                secret: name,
                value,
            } => {
                let unavailable = || Refusal::SecretUnavailable(name.clone());
                ways.any(|way| matches!(way, Identify::Token { secret } if secret == name))
                    && keyring.current(name).ok_or_else(unavailable)? == *value
            }
        })
    }
}
