//! Proof that a connection was authenticated, and the check that the proof is still valid.

use std::sync::Arc;
use std::time::SystemTime;

use super::proof::LoginProof;
use super::record::has_passed;
use super::table::SandboxEntry;
use super::{Identities, unauthenticated};
use crate::common::{Refusal, Sandbox};
use crate::policy::{Policy, Role};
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

impl VerifiedIdentity {
    /// When the sandbox or this login ends, if nobody revokes it first.
    pub fn deadline(&self, policy: &Policy) -> Option<SystemTime> {
        let IdentityKind::Login(login) = &self.0 else {
            return self.sandbox().expires;
        };
        let records = login.entry.lineage().map(|entry| &entry.record);
        records
            .filter_map(|record| record.deadline(policy.role(&record.role)))
            .chain(login.expires)
            .min()
    }

    pub(super) fn storable_proof(&self) -> LoginProof {
        match &self.0 {
            IdentityKind::Login(login) => login.proof.storable(),
            IdentityKind::Anonymous(_) | IdentityKind::Fixed(_) => LoginProof::Issued,
        }
    }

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
            IdentityKind::Anonymous(_) if policy.is_anonymous() => Ok(()),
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
    /// A child is valid for as long as each of its ancestors is.
    fn revalidate(&self, policy: &Policy, keyring: &SecretKeyring) -> Result<(), Refusal> {
        let now = SystemTime::now();
        let mut role = current_role(&self.entry, policy, now)?;
        if has_passed(self.expires, now) {
            return Err(unauthenticated(
                "its token or certificate has expired; connect again with a new one",
            ));
        }
        for ancestor in self.entry.lineage().skip(1) {
            let own = current_role(ancestor, policy, now);
            let own = own.map_err(|_| unauthenticated("this sandbox's parent has ended"))?;
            if !own.children.contains(&role.name) {
                return Err(unauthenticated(
                    "its parent's role no longer has such children",
                ));
            }
            role = own;
        }
        match self.proof.is_accepted(role, keyring)? {
            true => Ok(()),
            false => Err(unauthenticated("its role no longer accepts this login")),
        }
    }
}

fn current_role<'a>(
    entry: &SandboxEntry,
    policy: &'a Policy,
    now: SystemTime,
) -> Result<&'a Role, Refusal> {
    // A refused call counts too, so a sandbox that keeps retrying is never registered as new.
    entry.set_seen(true);
    let (record, role) = (&entry.record, policy.role(&entry.record.role));
    if has_passed(record.deadline(role), now) {
        return Err(unauthenticated("this sandbox has expired"));
    }
    if entry.has_ended() {
        return Err(unauthenticated("this sandbox was revoked"));
    }
    let role = role.ok_or_else(|| unauthenticated("this sandbox's role no longer exists"))?;
    if !(role.params.iter()).all(|name| record.params.contains_key(name)) {
        return Err(unauthenticated(
            "its role now has a parameter that this sandbox lacks",
        ));
    }
    Ok(role)
}
