//! The loopback listener to which the browser is redirected (RFC 8252 §7.3).

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use url::Url;

const DEFAULT_URL: &str = "http://127.0.0.1:0/callback";
/// Plain text that repeats nothing from the request.
const PAGE: &str = "Keystile has the server's answer. Close this page, and see the terminal.\n";

pub struct RedirectListener {
    listener: TcpListener,
    path: String,
    /// The `redirect_uri`.
    pub url: String,
}

impl RedirectListener {
    /// Without a URL from the policy, it takes a free port.
    #[expect(clippy::disallowed_methods, reason = "listens on loopback")]
    pub async fn bind(given: Option<&str>) -> anyhow::Result<Self> {
        let mut url = Url::parse(given.unwrap_or(DEFAULT_URL))?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, url.port().unwrap_or(0)));
        let listener = (TcpListener::bind(address).await)
            .with_context(|| format!("cannot listen on {address} for the browser's redirect"))?;
        let _ = url.set_port(Some(listener.local_addr()?.port()));
        Ok(Self {
            listener,
            path: url.path().into(),
            url: match given {
                // Servers compare it as text.
                Some(given) if address.port() != 0 => given.into(),
                _ => url.into(),
            },
        })
    }

    /// The query of the first redirect. Browsers also open connections that they never use.
    pub async fn receive(self) -> anyhow::Result<String> {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => {
                    connections.spawn(answer(accepted?.0, self.path.clone()));
                }
                Some(answered) = connections.join_next() => {
                    if let Some(query) = answered? {
                        return Ok(query);
                    }
                }
            }
        }
    }
}

async fn answer(stream: TcpStream, path: String) -> Option<String> {
    let found = Mutex::new(None);
    let service = service_fn(|request: Request<Incoming>| {
        let is_redirect = request.method() == Method::GET && request.uri().path() == path;
        let query = request.uri().query().filter(|_| is_redirect);
        *found.lock() = query.map(str::to_owned);
        let (status, page) = match query {
            Some(_) => (StatusCode::OK, PAGE),
            None => (StatusCode::NOT_FOUND, ""),
        };
        let response = Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "text/plain")
            .header(CACHE_CONTROL, "no-store")
            .body(page.to_owned());
        std::future::ready(response)
    });
    let mut server = http1::Builder::new();
    let served = (server.keep_alive(false)).serve_connection(TokioIo::new(stream), service);
    let _ = served.await;
    found.into_inner()
}
