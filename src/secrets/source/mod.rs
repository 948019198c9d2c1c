//! The implementations of `SecretSource`. A `RefreshTask` decides when to call them.

mod aws;
mod client_assertion;
mod command;
mod github;
mod http_client;
mod json_fields;
mod jwt;
mod local;
mod login;
mod oauth2;
mod refresh_token;
mod registry;
mod stored;
mod supplied;
mod token_endpoint;
mod vault;

use std::sync::Arc;

use anyhow::ensure;

pub use local::LocalSources;
pub use login::{
    CodeRequest, LoginPrompt, LoginRefused, RedirectListener, Revocation, SignIn, sign_out,
};
pub use refresh_token::{Grant, merge_refresh_tokens};
pub use stored::parse_stored_value;
pub use vault::VaultSession;

use super::lease::{FetchContext, SecretSource, SourceDependencies, SourceFuture, SourceKind};
use super::{IdentityToken, LeaseManager, SecretSpec, SourceSpec};
use crate::common::Secret;
use http_client::SourceClient;

pub fn build_source(
    name: &str,
    spec: &SecretSpec,
    needs: &SourceDependencies,
    local: &LocalSources,
    leases: &Arc<LeaseManager>,
    vault: impl FnOnce() -> Arc<VaultSession>,
) -> Box<dyn SecretSource> {
    let (dialer, ttl, fields) = (&leases.dialer, spec.ttl, spec.fields.clone());
    let stored = || stored::StoredReader {
        binding: spec.binding.clone(),
        leases: leases.clone(),
    };
    match spec.source.clone() {
        SourceSpec::Stored => Box::new(stored::StoredSource(stored())),
        SourceSpec::Login(login) => Box::new(login::LoginSource {
            spec: *login,
            reader: stored(),
        }),
        SourceSpec::Supplied => Box::new(supplied::SuppliedSource {
            name: name.into(),
            leases: leases.clone(),
        }),
        SourceSpec::Env(variable) => Box::new(local.variable(variable)),
        SourceSpec::File(path) => Box::new(local.file(name, path)),
        SourceSpec::Vault(spec) => {
            let vault = vault();
            Box::new(vault::VaultSource {
                spec,
                fields,
                ttl,
                vault,
            })
        }
        SourceSpec::Command(spec) => Box::new(command::CommandSource { spec, fields, ttl }),
        SourceSpec::OAuth2(spec) => Box::new(oauth2::OAuth2Source::new(*spec, ttl, needs, leases)),
        SourceSpec::GithubApp(spec) => Box::new(github::GithubAppSource {
            server: SourceClient::new(spec.api.clone(), dialer),
            spec,
        }),
        SourceSpec::Registry(spec) => Box::new(registry::RegistrySource {
            server: SourceClient::new(spec.realm.clone(), dialer),
            spec,
        }),
        SourceSpec::Aws(spec) => Box::new(aws::AwsKeysSource::new(*spec, ttl, local, leases)),
        SourceSpec::SecretsManager(spec) => Box::new(aws::SecretsManagerSource {
            spec,
            fields,
            ttl,
            dialer: dialer.clone(),
        }),
    }
}

async fn identity_token(
    context: &FetchContext<'_>,
    token: &IdentityToken,
) -> anyhow::Result<Secret> {
    match token {
        IdentityToken::File(path) => local::read_secret_file(path).await,
        IdentityToken::Secret(name) => context.value(name).await,
    }
}

/// White space or a byte order mark around a value is never part of the key.
fn trimmed(text: &str) -> anyhow::Result<Secret> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ensure!(!text.is_empty(), "it is empty");
    Ok(Secret::new(text))
}
