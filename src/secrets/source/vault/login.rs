//! The gateway's own Vault token: one that it was given, or one from a login.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::client::VaultEffect::{Idempotent, MayIssue};
use super::client::{VaultClient, success};
use crate::common::Secret;
use crate::secrets::ambient::vault::env_setting;
use crate::secrets::lease::{FOREVER, FetchedSecret, RenewalParams, Validity};
use crate::secrets::source::http_client::{seconds_at, secret_at};
use crate::secrets::source::{
    FetchContext, SecretSource, SourceDependencies, SourceFuture, SourceKind, identity_token,
    local, trimmed,
};
use crate::secrets::{VaultLogin, VaultMethod, VaultSettings};

/// How often a token that others may replace is checked: one in a file, or an agent's own.
const FILE_POLL: Duration = Duration::from_secs(30);

pub struct VaultTokenSource {
    pub settings: VaultSettings,
    pub client: Arc<VaultClient>,
    pub needs: SourceDependencies,
}

impl SecretSource for VaultTokenSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Stored))
    }

    fn fetch<'a>(&'a self, _: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            match &self.settings.login {
                Some(login) => (self.log_in(login).await)
                    .with_context(|| format!("the login at auth/{}", login.mount)),
                None => self.supplied_token().await,
            }
        })
    }

    fn renew<'a>(&'a self, fetched: &'a FetchedSecret) -> SourceFuture<'a, Option<Validity>> {
        Box::pin(async {
            let Some(RenewalParams { lifetime, token }) = &fetched.renewal else {
                return Ok(None);
            };
            let requested_at = SystemTime::now();
            let granted = self.renew_self(token).await?;
            Ok(is_full_lifetime(granted, *lifetime)
                .then(|| Validity::from_lifetime(requested_at, granted)))
        })
    }

    fn revoke<'a>(&'a self, token: &'a Secret) -> SourceFuture<'a, ()> {
        Box::pin(async {
            let (path, body) = ("auth/token/revoke-self", json!({}));
            match self
                .client
                .call(Idempotent, path, Some(token), Some(&body))
                .await?
            {
                gone if gone.status() == 403 => Ok(()),
                response => success(response).map(drop),
            }
        })
    }

    fn address(&self) -> String {
        self.client.address()
    }
}

impl VaultTokenSource {
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn log_in(&self, login: &VaultLogin) -> anyhow::Result<FetchedSecret> {
        let context = FetchContext::new(&self.needs, None);
        let body = match &login.method {
            VaultMethod::AppRole { role_id, secret_id } => match secret_id {
                Some(name) => {
                    let secret_id = context.value(name).await?;
                    json!({ "role_id": role_id, "secret_id": secret_id.expose() })
                }
                None => json!({ "role_id": role_id }),
            },
            VaultMethod::Jwt { role, token } => {
                let jwt = identity_token(&context, token).await?;
                json!({ "role": role, "jwt": jwt.expose() })
            }
            VaultMethod::Cert { role } => {
                let has_cert = self.client.server.access.client_cert.is_some();
                ensure!(
                    has_cert,
                    "set `vault.client_cert` in the policy, or VAULT_CLIENT_CERT"
                );
                // With no name, Vault tries each role.
                json!({ "name": role.as_deref().unwrap_or_default() })
            }
        };
        let (path, requested_at) = (format!("auth/{}/login", login.mount), SystemTime::now());
        let response = self.client.call(MayIssue, &path, None, Some(&body)).await?;
        let response = response.success("Vault", &["/errors/0"])?;
        let token = secret_at(&response, "/auth/client_token")?;
        let life = seconds_at(&response, "/auth/lease_duration").filter(|life| !life.is_zero());
        let lifetime = life.unwrap_or(FOREVER);
        let says = |pointer, value: Value| response.pointer(pointer) == Some(&value);
        Ok(FetchedSecret {
            // A batch token cannot be revoked.
            revocation_handle: (!says("/auth/token_type", "batch".into())).then(|| token.clone()),
            renewal: says("/auth/renewable", true.into()).then(|| RenewalParams {
                lifetime,
                token: token.clone(),
            }),
            ..FetchedSecret::new(token, Validity::from_lifetime(requested_at, lifetime))
        })
    }

    /// Reads a supplied token. It is renewed but never revoked, since the gateway does not own it.
    async fn supplied_token(&self) -> anyhow::Result<FetchedSecret> {
        let saved = self.client.server.access.home_token.as_ref();
        let file = (self.settings.token_file.as_ref()).or(saved.filter(|path| path.exists()));
        let given = match (file, env_setting("TOKEN")) {
            (Some(path), _) => Some(local::read_secret_file(path).await?),
            (None, token) => token.as_deref().map(trimmed).transpose()?,
        };
        // A Vault Agent or Proxy adds its own token to a call that has none.
        let token = given.clone().unwrap_or(Secret::new(""));
        let requested_at = SystemTime::now();
        let about = match self.client.lookup_self(&token).await? {
            response if given.is_none() && (400..500).contains(&response.status()) => bail!(
                "set `vault.auth` or `vault.token_file` in the policy, or VAULT_TOKEN, or run \
                 `vault login`"
            ),
            // A token may not be allowed to look itself up, and an agent may answer for Vault.
            response if matches!(response.status(), 403 | 404) => Value::Null,
            response => success(response)?,
        };
        let mut life = seconds_at(&about, "/data/ttl").filter(|life| !life.is_zero());
        if life.is_some() && about.pointer("/data/renewable") == Some(&true.into()) {
            life = self.renew_self(&token).await.ok().or(life);
        }
        let mut validity = life.map_or(Validity::from_ttl(FOREVER), |life| {
            Validity::from_lifetime(requested_at, life)
        });
        if file.is_some() || given.is_none() {
            validity.refresh_at = validity.refresh_at.min(requested_at + FILE_POLL);
        }
        Ok(FetchedSecret::new(token, validity))
    }

    async fn renew_self(&self, token: &Secret) -> anyhow::Result<Duration> {
        let (path, body) = ("auth/token/renew-self", json!({}));
        let response = success(
            self.client
                .call(Idempotent, path, Some(token), Some(&body))
                .await?,
        )?;
        seconds_at(&response, "/auth/lease_duration").context("the reply has no `lease_duration`")
    }
}

/// Vault grants a shorter lifetime than at first once the maximum TTL is near.
pub fn is_full_lifetime(granted: Duration, first: Duration) -> bool {
    granted >= first.mul_f64(0.9)
}
