//! Vault and OpenBao. The gateway's own token is an ordinary lease with its own refresh task.

mod client;
mod login;
mod read;
mod server;

use std::sync::Arc;

use anyhow::anyhow;
use serde_json::Value;

pub use read::VaultSource;

use super::SourceDependencies;
use super::http_client::SourceResponse;
use crate::secrets::lease::{
    FetchFailure, Lease, LeaseSlot, RefreshConfig, VAULT_TOKEN, spawn_refresh,
};
use crate::secrets::{LeaseManager, VaultSettings};
use client::{VaultClient, VaultEffect};
use login::VaultTokenSource;

pub struct VaultSession {
    pub settings: VaultSettings,
    client: Arc<VaultClient>,
    pub login: Arc<RefreshConfig>,
    token: LeaseSlot,
}

impl VaultSession {
    pub fn start(
        settings: &VaultSettings,
        needs: SourceDependencies,
        leases: &Arc<LeaseManager>,
    ) -> Self {
        let client = Arc::new(VaultClient::new(settings, &leases.dialer));
        let login = Arc::new(RefreshConfig {
            is_login_token: false,
            name: VAULT_TOKEN.into(),
            source: Box::new(VaultTokenSource {
                settings: settings.clone(),
                client: client.clone(),
                needs,
            }),
            ttl: None,
            is_injected: false,
            field_use: Default::default(),
            // A token outlives the proof that it was issued for, so it does not follow that secret.
            needs: Default::default(),
            masks: Arc::default(),
            leases: leases.clone(),
            tasks: leases.vault_token_tasks.clone(),
        });
        let token = spawn_refresh(&login, None, &leases.vault_closing);
        Self {
            settings: settings.clone(),
            client,
            login,
            token,
        }
    }

    pub fn invalidate_token(&self) {
        self.token.invalidate();
    }

    /// Reads `path`, or writes `body` to it. Also returns the token that made the call.
    async fn call(
        &self,
        effect: VaultEffect,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<(SourceResponse, Arc<Lease>)> {
        let token = self.token().await?;
        let response = self
            .client
            .call(effect, path, Some(token.value()), body)
            .await?;
        // A valid token also gets 403 if its policy forbids the call. A new login would not help.
        if response.status() != 403 || self.client.lookup_self(token.value()).await?.status() != 403
        {
            return Ok((response, token));
        }
        let token = self.token.replace(&token).await.map_err(no_token)?;
        let response = self
            .client
            .call(effect, path, Some(token.value()), body)
            .await?;
        Ok((response, token))
    }

    async fn token(&self) -> anyhow::Result<Arc<Lease>> {
        self.token.lease().await.map_err(no_token)
    }
}

fn no_token(cause: FetchFailure) -> anyhow::Error {
    anyhow!("there is no token for Vault: {cause}")
}
