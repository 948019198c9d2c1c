//! The access tokens of a stored login.

use std::future::ready;

use anyhow::bail;
use futures_util::future::BoxFuture;

use super::VARIANT;
use super::pinned::PinnedLogin;
use crate::common::Secret;
use crate::secrets::LoginSpec;
use crate::secrets::lease::{FetchContext, FetchedSecret, SecretSource, SourceFuture, SourceKind};
use crate::secrets::source::refresh_token::Grant;
use crate::secrets::source::stored::{StoredReader, validity};
use crate::secrets::source::token_endpoint::{error_code, field};
use crate::secrets::stored::{EXPIRED, unset};

pub struct LoginSource {
    pub spec: LoginSpec,
    pub reader: StoredReader,
}

impl SecretSource for LoginSource {
    /// Read at the start, so that `run` can say that a login is needed.
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Stored))
    }

    fn fetch<'a>(&'a self, context: &'a FetchContext) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(self.access_token(context))
    }

    fn uses_grants(&self) -> bool {
        true
    }

    fn seed_of<'a>(&'a self, grant_id: &'a str) -> BoxFuture<'a, Option<Secret>> {
        Box::pin(async move {
            let (stored, binding) = self.reader.open().ok()?;
            let (_, value) = stored.read(binding).await.ok()?;
            let seed = PinnedLogin::decode(&value).ok()?.seed();
            seed.filter(|seed| Grant::new(seed).id() == grant_id)
        })
    }
}

impl LoginSource {
    async fn access_token(&self, context: &FetchContext<'_>) -> anyhow::Result<FetchedSecret> {
        let (stored, binding) = self.reader.open()?;
        let (entry, value) = stored.read(binding).await?;
        let login = PinnedLogin::decode(&value)?;
        let Some(seed) = login.seed() else {
            let mut validity = validity();
            if let Some(end) = entry.value.expires_at {
                validity = validity.capped_at(end);
            }
            return Ok(FetchedSecret::new(
                Secret::new(login.access_token),
                validity,
            ));
        };
        let (login, leases) = (&login, &self.reader.leases);
        let refresh = |token| async move {
            // A logout may have come while this waited for the grant's lock.
            stored.find(binding).await?;
            let mut form = vec![
                field("grant_type", "refresh_token"),
                ("refresh_token", token),
            ];
            form.extend(login.resource.iter().map(|text| field("resource", text)));
            let secret = match &self.spec.client_secret {
                Some(name) => Some(context.value(name).await?),
                None => None,
            };
            let server = login.servers(&leases.dialer).client(&login.token_url)?;
            login.client.authenticate(secret).post(&server, form).await
        };
        let grant = Grant::new(&seed);
        match (grant.access_token(leases, VARIANT, None, refresh)).await {
            Err(error) if self.has_ended(&error) => {
                stored.mark_expired(entry).await?;
                bail!(unset(binding, EXPIRED))
            }
            outcome => outcome,
        }
    }

    /// Whether only a new login can help. `bad_refresh_token` is GitHub's `invalid_grant`.
    fn has_ended(&self, error: &anyhow::Error) -> bool {
        match error_code(error) {
            Some("invalid_grant" | "bad_refresh_token") => true,
            // The server has dropped the client that the login registered.
            Some("invalid_client") => self.spec.client_id.is_none(),
            _ => false,
        }
    }
}
