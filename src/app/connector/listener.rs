//! Takes connectors' logins, and keeps each link for as long as the policy accepts its token.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, Abortable};
use http::header::{AUTHORIZATION, CONNECTION, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prometheus::IntGaugeVec;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;

use crate::access::identity::TokenDigest;
use crate::net::connector::{LOGIN_PATH, UPGRADE_TOKEN};
use crate::net::stream::BoxedStream;
use crate::proxy::Gateway;
use crate::telemetry::metrics::opts;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this, the oldest unfinished login of the address that has the most is given up.
const MAX_LOGINS: usize = 128;
const MAX_LINKS_EACH: i64 = 64;
const RECHECK: Duration = Duration::from_millis(500);

pub struct ConnectorListener {
    gateway: Arc<Gateway>,
    /// Without it, the gateway's CA signs a certificate for the name or address that was dialled.
    tls: Option<Arc<ServerConfig>>,
    links: IntGaugeVec,
}

struct Login<'a> {
    link: OpenLink<'a>,
    token: TokenDigest,
    upgrade: OnUpgrade,
}

/// Records and counts the end of a link, however it ends.
struct OpenLink<'a> {
    listener: &'a ConnectorListener,
    name: Arc<str>,
    client: SocketAddr,
    reason: &'static str,
}

/// Oldest first. A finished login has been aborted too.
#[derive(Default)]
struct PendingLogins(Vec<(IpAddr, AbortHandle)>);

impl PendingLogins {
    fn add(&mut self, address: IpAddr, handle: AbortHandle) {
        self.0.retain(|(_, handle)| !handle.is_aborted());
        if self.0.len() >= MAX_LOGINS {
            let count = |address| self.0.iter().filter(|(it, _)| *it == address).count();
            let busiest = self
                .0
                .iter()
                .rev()
                .max_by_key(|(address, _)| count(*address));
            busiest.iter().for_each(|(_, handle)| handle.abort());
        }
        self.0.push((address, handle));
    }
}

impl ConnectorListener {
    pub fn new(
        gateway: Arc<Gateway>,
        tls: Option<Arc<ServerConfig>>,
    ) -> prometheus::Result<Arc<Self>> {
        let links = IntGaugeVec::new(
            opts("connectors", "Open links of each connector."),
            &["connector"],
        );
        let links = gateway.metrics.register(links)?;
        Ok(Arc::new(Self {
            gateway,
            tls,
            links,
        }))
    }

    pub async fn run(self: Arc<Self>, listener: TcpListener) {
        let (mut tasks, mut logins) = (JoinSet::new(), PendingLogins::default());
        let mut ticks = tokio::time::interval(RECHECK);
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    let Ok((stream, client)) = accepted else {
                        sleep(RECHECK).await;
                        continue;
                    };
                    let (handle, registration) = AbortHandle::new_pair();
                    logins.add(client.ip(), handle.clone());
                    let this = self.clone();
                    tasks.spawn(async move {
                        let login = timeout(LOGIN_TIMEOUT, this.accept(stream, client));
                        let login = Abortable::new(login, registration).await;
                        handle.abort();
                        if let Ok(Ok(Some((link, token, stream)))) = login {
                            this.serve(link, token, stream).await;
                        }
                    });
                }
                Some(_) = tasks.join_next() => {}
                // A connector that has never come shows as zero.
                _ = ticks.tick() => for name in self.gateway.snapshot.load().policy.connectors().keys() {
                    self.links.with_label_values(&[name]);
                },
            }
        }
    }

    async fn accept(
        &self,
        stream: TcpStream,
        client: SocketAddr,
    ) -> Option<(OpenLink<'_>, TokenDigest, BoxedStream)> {
        stream.set_nodelay(true).ok()?;
        let address = stream.local_addr().ok()?.ip().to_canonical();
        let start = LazyConfigAcceptor::new(Default::default(), stream)
            .await
            .ok()?;
        let config = match &self.tls {
            Some(own) => own.clone(),
            None => self.minted(start.client_hello().server_name(), address)?,
        };
        let stream = start.into_stream(config).await.ok()?;

        let accepted = Mutex::new(None);
        let service = hyper::service::service_fn(|request| async {
            let mut response = Response::new(String::new());
            let headers = match self.log_in(request, client).await {
                Ok(login) => {
                    *accepted.lock() = Some(login);
                    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
                    vec![(CONNECTION, "upgrade"), (UPGRADE, UPGRADE_TOKEN)]
                }
                Err(status) => {
                    *response.status_mut() = status;
                    vec![(CONNECTION, "close")]
                }
            };
            let headers = headers
                .into_iter()
                .map(|(name, it)| (name, HeaderValue::from_static(it)));
            response.headers_mut().extend(headers);
            Ok::<_, Infallible>(response)
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        let connection = builder
            .max_buf_size(16 * 1024)
            .serve_connection(TokioIo::new(stream), service);
        connection.with_upgrades().await.ok()?;
        let Login {
            link,
            token,
            upgrade,
        } = accepted.lock().take()?;
        Some((link, token, Box::new(TokioIo::new(upgrade.await.ok()?))))
    }

    /// Strangers can name any host, so new certificates are rationed.
    fn minted(&self, name: Option<&str>, address: IpAddr) -> Option<Arc<ServerConfig>> {
        let Gateway {
            interceptor,
            quotas,
            ..
        } = &*self.gateway;
        let Some(name) = name else {
            return interceptor.for_host(&address.to_string()).ok();
        };
        (interceptor.has_leaf(name) || quotas.unauthenticated.admit_new_host(name).is_ok())
            .then(|| interceptor.by_sni())
    }

    async fn log_in(
        &self,
        mut request: Request<Incoming>,
        client: SocketAddr,
    ) -> Result<Login<'_>, StatusCode> {
        let is_upgrade = (request.headers().get(UPGRADE)).is_some_and(|it| it == UPGRADE_TOKEN);
        let name = request
            .uri()
            .path()
            .strip_prefix(LOGIN_PATH)
            .filter(|_| is_upgrade);
        let name = name.ok_or(StatusCode::NOT_FOUND)?;
        let token = request
            .headers()
            .get(AUTHORIZATION)
            .and_then(|it| it.to_str().ok());
        let token = TokenDigest::of(
            token
                .and_then(|it| it.strip_prefix("Bearer "))
                .unwrap_or_default(),
        );

        let (audit, snapshot) = (&self.gateway.audit, self.gateway.snapshot.load_full());
        let known = snapshot.policy.connectors().get_key_value(name);
        let refuse = |reason, status| {
            if audit.should_record_refusal(&client.ip().to_canonical().to_string()) {
                // A name that the policy lacks is a stranger's text.
                let name = known.map(|(name, _)| &**name);
                audit.record("connector", &record("refused", name, client, Some(reason)));
            }
            status
        };
        let (name, secret) =
            known.ok_or_else(|| refuse("unknown_name", StatusCode::UNAUTHORIZED))?;
        let expected = snapshot.keyring.value(secret).await;
        let expected =
            expected.map_err(|_| refuse("secret_unavailable", StatusCode::SERVICE_UNAVAILABLE))?;
        if TokenDigest::of_secret(&expected) != token {
            return Err(refuse("wrong_token", StatusCode::UNAUTHORIZED));
        }
        let links = self.links.with_label_values(&[name]);
        if links.get() >= MAX_LINKS_EACH {
            return Err(refuse("too_many", StatusCode::SERVICE_UNAVAILABLE));
        }
        let recorded = audit.commit("connector", &record("connected", Some(name), client, None));
        recorded
            .await
            .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        links.inc();
        let link = OpenLink {
            listener: self,
            name: name.clone(),
            client,
            reason: "closed",
        };
        let upgrade = hyper::upgrade::on(&mut request);
        Ok(Login {
            link,
            token,
            upgrade,
        })
    }

    async fn serve(&self, mut link: OpenLink<'_>, token: TokenDigest, stream: BoxedStream) {
        let name = &link.name;
        let is_accepted = || {
            let snapshot = self.gateway.snapshot.load();
            let secret = snapshot.policy.connectors().get(name);
            (secret.and_then(|it| snapshot.keyring.current(it)))
                .is_some_and(|it| TokenDigest::of_secret(&it) == token)
        };
        let revoked = async {
            while is_accepted() {
                sleep(RECHECK).await;
            }
        };
        tracing::info!("the connector `{name}` is connected from {}", link.client);
        let reason = tokio::select! {
            reason = self.gateway.dialer.connectors.serve(name, stream) => reason,
            () = revoked => "revoked",
        };
        tracing::warn!(
            "the connector `{name}` at {} is gone ({reason})",
            link.client
        );
        link.reason = reason;
    }
}

impl Drop for OpenLink<'_> {
    fn drop(&mut self) {
        let ConnectorListener { gateway, links, .. } = self.listener;
        links.with_label_values(&[&self.name]).dec();
        let record = record(
            "disconnected",
            Some(&self.name),
            self.client,
            Some(self.reason),
        );
        gateway.audit.record("connector", &record);
    }
}

fn record(action: &str, name: Option<&str>, client: SocketAddr, reason: Option<&str>) -> Value {
    json!({ "action": action, "connector": name, "client": client, "reason": reason })
}
