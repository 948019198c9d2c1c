//! The demo's origin: an HTTPS API that requires a key.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use axum::{Json, Router};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::net::tls::{CertificateAuthority, TlsInterceptor};

/// The API has a CA of its own, in `folder`.
#[expect(clippy::disallowed_methods, reason = "the demo's own origin")]
pub async fn start(folder: &Path, key: &str) -> anyhow::Result<SocketAddr> {
    let authority = Arc::new(CertificateAuthority::open(folder, None)?);
    let acceptor = TlsAcceptor::from(TlsInterceptor::new(authority)?.by_sni());
    let listener = TcpListener::bind(("127.0.0.1", 0)).await?;
    let address = listener.local_addr()?;
    let wanted = format!("Bearer {key}");
    let answer = async move |uri: Uri, headers: HeaderMap, _: Bytes| {
        let sent = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok());
        match uri.path() {
            _ if sent != Some(&wanted) => Err(StatusCode::UNAUTHORIZED),
            "/v1/echo" => Ok(Json(json!({ "you_sent": sent }))),
            "/v1/messages" => Ok(Json(json!({
                "type": "message",
                "usage": {
                    "input_tokens": fastrand::u16(500..3000),
                    "output_tokens": fastrand::u16(50..1000),
                },
            }))),
            _ => Ok(Json(json!({ "orders": [{ "id": 1, "item": "teapot" }] }))),
        }
    };
    let service = TowerToHyperService::new(Router::new().fallback(answer));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                let http2 = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(http2.serve_connection(TokioIo::new(stream), service.clone()));
            }
        }
    });
    Ok(address)
}
