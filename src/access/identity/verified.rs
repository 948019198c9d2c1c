//! Proof that a connection was authenticated, and the check that the proof is still valid.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::record::has_passed;
use super::table::SandboxEntry;
use super::{Identities, jwt, unauthenticated};
use crate::common::{Refusal, Sandbox, Secret};
use crate::policy::{Identify, Policy, Role};
use crate::secrets::SecretKeyring;

#[derive(Clone)]
pub struct VerifiedIdentity(IdentityKind);

#[derive(Clone)]
enum IdentityKind {
    Anonymous(Arc<Sandbox>),
    Fixed(Arc<Sandbox>),
    Login(Arc<SandboxLogin>),
}

struct SandboxLogin {
    entry: Arc<SandboxEntry>,
    proof: LoginProof,
    /// The expiry of the presented token, which its sandbox may outlive.
    expires: Option<SystemTime>,
}

/// The evidence that the sandbox presented. The policy must still accept it.
pub enum LoginProof {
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

impl VerifiedIdentity {
    /// For a gateway that serves one sandbox, which it started itself.
    pub fn fixed(sandbox: Arc<Sandbox>) -> Self {
        Self(IdentityKind::Fixed(sandbox))
    }

    pub(super) fn anonymous(sandbox: Arc<Sandbox>) -> Self {
        Self(IdentityKind::Anonymous(sandbox))
    }

    pub(super) fn new(
        entry: Arc<SandboxEntry>,
        proof: LoginProof,
        expires: Option<SystemTime>,
    ) -> Self {
        Self(IdentityKind::Login(Arc::new(SandboxLogin {
            entry,
            proof,
            expires,
        })))
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        match &self.0 {
            IdentityKind::Anonymous(sandbox) | IdentityKind::Fixed(sandbox) => sandbox,
            IdentityKind::Login(login) => &login.entry.sandbox,
        }
    }
}

impl Identities {
    /// Checks that the identity is still valid, without locking the tables or allocating.
    pub fn revalidate(
        &self,
        identity: &VerifiedIdentity,
        policy: &Policy,
        keyring: &SecretKeyring,
    ) -> Result<(), Refusal> {
        match &identity.0 {
            IdentityKind::Anonymous(_) if policy.roles().is_empty() => Ok(()),
            IdentityKind::Anonymous(_) => Err(unauthenticated("the gateway now asks for a login")),
            IdentityKind::Fixed(sandbox) if sandbox.is_live() => Ok(()),
            IdentityKind::Fixed(_) => Err(unauthenticated("this sandbox has ended")),
            IdentityKind::Login(login) => {
                login.revalidate(policy, keyring)?;
                self.check_fresh()
            }
        }
    }
}

impl SandboxLogin {
    fn revalidate(&self, policy: &Policy, keyring: &SecretKeyring) -> Result<(), Refusal> {
        let (record, now) = (&self.entry.record, SystemTime::now());
        // A refused call counts too, so a sandbox that keeps retrying is never registered as new.
        self.entry.set_seen(true);
        let role = policy.role(&record.role);
        if has_passed(record.deadline(role), now) {
            return Err(unauthenticated("this sandbox has expired"));
        }
        if self.entry.has_ended() {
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

impl LoginProof {
    fn is_accepted(&self, role: &Role, keyring: &SecretKeyring) -> Result<bool, Refusal> {
        let mut methods = role.identify.iter();
        Ok(match self {
            Self::Issued => true,
            Self::Network(address) => methods
                .any(|method| matches!(method, Identify::Network(net) if net.contains(address))),
            Self::Claims { claims, key_source } => methods.any(|method| {
                matches!(method, Identify::Jwt(rule) if jwt::rule_accepts(rule, claims)
                    && key_source.as_deref().is_none_or(|own| own == jwt::key_source(rule)))
            }),
            Self::Token { secret, value } => {
                let unavailable = || Refusal::SecretUnavailable(secret.clone());
                methods.any(|it| matches!(it, Identify::Token { secret: name } if name == secret))
                    && keyring.current(secret).ok_or_else(unavailable)? == *value
            }
        })
    }
}
