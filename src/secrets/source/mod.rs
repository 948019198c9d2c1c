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

pub use local::Local;
pub use refresh_token::merge_refresh_tokens;
pub use vault::Vault;

use super::lease::{Answer, Issuer, Kind, Lease, Slot};
use super::{Leases, Name, Source, Spec, Token};
use crate::common::secret::Secret;
use http_client::Server;

pub fn issuer(
    name: &str,
    spec: &Spec,
    needs: Needs,
    local: &Local,
    leases: &Arc<Leases>,
    vault: impl FnOnce() -> Arc<Vault>,
) -> Box<dyn Issuer> {
    let (dialer, ttl) = (&leases.dialer, spec.ttl);
    match spec.source.clone() {
        Source::Env(variable) => Box::new(local.variable(variable)),
        Source::File(path) => Box::new(local.file(name, path)),
        Source::Vault(spec) => {
            let vault = vault();
            Box::new(vault::Read { spec, ttl, vault })
        }
        Source::Command(spec) => Box::new(command::Run { spec, ttl }),
        Source::OAuth2(spec) => Box::new(oauth2::Client::new(*spec, ttl, needs, leases)),
        Source::GithubApp(spec) => Box::new(github::App {
            server: Server::new(spec.api.clone(), dialer),
            spec,
            needs,
        }),
        Source::Registry(spec) => Box::new(registry::Realm {
            server: Server::new(spec.realm.clone(), dialer),
            spec,
            needs,
        }),
        Source::Aws(spec) => Box::new(aws::Signer {
            spec: *spec,
            needs,
            dialer: dialer.clone(),
        }),
        Source::SecretsManager(spec) => Box::new(aws::Stored {
            spec,
            ttl,
            needs,
            dialer: dialer.clone(),
        }),
    }
}

/// The secrets that a source depends on.
pub struct Needs(pub HashMap<Name, Arc<Slot>>);

impl Needs {
    async fn value(&self, name: &str) -> anyhow::Result<Secret> {
        Ok(self.lease(name).await?.value().clone())
    }

    async fn token(&self, token: &Token) -> anyhow::Result<Secret> {
        match token {
            Token::File(path) => local::read(path).await,
            Token::Secret(name) => self.value(name).await,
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
