//! Vault and OpenBao. The gateway's own token is an ordinary lease with its own refresh task.

mod client;
mod login;
mod read;

use std::sync::Arc;

use anyhow::anyhow;
use serde_json::Value;

pub use read::Read;

use super::http_client::Reply;
use super::{Issuer, Needs};
use crate::secrets::lease::{Cause, Job, Lease, Slot, VAULT_TOKEN, keep};
use crate::secrets::{Leases, VaultSettings};
use client::Client;
use login::Login;

pub struct Vault {
    pub settings: VaultSettings,
    client: Arc<Client>,
    login: Arc<Job>,
    token: Slot,
}

impl Vault {
    pub fn start(settings: &VaultSettings, needs: Needs, leases: &Arc<Leases>) -> Self {
        let client = Arc::new(Client::new(settings, &leases.dialer));
        let login = Arc::new(Job {
            is_login: false,
            name: VAULT_TOKEN.into(),
            issuer: Box::new(Login {
                settings: settings.clone(),
                client: client.clone(),
                needs,
            }),
            ttl: None,
            sent: false,
            masks: Arc::default(),
            leases: leases.clone(),
            tasks: leases.logins.clone(),
        });
        let token = keep(&login, None, &leases.logging_out);
        Self {
            settings: settings.clone(),
            client,
            login,
            token,
        }
    }

    pub fn login(&self) -> &dyn Issuer {
        &*self.login.issuer
    }

    /// Reads `path`, or writes `body` to it. Also returns the token that made the call.
    async fn call(&self, path: &str, body: Option<&Value>) -> anyhow::Result<(Reply, Arc<Lease>)> {
        let token = self.token().await?;
        let reply = self.client.call(path, Some(token.value()), body).await?;
        // A valid token also gets 403 if its policy forbids the call. A new login would not help.
        if reply.status() != 403 || self.client.look_up(token.value()).await?.status() != 403 {
            return Ok((reply, token));
        }
        let token = self.token.replace(&token).await.map_err(no_token)?;
        let reply = self.client.call(path, Some(token.value()), body).await?;
        Ok((reply, token))
    }

    async fn token(&self) -> anyhow::Result<Arc<Lease>> {
        self.token.lease().await.map_err(no_token)
    }
}

fn no_token(cause: Cause) -> anyhow::Error {
    anyhow!("there is no token for Vault: {cause}")
}
