//! The gateway's own Vault token: one that it was given, or one from a login.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::client::{Client, success, variable};
use crate::common::sandbox::Params;
use crate::common::secret::Secret;
use crate::secrets::lease::{FOREVER, Grant, Renewal, Term};
use crate::secrets::source::http_client::{seconds_at, secret_at};
use crate::secrets::source::{Answer, Issuer, Kind, Needs, local, trimmed};
use crate::secrets::{VaultLogin, VaultMethod, VaultSettings};

/// How often a token file is read, since an agent may put another token in it.
const FILE_POLL: Duration = Duration::from_secs(30);

pub struct Login {
    pub settings: VaultSettings,
    pub client: Arc<Client>,
    pub needs: Needs,
}

impl Issuer for Login {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Stored))
    }

    fn fetch<'a>(&'a self, _: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async {
            match &self.settings.login {
                Some(login) => (self.log_in(login).await)
                    .with_context(|| format!("the login at auth/{}", login.mount)),
                None => self.given().await,
            }
        })
    }

    fn renew<'a>(&'a self, grant: &'a Grant) -> Answer<'a, Option<Term>> {
        Box::pin(async {
            let Some(Renewal { life, token }) = &grant.renewal else {
                return Ok(None);
            };
            let asked = SystemTime::now();
            let granted = self.renew_self(token).await?;
            Ok(is_full(granted, *life).then(|| Term::stated(asked, granted)))
        })
    }

    fn revoke<'a>(&'a self, token: &'a Secret) -> Answer<'a, ()> {
        Box::pin(async {
            let (path, body) = ("auth/token/revoke-self", json!({}));
            match self.client.call(path, Some(token), Some(&body)).await? {
                gone if gone.status() == 403 => Ok(()),
                reply => success(reply).map(drop),
            }
        })
    }

    fn address(&self) -> String {
        self.client.address()
    }
}

impl Login {
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn log_in(&self, login: &VaultLogin) -> anyhow::Result<Grant> {
        let body = match &login.method {
            VaultMethod::AppRole { role_id, secret_id } => match secret_id {
                Some(name) => {
                    let secret_id = self.needs.value(name).await?;
                    json!({ "role_id": role_id, "secret_id": secret_id.expose() })
                }
                None => json!({ "role_id": role_id }),
            },
            VaultMethod::Jwt { role, token } => {
                let jwt = self.needs.token(token).await?;
                json!({ "role": role, "jwt": jwt.expose() })
            }
        };
        let (path, asked) = (format!("auth/{}/login", login.mount), SystemTime::now());
        let reply = self.client.call(&path, None, Some(&body)).await?;
        let reply = reply.success("Vault", &["/errors/0"])?;
        let token = secret_at(&reply, "/auth/client_token")?;
        let life = seconds_at(&reply, "/auth/lease_duration").filter(|life| !life.is_zero());
        let life = life.unwrap_or(FOREVER);
        let says = |pointer, value: Value| reply.pointer(pointer) == Some(&value);
        Ok(Grant {
            // A batch token cannot be revoked.
            handle: (!says("/auth/token_type", "batch".into())).then(|| token.clone()),
            renewal: says("/auth/renewable", true.into()).then(|| Renewal {
                life,
                token: token.clone(),
            }),
            ..Grant::new(token, Term::stated(asked, life))
        })
    }

    /// Reads a supplied token. It is renewed but never revoked, since the gateway does not own it.
    async fn given(&self) -> anyhow::Result<Grant> {
        let token = match &self.settings.token_file {
            Some(path) => local::read(path).await?,
            None => trimmed(&variable("TOKEN").context(
                "set `vault.auth` or `vault.token_file` in the policy, or VAULT_TOKEN",
            )?)?,
        };
        let asked = SystemTime::now();
        let about = match self.client.look_up(&token).await? {
            // A token may not be allowed to look itself up, and an agent may answer for Vault.
            reply if matches!(reply.status(), 403 | 404) => Value::Null,
            reply => success(reply)?,
        };
        let mut life = seconds_at(&about, "/data/ttl").filter(|life| !life.is_zero());
        if life.is_some() && about.pointer("/data/renewable") == Some(&true.into()) {
            life = self.renew_self(&token).await.ok().or(life);
        }
        let mut term = life.map_or(Term::assumed(FOREVER), |life| Term::stated(asked, life));
        if self.settings.token_file.is_some() {
            term.refresh = term.refresh.min(asked + FILE_POLL);
        }
        Ok(Grant::new(token, term))
    }

    async fn renew_self(&self, token: &Secret) -> anyhow::Result<Duration> {
        let (path, body) = ("auth/token/renew-self", json!({}));
        let reply = success(self.client.call(path, Some(token), Some(&body)).await?)?;
        seconds_at(&reply, "/auth/lease_duration").context("the reply has no `lease_duration`")
    }
}

/// Vault grants a shorter lifetime than at first once the maximum TTL is near.
pub fn is_full(granted: Duration, first: Duration) -> bool {
    granted >= first.mul_f64(0.9)
}
