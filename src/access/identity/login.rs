//! Authenticates a client by its address and proxy password.

use std::net::IpAddr;

use super::record::Kind;
use super::registration::{Arrival, TWO_ROLES};
use super::token::{self, Digest};
use super::verified::Proof;
use super::{Identities, Pass, jwt, unauthenticated};
use crate::common::refusal::Refusal;
use crate::policy::{Policy, Role};
use crate::secrets::Keyring;

const NO_LOGIN: &str = "it needs the sandbox's token as the proxy password";
const WRONG_PASSWORD: &str = "the proxy password is unknown, expired or revoked";

impl Identities {
    pub async fn identify(
        &self,
        policy: &Policy,
        keyring: &Keyring,
        peer: IpAddr,
        password: Option<&str>,
    ) -> Result<Pass, Refusal> {
        if policy.roles().is_empty() {
            return Ok(Pass::anonymous(self.anonymous.clone()));
        }
        self.check_fresh()?;
        let peer = peer.to_canonical();
        let mut by_address = policy.logins().roles_at(peer);
        let resident = by_address.next();
        if resident.is_some_and(|first| by_address.any(|role| role.name != first.name)) {
            return Err(unauthenticated(TWO_ROLES));
        }
        // Boxed, so that these futures do not enlarge every connection's task.
        let pass = match (password, resident) {
            (Some(password), _) => Box::pin(self.by_password(policy, keyring, password)).await?,
            (None, Some(role)) => {
                let arrival = Arrival::plain(Kind::Network, role, peer.to_string());
                let member = Box::pin(self.admit(arrival)).await?;
                Pass::new(member, Proof::Network(peer), None)
            }
            (None, None) => return Err(unauthenticated(NO_LOGIN)),
        };
        if resident.is_some_and(|role| role.name != pass.sandbox().role) {
            return Err(unauthenticated(TWO_ROLES));
        }
        self.confirm(&pass, policy, keyring)?;
        Ok(pass)
    }

    async fn by_password(
        &self,
        policy: &Policy,
        keyring: &Keyring,
        password: &str,
    ) -> Result<Pass, Refusal> {
        if let Some(id) = token::id_in(password) {
            return self.by_issued_token(id, &Digest::of(password)).await;
        }
        if let Some(jwt) = jwt::Unverified::read(password, policy) {
            let (arrival, verified) = jwt.verify(policy, &self.issuers).await?;
            let member = self.admit(arrival).await?;
            let proof = Proof::Claims {
                claims: verified.claims,
                key_source: Some(verified.key_source),
            };
            return Ok(Pass::new(member, proof, Some(verified.expires)));
        }
        self.by_static_token(keyring, password).await
    }

    async fn by_issued_token(&self, id: &str, digest: &Digest) -> Result<Pass, Refusal> {
        let find = || {
            let member = self.table.read().with_id(id)?;
            let token = (member.record.tokens.iter()).find(|token| token.sha256 == *digest)?;
            let proof = token.claims.clone().map_or(Proof::Issued, |claims| {
                let key_source = token.key_source.clone();
                Proof::Claims { claims, key_source }
            });
            Some(Pass::new(member.clone(), proof, token.expires))
        };
        if let Some(pass) = find() {
            return Ok(pass);
        }
        // Another process may have issued it a moment ago.
        self.catch_up().await?;
        find().ok_or_else(|| unauthenticated(WRONG_PASSWORD))
    }

    async fn by_static_token(&self, keyring: &Keyring, password: &str) -> Result<Pass, Refusal> {
        let digest = Digest::of(password);
        let mut found: Result<(&Role, _, _), _> = Err(unauthenticated(WRONG_PASSWORD));
        for (role, secret) in keyring.tokens_like(password) {
            match (keyring.value(secret).await, &found) {
                (Ok(value), _) if Digest::of_secret(&value) != digest => {}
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
        let arrival = Arrival::plain(Kind::Token, role, secret.to_string());
        let member = self.admit(arrival).await?;
        Ok(Pass::new(member, Proof::Token { secret, value }, None))
    }
}
