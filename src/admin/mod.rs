//! The admin listener: health, readiness and metrics for anyone; the API and the console for
//! operators.

mod api;
mod approvals;
mod blocks;
mod connections;
mod console;
mod credentials;
mod explain;
mod marks;
mod operators;
mod problem;
mod recent;
mod sandboxes;
mod secrets;
mod signpost;
mod traffic;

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
pub use signpost::Signpost;

use crate::proxy::Gateway;

pub struct Admin {
    pub gateway: Arc<Gateway>,
    pub draining: AtomicBool,
    tls: Option<Arc<rustls::ServerConfig>>,
    credentials: credentials::Credentials,
    advertise: String,
    traffic: Arc<traffic::Traffic>,
}

impl Admin {
    /// Makes the admin token if `state_dir` has none. `advertise` is the proxy's URL as sandboxes
    /// see it, without a login.
    pub fn new(
        gateway: Arc<Gateway>,
        state_dir: &Path,
        tls: Option<Arc<rustls::ServerConfig>>,
        operators: Option<PathBuf>,
        advertise: String,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            traffic: traffic::Traffic::follow(&gateway.audit),
            gateway,
            draining: AtomicBool::new(false),
            tls,
            credentials: credentials::Credentials::open(state_dir, operators)?,
            advertise,
        })
    }
}

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let tls = admin.tls.clone();
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .merge(console::router())
        .merge(api::router())
        .with_state(admin.clone());
    tokio::select! {
        () = connections::accept(listener, tls, routes) => {}
        _ = admin.traffic.count(&admin.gateway.metrics) => {}
    }
}

async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if admin.draining.load(Ordering::Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else if !admin.gateway.audit.is_healthy() {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the audit log cannot be written\n",
        )
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn metrics(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    let Gateway { metrics, audit, .. } = &*admin.gateway;
    metrics.audit_healthy.set(audit.is_healthy().into());
    let text = metrics
        .render()
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
