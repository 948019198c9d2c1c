//! Acts on the signals by which `secret` and `login` commands reach a running gateway.

use std::sync::Arc;

use crate::proxy::Gateway;
use crate::secrets::{SecretAction, SecretSignal, SignalFeed};

/// Runs until it is dropped. What a store outage delays is applied when the store is back.
pub async fn watch(gateway: Arc<Gateway>, mut feed: SignalFeed) {
    loop {
        tokio::time::sleep(SecretSignal::POLL).await;
        for signal in feed.poll().await.unwrap_or_default() {
            let keyring = &gateway.snapshot.load().keyring;
            // Another project's stored secret may have the name of an unrelated one here.
            let is_meant = keyring.spec(&signal.secret).is_some_and(|spec| {
                signal.action == SecretAction::Refresh || spec.binding.is_some()
            });
            if is_meant {
                gateway.audit.record("secret", &signal);
                keyring.invalidate(&signal.secret);
            }
        }
    }
}
