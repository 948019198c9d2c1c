//! The demo's agent: a client that has the proxy's address, its CA and a placeholder.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use http::header::{AUTHORIZATION, HOST as HOST_HEADER};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{HOST, PLACEHOLDER};
use crate::stream::Stream;
use crate::tls::{self, Trust};

pub struct Agent {
    proxy: SocketAddr,
    tls: TlsConnector,
}

impl Agent {
    pub fn new(proxy: SocketAddr, ca_file: &Path) -> anyhow::Result<Self> {
        let config = Trust::system(&[]).client_config(&tls::read_certificates(ca_file)?)?;
        Ok(Self {
            proxy,
            tls: Arc::new(config).into(),
        })
    }

    pub async fn call(&self, method: &str, path: &str) -> anyhow::Result<(StatusCode, String)> {
        #[expect(clippy::disallowed_methods, reason = "a client of the gateway")]
        let stream = TcpStream::connect(self.proxy).await?;
        let connect = Request::connect(format!("{HOST}:443")).body(String::new())?;
        let tunnel = hyper::upgrade::on(send(Box::new(stream), connect).await?).await?;
        let stream = self
            .tls
            .connect(HOST.try_into()?, TokioIo::new(tunnel))
            .await?;
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(HOST_HEADER, HOST)
            .header(AUTHORIZATION, format!("Bearer {PLACEHOLDER}"))
            .body(String::new())?;
        let (head, body) = send(Box::new(stream), request).await?.into_parts();
        Ok((
            head.status,
            String::from_utf8(body.collect().await?.to_bytes().into())?,
        ))
    }
}

async fn send(stream: Stream, request: Request<String>) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}
