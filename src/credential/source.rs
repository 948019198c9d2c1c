//! Reads one secret from where the policy says it is.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::lease::Lease;
use super::vault::Vault;
use super::{Source, Spec};
use crate::text;

const MAX_FILE: u64 = 64 * 1024;
const FILE_POLL: Duration = Duration::from_millis(500);
/// How long a file's last value serves while the file is missing or empty, as during a save.
const FILE_GRACE: Duration = Duration::from_secs(5);
const VAULT_TTL: Duration = Duration::from_secs(120);
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub async fn fetch(spec: &Spec, vault: &Vault) -> anyhow::Result<Lease> {
    match &spec.source {
        Source::Env(name) => {
            // The standard error would print the value.
            let text =
                std::env::var(name).map_err(|_| anyhow!("${name} is not set, or is not text"))?;
            Lease::new(&text, FOREVER, FOREVER).with_context(|| format!("${name}"))
        }
        Source::File(path) => {
            let text = read_file(path.clone()).await?;
            Lease::new(&text, FILE_POLL, FILE_GRACE).with_context(|| path.display().to_string())
        }
        Source::Vault { path, field } => {
            let life = spec.ttl.unwrap_or(VAULT_TTL).min(FOREVER);
            let refresh = life.mul_f64(0.4 + fastrand::f64() / 10.0);
            let read = async { Lease::new(&vault.read(path, field).await?, refresh, life) };
            read.await.with_context(|| format!("Vault path {path}"))
        }
    }
}

pub async fn read_file(path: PathBuf) -> anyhow::Result<String> {
    let read = move || text::read(&path, MAX_FILE).with_context(|| path.display().to_string());
    tokio::task::spawn_blocking(read).await?
}
