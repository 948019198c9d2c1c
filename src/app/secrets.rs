//! The gateway's secrets and refusals, as `run` needs them before its command starts.

use std::sync::Arc;

use super::App;
use crate::common::Sandbox;
use crate::proxy::RefusalObserver;
use crate::scan::mask::Masker;
use crate::secrets::MissingSecrets;

impl App {
    /// A masker for every secret that has been read so far, except canaries.
    pub fn secret_masker(&self) -> Masker {
        let snapshot = self.admin.gateway.snapshot.load();
        snapshot.leak_guard().secrets.clone()
    }

    /// Waits until one fetch of every secret has been tried, including this sandbox's own.
    pub async fn read_secrets(&self, sandbox: &Arc<Sandbox>) {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.fetch_all(sandbox).await;
    }

    /// The secrets that may have a value which `secret_masker` does not know yet. Excludes missing
    /// ones.
    pub fn unread_secrets(&self) -> Vec<Arc<str>> {
        let gateway = &self.admin.gateway;
        let sandbox = gateway.settings.sandbox.clone();
        let sandbox = sandbox.unwrap_or_else(|| Sandbox::anonymous().into());
        gateway.snapshot.load().keyring.unfetched(&sandbox)
    }

    /// Only the first call has an effect.
    pub fn tap_refusals(&self, tap: RefusalObserver) {
        let _ = self.admin.gateway.refusal_observer.set(tap);
    }

    /// The missing secrets. From now on, a request that needs one is told not to retry.
    pub async fn give_up_on_missing_secrets(&self) -> MissingSecrets {
        let snapshot = self.admin.gateway.snapshot.load_full();
        snapshot.keyring.finalize_missing().await
    }
}
