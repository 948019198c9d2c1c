//! The admin listener: health, readiness and metrics for anyone; the API and the console for
//! operators.

mod api;
mod connections;
mod console;
mod credentials;
mod endpoint_file;
mod error;
mod extract;
mod log_ring;
mod oidc;
mod operator_names;
mod operators;
mod replicas;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;

pub use credentials::TOKEN_FILE;
pub use endpoint_file::AdminEndpointFile;
pub use oidc::OidcSettings;
pub use replicas::Replicas;

use crate::common::runtime::tasks;
use crate::proxy::Gateway;
use crate::telemetry::audit::history::History;

pub struct Admin {
    pub gateway: Arc<Gateway>,
    pub draining: AtomicBool,
    tls: Option<Arc<rustls::ServerConfig>>,
    credentials: credentials::OperatorTokens,
    oidc: Option<oidc::Oidc>,
    traffic: Arc<api::Traffic>,
    history: Arc<History>,
    replicas: Replicas,
}

impl Admin {
    /// Makes the admin token if `state_dir` has none.
    pub fn new(
        gateway: Arc<Gateway>,
        state_dir: &Path,
        tls: Option<Arc<rustls::ServerConfig>>,
        operators: Option<PathBuf>,
        oidc: Option<OidcSettings>,
        history: Arc<History>,
        replicas: Replicas,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            oidc: oidc.map(|settings| oidc::Oidc::new(settings, gateway.dialer.clone())),
            traffic: api::Traffic::subscribe(&gateway.audit),
            gateway,
            draining: AtomicBool::new(false),
            history,
            replicas,
            tls,
            credentials: credentials::OperatorTokens::open(state_dir, operators)?,
        })
    }
}

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let tls = admin.tls.clone();
    let routes = Router::new()
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .merge(console::router())
        .merge(api::router())
        .with_state(admin.clone());
    tokio::select! {
        () = connections::accept(listener, tls, routes) => {}
        _ = admin.replicas.register(&admin.gateway.store) => {}
        _ = admin.traffic.sample_totals(&admin.gateway.metrics) => {}
    }
}

/// Fails only for faults that a restart would fix.
async fn healthy() -> (StatusCode, String) {
    match tasks::failure() {
        Some(failure) => (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n")),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    let gateway = &admin.gateway;
    let identifies =
        gateway.settings.sandbox.is_none() && !gateway.snapshot.load().policy.is_anonymous();
    let why = if tasks::failure().is_some() {
        "a background task has failed\n"
    } else if admin.draining.load(Ordering::Relaxed) {
        "draining\n"
    } else if !gateway.audit.is_healthy() {
        "the audit log cannot be written\n"
    } else if gateway.store.is_lost() {
        "the store has lost data; see `keystile store accept`\n"
    } else if identifies && gateway.identities.check_fresh().is_err() {
        "the store cannot be read, so every sandbox is refused\n"
    } else {
        return (StatusCode::OK, "ready\n");
    };
    (StatusCode::SERVICE_UNAVAILABLE, why)
}

async fn metrics(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    let Gateway { metrics, audit, .. } = &*admin.gateway;
    metrics.audit_healthy.set(audit.is_healthy().into());
    let failed = |_| StatusCode::INTERNAL_SERVER_ERROR;
    let text = metrics.render().map_err(failed)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
