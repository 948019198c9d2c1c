//! The interfaces through which leases reach their sources and the current policy's secrets.

use std::future::ready;
use std::sync::{Arc, Weak};

use anyhow::anyhow;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::dependencies::FetchContext;
use super::fetched::{FetchedSecret, Validity};
use super::slot::SlotSummary;
use crate::common::Secret;

pub type SourceFuture<'a, T> = BoxFuture<'a, anyhow::Result<T>>;

#[derive(Clone, Copy, PartialEq)]
pub enum SourceKind {
    /// Available on this machine: read at startup, and not audited.
    Local,
    /// Stored remotely: read at startup.
    Stored,
    /// Created by each fetch: not fetched until it is needed.
    Minted,
}

pub trait SecretSource: Send + Sync {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Minted))
    }

    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret>;

    /// Returns `None` if the lease cannot get its full lifetime again, so that a new one is needed.
    fn renew<'a>(&'a self, _fetched: &'a FetchedSecret) -> SourceFuture<'a, Option<Validity>> {
        Box::pin(ready(Ok(None)))
    }

    /// Takes a `revocation_handle`. A value that is already gone counts as revoked.
    fn revoke<'a>(&'a self, _handle: &'a Secret) -> SourceFuture<'a, ()> {
        Box::pin(ready(Err(anyhow!("its source revokes nothing"))))
    }

    /// Drops whatever the source has cached, since the operator says that it has changed.
    fn invalidate(&self) {}

    /// The address to which `revoke` sends the handle.
    fn address(&self) -> String {
        String::new()
    }

    /// Whether its values are the access tokens of grants, which processes share.
    fn uses_grants(&self) -> bool {
        false
    }

    /// Whether its values are given when sandboxes are created.
    fn is_supplied(&self) -> bool {
        false
    }

    /// The first refresh token of that grant, if this source has it.
    fn seed_of<'a>(&'a self, _grant_id: &'a str) -> BoxFuture<'a, Option<Secret>> {
        Box::pin(ready(None))
    }
}

/// The secrets of the current policy, as lease recovery and the metrics see them.
pub trait ActiveSecrets: Send + Sync {
    fn source(&self, name: &str) -> Option<&dyn SecretSource>;

    fn summaries(&self) -> Vec<(&str, SlotSummary)>;
}

/// Weak, because dropping a policy's secrets is what revokes their leases.
pub type ActiveSecretsCell = Arc<Mutex<Option<Weak<dyn ActiveSecrets>>>>;
