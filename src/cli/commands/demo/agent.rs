//! The demo's agent: a client that has the proxy's address, its CA and a placeholder.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, PROXY_AUTHORIZATION};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::PLACEHOLDER;
use crate::net::stream::BoxedStream;
use crate::net::tls::{self, TrustRoots};

pub struct DemoAgent {
    proxy: SocketAddr,
    tls: TlsConnector,
    login: Option<String>,
}

impl DemoAgent {
    pub fn new(proxy: SocketAddr, ca_file: &Path) -> anyhow::Result<Self> {
        let config = TrustRoots::system().client_config(&tls::read_certificates(ca_file)?)?;
        Ok(Self {
            proxy,
            tls: Arc::new(config).into(),
            login: None,
        })
    }

    pub fn with_token(&self, token: &str) -> Self {
        let login = BASE64_STANDARD.encode(format!("sandbox:{token}"));
        Self {
            proxy: self.proxy,
            tls: self.tls.clone(),
            login: Some(format!("Basic {login}")),
        }
    }

    pub async fn call(
        &self,
        method: &str,
        host: &'static str,
        path: &str,
        body: &str,
    ) -> anyhow::Result<(StatusCode, String)> {
        let mut connect = Request::connect(format!("{host}:443"));
        if let Some(login) = &self.login {
            connect = connect.header(PROXY_AUTHORIZATION, login);
        }
        let opened = send(dial(self.proxy).await?, connect.body(String::new())?).await?;
        let tunnel = TokioIo::new(hyper::upgrade::on(opened).await?);
        let stream = self.tls.connect(host.try_into()?, tunnel).await?;
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, host)
            .header(AUTHORIZATION, format!("Bearer {PLACEHOLDER}"))
            .header(CONTENT_TYPE, "application/json")
            .body(body.to_owned())?;
        let (head, body) = send(Box::new(stream), request).await?.into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        Ok((head.status, body))
    }
}

/// Creates a sandbox through the admin API, as an orchestrator would, and returns its token.
pub async fn create_sandbox(
    admin: SocketAddr,
    admin_token: &str,
    name: &str,
    role: &str,
) -> anyhow::Result<String> {
    let request = Request::post("/v1/sandboxes")
        .header(HOST, admin.to_string())
        .header(AUTHORIZATION, format!("Bearer {admin_token}"))
        .body(json!({ "name": name, "role": role }).to_string())?;
    let response = send(dial(admin).await?, request).await?;
    let response: Value = serde_json::from_slice(&response.collect().await?.to_bytes())?;
    let token = response.get("token").and_then(Value::as_str);
    let token = token.with_context(|| format!("cannot create a sandbox: {response}"))?;
    Ok(token.into())
}

#[expect(clippy::disallowed_methods, reason = "a client of the gateway")]
async fn dial(address: SocketAddr) -> std::io::Result<BoxedStream> {
    Ok(Box::new(TcpStream::connect(address).await?))
}

async fn send(stream: BoxedStream, request: Request<String>) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}
