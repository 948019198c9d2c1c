//! Removes a login from the store, and revokes its tokens (RFC 7009).

use std::sync::Arc;

use anyhow::anyhow;

use super::pinned::PinnedLogin;
use crate::common::Secret;
use crate::net::upstream::Dialer;
use crate::secrets::StoreBinding;
use crate::secrets::source::refresh_token::Grant;
use crate::secrets::source::token_endpoint::field;
use crate::secrets::stored::{StoredEntry, StoredSecrets};

pub enum Revocation {
    Revoked,
    /// The server has no endpoint for it.
    Unsupported,
    Failed(anyhow::Error),
}

/// The login is removed whether or not it can be revoked.
pub async fn sign_out(
    stored: StoredSecrets<'_>,
    entry: &StoredEntry,
    binding: Option<&StoreBinding>,
    dialer: &Arc<Dialer>,
) -> anyhow::Result<Revocation> {
    let value = stored.decrypt(entry).await?;
    stored.remove(entry, binding).await?;
    let value = value.ok_or_else(|| anyhow!("it was stored under another `lease-key`"));
    let revoked = async { revoke(stored, &PinnedLogin::decode(&value?)?, dialer).await };
    Ok(revoked.await.unwrap_or_else(Revocation::Failed))
}

/// A server that revokes a refresh token should also end its access tokens (§2.1).
async fn revoke(
    stored: StoredSecrets<'_>,
    login: &PinnedLogin,
    dialer: &Arc<Dialer>,
) -> anyhow::Result<Revocation> {
    let (token, hint) = match login.seed().map(|seed| Grant::new(&seed)) {
        Some(grant) => (grant.forget(stored.store()).await?, "refresh_token"),
        None => (Secret::new(&login.access_token), "access_token"),
    };
    let Some(url) = &login.revocation_url else {
        return Ok(Revocation::Unsupported);
    };
    let form = vec![("token", token), field("token_type_hint", hint)];
    let server = login.servers(dialer).client(url)?;
    login.client.authenticate(None).post(&server, form).await?;
    Ok(Revocation::Revoked)
}
