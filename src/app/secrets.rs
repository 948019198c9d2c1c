//! What `run` asks of the gateway's secrets and refusals before the command starts.

use std::sync::Arc;

use super::App;
use crate::common::sandbox::Sandbox;
use crate::proxy::RefusalTap;
use crate::scan::mask::Masker;
use crate::secrets::MissingSecrets;

impl App {
    /// Finds every secret that has been read so far, canaries apart.
    pub fn secrets(&self) -> Masker {
        self.admin
            .gateway
            .snapshot
            .load()
            .leak_guard()
            .secrets
            .clone()
    }

    /// Waits until every secret has been tried once, this sandbox's own too.
    pub async fn read_secrets(&self, sandbox: &Arc<Sandbox>) {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.read_all(sandbox).await;
    }

    /// The secrets that may have a value which `secrets` cannot find yet. A missing one has none.
    pub fn unread_secrets(&self) -> Vec<Arc<str>> {
        let gateway = &self.admin.gateway;
        let sandbox = gateway.settings.sandbox.clone();
        let sandbox = sandbox.unwrap_or_else(|| Sandbox::anonymous().into());
        gateway.snapshot.load().keyring.unread(&sandbox)
    }

    /// Only the first tap counts.
    pub fn tap_refusals(&self, tap: RefusalTap) {
        let _ = self.admin.gateway.refusal_tap.set(tap);
    }

    /// The missing secrets. From now on, a request that needs one is told not to retry.
    pub async fn give_up_on_missing_secrets(&self) -> MissingSecrets {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.give_up_on_missing().await
    }
}
