//! Polls for a rotated CA and for renewed listener certificates, and reloads them.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use crate::net::tls::{self, CertificateAuthority};
use crate::telemetry::metrics::Metrics;

const POLL: Duration = Duration::from_secs(1);

pub async fn watch(
    authority: Arc<CertificateAuthority>,
    listeners: [Option<Arc<tls::RenewableCert>>; 3],
    metrics: Arc<Metrics>,
) {
    let mut reported = Vec::new();
    loop {
        let expiry = authority.expires().duration_since(UNIX_EPOCH);
        let seconds = expiry.unwrap_or_default().as_secs();
        metrics.ca_expiry.set(seconds as i64);
        tokio::time::sleep(POLL).await;
        let (authority, listeners) = (authority.clone(), listeners.clone());
        let task = tokio::task::spawn_blocking(move || refresh(&authority, &listeners));
        let failures = task.await.unwrap_or_default();
        for failure in &failures {
            if !reported.contains(failure) {
                tracing::error!("{failure}");
            }
        }
        reported = failures;
    }
}

/// Returns a message for each certificate that could not be reloaded.
fn refresh(
    authority: &CertificateAuthority,
    listeners: &[Option<Arc<tls::RenewableCert>>],
) -> Vec<String> {
    let ca = authority.refresh();
    if let Ok(true) = ca {
        tracing::info!("a new CA now signs");
    }
    let ca_failure = ca
        .err()
        .map(|error| format!("the last good CA stays: {error}"));
    (listeners.iter().flatten())
        .filter_map(|listener| listener.refresh().err())
        .map(|error| format!("the last good listener certificate stays: {error}"))
        .chain(ca_failure)
        .collect()
}
