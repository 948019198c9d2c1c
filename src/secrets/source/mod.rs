//! Where values come from. A source only answers calls; when to make them is the keeper's business.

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
        Source::Vault(spec) => Box::new(vault::Read::new(spec, ttl, vault())),
        Source::Command(spec) => Box::new(command::Run { spec, ttl }),
        Source::OAuth2(spec) => Box::new(oauth2::Client::new(*spec, ttl, needs, leases)),
        Source::GithubApp(spec) => Box::new(github::App::new(spec, needs, dialer)),
        Source::Registry(spec) => Box::new(registry::Realm::new(spec, needs, dialer)),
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

/// The secrets from which another is made.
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

/// Space or a byte order mark around a value is an editor's or a program's, never part of a key.
fn trimmed(text: &str) -> anyhow::Result<Secret> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ensure!(!text.is_empty(), "it is empty");
    Ok(Secret::new(text))
}
