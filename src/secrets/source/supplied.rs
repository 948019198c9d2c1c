//! A value that was given when its sandbox was created.

use std::sync::Arc;

use anyhow::Context;

use super::{FetchContext, SecretSource, SourceFuture};
use crate::secrets::lease::{FOREVER, FetchedSecret, LeaseManager, Validity};

pub struct SuppliedSource {
    pub name: String,
    pub leases: Arc<LeaseManager>,
}

impl SecretSource for SuppliedSource {
    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let shared = self.leases.shared_tokens().context("it needs the store")?;
            let value =
                (context.sandbox).and_then(|it| shared.supplied.get(it.family_id(), &self.name));
            let value = value.context("the sandbox was created without it")?;
            let value = value.context("it was supplied under another `lease-key`")?;
            Ok(FetchedSecret::new(
                value,
                Validity::polled(FOREVER, FOREVER),
            ))
        })
    }

    fn is_supplied(&self) -> bool {
        true
    }
}
