//! Takes up a rotated CA and renewed listener certificates.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use crate::net::tls::{self, Authority};
use crate::telemetry::metrics::Metrics;

const POLL: Duration = Duration::from_secs(1);

pub async fn follow(
    authority: Arc<Authority>,
    listeners: [Option<Arc<tls::Listener>>; 2],
    metrics: Arc<Metrics>,
) {
    let mut reported = Vec::new();
    loop {
        let expiry = authority
            .expires()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        metrics.ca_expiry.set(expiry.as_secs() as i64);
        tokio::time::sleep(POLL).await;
        let (authority, listeners) = (authority.clone(), listeners.clone());
        let refresh = tokio::task::spawn_blocking(move || {
            let ca = authority.refresh();
            if let Ok(true) = ca {
                tracing::info!("a new CA now signs");
            }
            let ca = ca
                .err()
                .map(|error| format!("the last good CA stays: {error}"));
            let listeners = listeners
                .iter()
                .flatten()
                .filter_map(|listener| listener.refresh().err());
            listeners
                .map(|error| format!("the last good listener certificate stays: {error}"))
                .chain(ca)
                .collect()
        });
        let failures: Vec<String> = refresh.await.unwrap_or_default();
        for failure in failures
            .iter()
            .filter(|failure| !reported.contains(*failure))
        {
            tracing::error!("{failure}");
        }
        reported = failures;
    }
}
