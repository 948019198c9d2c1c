//! The `stored` source: a value that `keystile secret set` put in the store.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::BoxFuture;

use super::trimmed;
use crate::common::Secret;
use crate::secrets::StoreBinding;
use crate::secrets::lease::{
    FetchContext, FetchedSecret, LeaseManager, SecretSource, SourceFuture, SourceKind, Validity,
    ensure_injectable,
};
use crate::secrets::stored::StoredSecrets;

/// How long a value outlasts an outage of the store. A change takes effect by a signal, at once.
const TTL: Duration = Duration::from_secs(600);

pub struct StoredSource(pub StoredReader);

/// A source's way to its record in the store.
pub struct StoredReader {
    pub binding: Option<StoreBinding>,
    pub leases: Arc<LeaseManager>,
}

impl StoredReader {
    pub fn open(&self) -> anyhow::Result<(StoredSecrets<'_>, &StoreBinding)> {
        let stored = self.leases.lease_store().map(StoredSecrets);
        (stored.zip(self.binding.as_ref())).context("it needs the store")
    }
}

impl SecretSource for StoredSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Stored))
    }

    fn fetch<'a>(&'a self, _: &'a FetchContext) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let (stored, binding) = self.0.open()?;
            let (_, value) = stored.read(binding).await?;
            Ok(FetchedSecret::new(value, validity()))
        })
    }
}

/// Reads a value as the user gave it, and rejects one that the gateway could not use.
pub fn parse_stored_value(text: &str, is_injected: bool) -> anyhow::Result<Secret> {
    let value = trimmed(text)?;
    if is_injected {
        ensure_injectable(&value)?;
    }
    Ok(value)
}

pub fn validity() -> Validity {
    Validity::from_ttl(TTL)
}
