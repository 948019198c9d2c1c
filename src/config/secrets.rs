//! The `secrets` and `vault` blocks: as typed, and as `credential` takes them.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::Fault;
use super::values;
use super::yaml::{At, Map};
use crate::credential::{Source, Spec, Specs, VaultSettings};

const ONE_SOURCE: &str = "a secret has one source: `{ env: NAME }`, `{ file: PATH }` or \
                          `{ vault: { path: PATH, field: FIELD } }`; its value is never in the policy";

/// Exactly one of `env`, `file` and `vault`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    /// A variable in the gateway's environment.
    env: Option<At<String>>,
    /// A file that holds the value. A change is picked up without a restart.
    file: Option<At<String>>,
    /// A field of a KV secret in Vault or OpenBao.
    vault: Option<VaultSecret>,
    /// How long a value from Vault is used before it is read again, such as 5m.
    ttl: Option<At<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct VaultSecret {
    /// The path as `vault kv get` or `vault read` takes it.
    path: At<String>,
    /// The field that holds the value.
    field: At<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Vault {
    /// The server's URL, such as `https://vault.corp.example:8200`.
    address: Option<At<String>>,
    /// The namespace of every path.
    namespace: Option<At<String>>,
    /// A PEM file of CA certificates to trust for the server.
    ca_file: Option<At<String>>,
    /// A file that holds the token.
    token_file: Option<At<String>>,
}

pub fn compile(
    secrets: &Map<At<Secret>>,
    vault: Option<&Vault>,
    folder: &Path,
) -> Result<Specs, Fault> {
    let mut specs = Specs::default();
    for (name, secret) in &secrets.0 {
        let name = name.read(|name| values::name(name))?;
        specs.secrets.insert(name.into(), spec(secret, folder)?);
    }
    if let Some(vault) = vault {
        specs.vault = vault_settings(vault, folder)?;
    }
    Ok(specs)
}

fn spec(secret: &At<Secret>, folder: &Path) -> Result<Spec, Fault> {
    let source = match (&secret.env, &secret.file, &secret.vault) {
        (Some(name), None, None) => Source::Env(name.read(|name| values::variable(name))?.into()),
        (None, Some(file), None) => Source::File(file.read(|file| values::path(file, folder))?),
        (None, None, Some(vault)) => Source::Vault {
            path: vault.path.read(|path| one_line(path))?,
            field: vault.field.read(|field| one_line(field))?,
        },
        _ => return Err(secret.at.fault(ONE_SOURCE)),
    };
    let ttl = match &secret.ttl {
        Some(ttl) if secret.vault.is_none() => {
            return Err(ttl.at.fault("only a secret from `vault` has a `ttl`"));
        }
        Some(ttl) => Some(ttl.read(|ttl| values::duration(ttl))?),
        None => None,
    };
    Ok(Spec { source, ttl })
}

fn vault_settings(vault: &Vault, folder: &Path) -> Result<VaultSettings, Fault> {
    let path = |file: &At<String>| file.read(|file| values::path(file, folder));
    let address = |address: &At<String>| address.read(|address| url(address));
    let namespace = |namespace: &At<String>| namespace.read(|namespace| one_line(namespace));
    Ok(VaultSettings {
        address: vault.address.as_ref().map(address).transpose()?,
        namespace: vault.namespace.as_ref().map(namespace).transpose()?,
        ca_file: vault.ca_file.as_ref().map(path).transpose()?,
        token_file: vault.token_file.as_ref().map(path).transpose()?,
    })
}

fn url(text: &str) -> Result<String, &'static str> {
    let valid = text.parse::<http::Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && !text.contains(['@', '?', '#'])
    });
    (valid.then(|| text.to_owned()))
        .ok_or("expected a URL without a login, such as `https://vault.corp.example:8200`")
}

fn one_line(text: &str) -> Result<String, &'static str> {
    let valid = !text.trim().is_empty() && !text.contains(char::is_control);
    (valid.then(|| text.to_owned())).ok_or("expected one line of text")
}
