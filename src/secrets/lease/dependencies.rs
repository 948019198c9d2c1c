//! What a source may read while it fetches: the sandbox's parameters, and other secrets.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::Lease;
use super::lineage::Lineage;
use super::slot::FetchFailure;
use crate::common::{Params, Sandbox, Secret};
use crate::secrets::reference;

/// A secret that others can be derived from.
pub trait Dependency: Send + Sync {
    fn lease_for<'a>(
        &'a self,
        sandbox: Option<&'a Arc<Sandbox>>,
    ) -> BoxFuture<'a, Result<Arc<Lease>, FetchFailure>>;

    /// Whether it has no value until one is needed.
    fn is_minted(&self) -> BoxFuture<'_, bool>;
}

/// The secrets that a source depends on, by name.
#[derive(Clone, Default)]
pub struct SourceDependencies(pub HashMap<Arc<str>, Arc<dyn Dependency>>);

/// The inputs of one fetch. However often it reads a secret, it gets one lease.
pub struct FetchContext<'a> {
    /// Present if the value is for one sandbox.
    pub sandbox: Option<&'a Arc<Sandbox>>,
    needs: &'a SourceDependencies,
    read: Mutex<HashMap<&'a str, Arc<Lease>>>,
}

impl SourceDependencies {
    pub async fn any_minted(&self) -> bool {
        for need in self.0.values() {
            if need.is_minted().await {
                return true;
            }
        }
        false
    }
}

impl<'a> FetchContext<'a> {
    pub fn new(needs: &'a SourceDependencies, sandbox: Option<&'a Arc<Sandbox>>) -> Self {
        Self {
            sandbox,
            needs,
            read: Mutex::default(),
        }
    }

    pub fn params(&self) -> &Params {
        static NONE: Params = Params::new();
        self.sandbox.map_or(&NONE, |sandbox| &sandbox.params)
    }

    /// The value of `NAME` or `NAME.FIELD`.
    pub async fn value(&self, reference: &str) -> anyhow::Result<Secret> {
        let (lease, field) = self.read(reference).await?;
        let value = lease.fields.select(field).cloned();
        value.with_context(|| format!("the secret `{reference}` is not one value"))
    }

    /// The lease that `NAME` or `NAME.FIELD` comes from.
    pub async fn lease(&self, reference: &str) -> anyhow::Result<Arc<Lease>> {
        Ok(self.read(reference).await?.0)
    }

    /// The values that have been read.
    pub(super) fn parents(&self) -> Vec<Lineage> {
        let read = self.read.lock();
        read.values().map(|lease| lease.lineage.clone()).collect()
    }

    async fn read<'r>(&self, reference: &'r str) -> anyhow::Result<(Arc<Lease>, Option<&'r str>)> {
        let needs = self.needs;
        let found = reference::resolve(reference, |name| needs.0.get_key_value(name));
        let ((name, need), field) = found.context("it needs an unknown secret")?;
        if let Some(lease) = self.read.lock().get(&**name) {
            return Ok((lease.clone(), field));
        }
        let lease = need.lease_for(self.sandbox).await;
        let lease = lease.map_err(|cause| anyhow!("it needs the secret `{name}`: {cause}"))?;
        Ok((self.read.lock().entry(name).or_insert(lease).clone(), field))
    }
}
