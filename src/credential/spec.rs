//! Where each secret comes from, as the policy says. References only, never values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Specs {
    pub secrets: BTreeMap<Arc<str>, Spec>,
    pub vault: VaultSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub source: Source,
    /// How long a Vault value may be used before it must be read again.
    pub ttl: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Env(String),
    File(PathBuf),
    Vault { path: String, field: String },
}

/// The policy's `vault` block. What it leaves out comes from `VAULT_*` and `BAO_*` variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VaultSettings {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
}

impl Specs {
    /// The files that hold a secret, which a sandbox must not read.
    pub fn files(&self) -> Vec<&Path> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            Source::File(path) => Some(path.as_path()),
            _ => None,
        });
        own.chain(self.vault.token_file.as_deref()).collect()
    }

    /// The variables that hold a secret, which a sandbox must not inherit.
    pub fn variables(&self) -> Vec<&str> {
        let own = self.secrets.values().filter_map(|spec| match &spec.source {
            Source::Env(name) => Some(name.as_str()),
            _ => None,
        });
        own.chain(["VAULT_TOKEN", "BAO_TOKEN"]).collect()
    }
}

impl Spec {
    pub fn env(name: &str) -> Self {
        Self {
            source: Source::Env(name.into()),
            ttl: None,
        }
    }
}
