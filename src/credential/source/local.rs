//! Secrets in the gateway's environment and in files.

use std::future::ready;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;

use super::{Answer, Issuer, Kind, trimmed};
use crate::credential::grant::{FOREVER, Grant, Term};
use crate::sandbox::Params;
use crate::secret::Secret;
use crate::text;

const MAX_FILE: u64 = 64 * 1024;
const POLL: Duration = Duration::from_millis(500);
/// How long a file's last value serves while the file is missing or empty, as during a save.
const GRACE: Duration = Duration::from_secs(5);

pub struct Env(pub String);

pub struct File(pub PathBuf);

impl Issuer for Env {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Local))
    }

    fn fetch<'a>(&'a self, _: &'a Params) -> Answer<'a, Grant> {
        let name = &self.0;
        // The standard error would print the value.
        let text = std::env::var(name).map_err(|_| anyhow!("${name} is not set, or is not text"));
        let value = text.and_then(|text| trimmed(&text).with_context(|| format!("${name}")));
        let grant = value.map(|value| Grant::new(value, Term::assumed(FOREVER)));
        Box::pin(ready(grant))
    }
}

impl Issuer for File {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Local))
    }

    fn fetch<'a>(&'a self, _: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async { Ok(Grant::new(read(&self.0).await?, Term::polled(POLL, GRACE))) })
    }
}

pub async fn read(path: &Path) -> anyhow::Result<Secret> {
    let owned = path.to_owned();
    let read = tokio::task::spawn_blocking(move || trimmed(&text::read(&owned, MAX_FILE)?));
    read.await?.with_context(|| path.display().to_string())
}
