//! The implementations of `SecretSource`. A `RefreshTask` decides when to call them.

mod aws;
mod command;
mod github;
mod http_client;
mod jwt;
mod local;
mod oauth2;
mod refresh_token;
mod registry;
mod vault;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};

pub use local::LocalSources;
pub use refresh_token::merge_refresh_tokens;
pub use vault::VaultSession;

use super::lease::{Lease, LeaseSlot, SecretSource, SourceFuture, SourceKind};
use super::{IdentityToken, LeaseManager, SecretName, SecretSpec, SourceSpec};
use crate::common::Secret;
use http_client::SourceClient;

pub fn build_source(
    name: &str,
    spec: &SecretSpec,
    needs: SourceDependencies,
    local: &LocalSources,
    leases: &Arc<LeaseManager>,
    vault: impl FnOnce() -> Arc<VaultSession>,
) -> Box<dyn SecretSource> {
    let (dialer, ttl) = (&leases.dialer, spec.ttl);
    match spec.source.clone() {
        SourceSpec::Env(variable) => Box::new(local.variable(variable)),
        SourceSpec::File(path) => Box::new(local.file(name, path)),
        SourceSpec::Vault(spec) => {
            let vault = vault();
            Box::new(vault::VaultSource { spec, ttl, vault })
        }
        SourceSpec::Command(spec) => Box::new(command::CommandSource { spec, ttl }),
        SourceSpec::OAuth2(spec) => Box::new(oauth2::OAuth2Source::new(*spec, ttl, needs, leases)),
        SourceSpec::GithubApp(spec) => Box::new(github::GithubAppSource {
            server: SourceClient::new(spec.api.clone(), dialer),
            spec,
            needs,
        }),
        SourceSpec::Registry(spec) => Box::new(registry::RegistrySource {
            server: SourceClient::new(spec.realm.clone(), dialer),
            spec,
            needs,
        }),
        SourceSpec::Aws(spec) => Box::new(aws::AwsKeysSource {
            spec: *spec,
            needs,
            dialer: dialer.clone(),
        }),
        SourceSpec::SecretsManager(spec) => Box::new(aws::SecretsManagerSource {
            spec,
            ttl,
            needs,
            dialer: dialer.clone(),
        }),
    }
}

/// The secrets that a source depends on.
pub struct SourceDependencies(pub HashMap<SecretName, Arc<LeaseSlot>>);

impl SourceDependencies {
    async fn value(&self, name: &str) -> anyhow::Result<Secret> {
        Ok(self.lease(name).await?.value().clone())
    }

    async fn token(&self, token: &IdentityToken) -> anyhow::Result<Secret> {
        match token {
            IdentityToken::File(path) => local::read_secret_file(path).await,
            IdentityToken::Secret(name) => self.value(name).await,
        }
    }

    async fn lease(&self, name: &str) -> anyhow::Result<Arc<Lease>> {
        let slot = self.0.get(name).context("it needs an unknown secret")?;
        (slot.lease().await).map_err(|cause| anyhow!("it needs the secret `{name}`: {cause}"))
    }
}

/// White space or a byte order mark around a value is never part of the key.
fn trimmed(text: &str) -> anyhow::Result<Secret> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ensure!(!text.is_empty(), "it is empty");
    Ok(Secret::new(text))
}
