//! Authenticates a client by its address, proxy password and certificate.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use rustls::pki_types::CertificateDer;

use super::certificate::{self, CertificateLogin};
use super::proof::LoginProof;
use super::record::SandboxKind;
use super::registration::{SandboxCandidate, TWO_ROLES};
use super::token::{self, TokenDigest};
use super::{Identities, VerifiedIdentity, jwt, unauthenticated};
use crate::common::{Refusal, Sandbox};
use crate::policy::{Policy, Role};
use crate::secrets::SecretKeyring;

const NO_LOGIN: &str = "it needs the sandbox's token as the proxy password";
const WRONG_PASSWORD: &str = "the proxy password is unknown, expired or revoked";

const NO_ROLE: &str = "no role accepts the name in its client certificate";

/// What a client shows.
pub struct ClientCredentials<'a> {
    pub address: IpAddr,
    pub password: Option<&'a str>,
    /// Empty if it has none.
    pub certificates: &'a [CertificateDer<'static>],
}

impl Identities {
    /// If it fails, `claimed_id` gets the sandbox that the login names, if any.
    pub async fn identify(
        &self,
        policy: &Policy,
        keyring: &SecretKeyring,
        client: ClientCredentials<'_>,
        claimed_id: &OnceLock<Arc<str>>,
    ) -> Result<VerifiedIdentity, Refusal> {
        if policy.is_anonymous() {
            return Ok(VerifiedIdentity::anonymous(self.anonymous.clone()));
        }
        self.check_fresh()?;
        let peer = client.address.to_canonical();
        // A bad certificate never falls back to a password or a network.
        let certificate = match client.certificates {
            [] => None,
            chain => certificate::verify(policy, chain)?,
        };
        let certified_role = certificate.as_ref().map(|it| it.candidate.role);
        let by_address = || policy.role_index().roles_at(peer);
        let network_role = by_address().next();
        let is_ambiguous = |first: &Role| by_address().any(|role| role.name != first.name);
        // Boxed, so that these futures do not enlarge every connection's task.
        let identity = match (client.password, certificate, network_role) {
            (Some(password), ..) => {
                let found = Box::pin(self.by_password(policy, keyring, password)).await;
                let id = token::sandbox_id_in(password)
                    .filter(|id| id.bytes().all(|it| it.is_ascii_hexdigit()));
                if let (Err(_), Some(id)) = (&found, id) {
                    claimed_id.get_or_init(|| id.into());
                }
                found?
            }
            (
                None,
                Some(CertificateLogin {
                    candidate,
                    certificate,
                }),
                _,
            ) => {
                let (entry, expires) = (
                    Box::pin(self.find_or_register(candidate)).await?,
                    certificate.expires,
                );
                VerifiedIdentity::new(entry, LoginProof::Certificate(certificate), Some(expires))
            }
            (None, None, _) if !client.certificates.is_empty() => {
                return Err(unauthenticated(NO_ROLE));
            }
            (None, None, Some(role)) if is_ambiguous(role) => {
                return Err(unauthenticated(TWO_ROLES));
            }
            (None, None, Some(role)) => {
                let candidate =
                    SandboxCandidate::plain(SandboxKind::Network, role, peer.to_string());
                let entry = Box::pin(self.find_or_register(candidate)).await?;
                VerifiedIdentity::new(entry, LoginProof::Network(peer), None)
            }
            (None, None, None) if policy.role_index().takes_certificates() => {
                return Err(unauthenticated(
                    "it needs a client certificate, or the sandbox's token as the proxy password",
                ));
            }
            (None, None, None) => return Err(unauthenticated(NO_LOGIN)),
        };
        if by_address()
            .chain(certified_role)
            .any(|role| is_second_role(policy, role, identity.sandbox()))
        {
            return Err(unauthenticated(TWO_ROLES));
        }
        if let Err(refusal) = self.revalidate(&identity, policy, keyring) {
            claimed_id.get_or_init(|| identity.sandbox().id.clone());
            return Err(refusal);
        }
        Ok(identity)
    }

    /// Under `run`, every client is the one sandbox unless it has the token of a child of that one.
    pub async fn identify_within(
        &self,
        root: &Arc<Sandbox>,
        password: Option<&str>,
    ) -> Result<VerifiedIdentity, Refusal> {
        let Some((id, token)) = password.and_then(|it| Some((token::sandbox_id_in(it)?, it)))
        else {
            return Ok(VerifiedIdentity::fixed(root.clone()));
        };
        let child = Box::pin(self.by_issued_token(id, &TokenDigest::of(token))).await?;
        let is_own = child.sandbox().family_id() == &root.id;
        is_own
            .then_some(child)
            .ok_or_else(|| unauthenticated(WRONG_PASSWORD))
    }

    async fn by_password(
        &self,
        policy: &Policy,
        keyring: &SecretKeyring,
        password: &str,
    ) -> Result<VerifiedIdentity, Refusal> {
        if let Some(id) = token::sandbox_id_in(password) {
            return self.by_issued_token(id, &TokenDigest::of(password)).await;
        }
        if let Some(jwt) = jwt::UnverifiedJwt::parse(password, policy) {
            let (candidate, verified) = jwt.verify(policy, &self.jwks).await?;
            let entry = self.find_or_register(candidate).await?;
            let proof = LoginProof::Claims {
                claims: verified.claims,
                key_source: Some(verified.key_source),
            };
            return Ok(VerifiedIdentity::new(entry, proof, Some(verified.expires)));
        }
        self.by_static_token(keyring, password).await
    }

    async fn by_issued_token(
        &self,
        id: &str,
        digest: &TokenDigest,
    ) -> Result<VerifiedIdentity, Refusal> {
        let find = || {
            let entry = self.table.read().get_by_id(id)?;
            let token = (entry.record.tokens.iter()).find(|token| token.sha256 == *digest)?;
            let proof = token.claims.clone().map_or(LoginProof::Issued, |claims| {
                let key_source = token.key_source.clone();
                LoginProof::Claims { claims, key_source }
            });
            let proof = (entry.record.parent.as_ref()).map_or(proof, |it| it.login.clone());
            Some(VerifiedIdentity::new(entry.clone(), proof, token.expires))
        };
        if let Some(identity) = find() {
            return Ok(identity);
        }
        // Another process may have issued it a moment ago.
        self.catch_up().await?;
        find().ok_or_else(|| unauthenticated(WRONG_PASSWORD))
    }

    async fn by_static_token(
        &self,
        keyring: &SecretKeyring,
        password: &str,
    ) -> Result<VerifiedIdentity, Refusal> {
        let digest = TokenDigest::of(password);
        let mut found: Result<(&Role, _, _), _> = Err(unauthenticated(WRONG_PASSWORD));
        for (role, secret) in keyring.token_candidates(password) {
            match (keyring.value(secret).await, &found) {
                (Ok(value), _) if TokenDigest::of_secret(&value) != digest => {}
                (Ok(value), Err(_)) => found = Ok((role, secret.clone(), value)),
                (Ok(_), Ok((first, ..))) if first.name != role.name => {
                    return Err(unauthenticated(TWO_ROLES));
                }
                // The password may be the very token that cannot be read.
                (Err(unavailable), Err(_)) => found = Err(unavailable),
                (_, Ok(_)) => {}
            }
        }
        let (role, secret, value) = found?;
        let candidate = SandboxCandidate::plain(SandboxKind::Token, role, secret.to_string());
        let entry = self.find_or_register(candidate).await?;
        let proof = LoginProof::Token { secret, value };
        Ok(VerifiedIdentity::new(entry, proof, None))
    }
}

/// A child may call from its ancestors' network or with their certificate. And a team's network or
/// CA cannot shut out another file's sandboxes.
fn is_second_role(policy: &Policy, other: &Role, sandbox: &Sandbox) -> bool {
    let team = policy.role(&sandbox.role).map(|role| &role.team);
    other.name != sandbox.role
        && !sandbox.ancestor_roles().contains(&other.name)
        && (other.team.is_none() || team == Some(&other.team))
}
