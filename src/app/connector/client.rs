//! The connector itself: keeps a link to a gateway, and dials origins for it.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::{AUTHORIZATION, CONNECTION, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::allow_list::{AllowedOrigin, dial_settings};
use crate::common::{Host, Origin, parse_authority, text, text_file};
use crate::net::connector::{self as link, LinkActivity, TunnelStream};
use crate::net::stream::{BoxedStream, BufferSize};
use crate::net::tls;
use crate::net::upstream::{Dialer, Pool, Requester, SendContext, UpstreamError, UpstreamSettings};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const MAX_RETRY: Duration = Duration::from_secs(5);
/// Within the gateway's default of 10 s, so that its answer names the connector.
const DIAL_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_TOKEN_FILE: u64 = 4096;
const COPY_BUFFER: usize = 32 * 1024;

pub struct Connector {
    pub name: String,
    pub token_file: PathBuf,
    pub ca_file: Option<PathBuf>,
    pub allowed: Vec<AllowedOrigin>,
    pub dialer: Arc<Dialer>,
    pub requester: Arc<Requester>,
}

impl Connector {
    /// The files are read again for each login, so that they can be replaced.
    pub fn check_files(&self) -> anyhow::Result<()> {
        self.authorization().and(self.roots()).map(drop)
    }

    pub async fn stay_connected(self: Arc<Self>, gateway: Origin) -> Infallible {
        let (mut retry, mut reported) = (FIRST_RETRY, String::new());
        loop {
            let login = timeout(LOGIN_TIMEOUT, self.log_in(&gateway)).await;
            match login.context("it does not answer").flatten() {
                Ok(stream) => {
                    tracing::info!("connected to {gateway}");
                    let started = Instant::now();
                    self.serve(stream).await;
                    tracing::warn!("lost {gateway}");
                    reported.clear();
                    if started.elapsed() > MAX_RETRY {
                        retry = FIRST_RETRY;
                    }
                }
                Err(error) => {
                    let message = text::printable(&format!("{error:#}"));
                    if message != reported {
                        tracing::warn!(
                            "cannot connect to {gateway}, and will keep trying: {message}"
                        );
                    }
                    reported = message;
                }
            }
            sleep(retry.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            retry = MAX_RETRY.min(retry * 2);
        }
    }

    async fn log_in(&self, gateway: &Origin) -> anyhow::Result<BoxedStream> {
        let (host, port) = (&gateway.host, gateway.port);
        let settings = UpstreamSettings {
            address: Some((host.clone(), port)),
            roots: self.roots()?,
            ..UpstreamSettings::default()
        };
        let pool = Pool::new(self.dialer.clone(), settings);
        let stream = self.dial(&pool, host, port, BufferSize::Large).await?;
        let stream = match pool
            .start_tls(stream, host, vec![b"http/1.1".to_vec()], BufferSize::Large)
            .await
        {
            Err(UpstreamError::Untrusted(why)) => bail!(
                "its certificate is not trusted ({why}); give --ca-file the gateway's ca.pem, and \
                 --gateway a name or the address that the gateway listens on"
            ),
            other => other?,
        };

        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        let request = Request::get(format!("{}{}", link::LOGIN_PATH, self.name))
            .header(HOST, gateway.authority())
            .header(AUTHORIZATION, self.authorization()?)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, link::UPGRADE_TOKEN);
        let response = sender
            .send_request(request.body(Empty::<Bytes>::new())?)
            .await?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
            }
            StatusCode::UNAUTHORIZED => {
                bail!("its policy has no connector with this name and token")
            }
            StatusCode::SERVICE_UNAVAILABLE => {
                bail!("it cannot take the connector now; see its log")
            }
            status => bail!("it answers {status}; is this the port of its --connector-listen?"),
        }
    }

    /// Returns when the link has ended.
    async fn serve(self: &Arc<Self>, stream: BoxedStream) {
        let mut builder = h2::server::Builder::new();
        (builder.max_concurrent_streams(link::MAX_STREAMS))
            // A sandbox that gives up many requests at once must not end the link.
            .max_pending_accept_reset_streams(link::MAX_STREAMS as usize)
            .initial_window_size(link::STREAM_WINDOW)
            .initial_connection_window_size(link::CONNECTION_WINDOW);
        let Ok(Ok(mut connection)) = timeout(LOGIN_TIMEOUT, builder.handshake(stream)).await else {
            return;
        };
        let (pings, activity) = (connection.ping_pong(), LinkActivity::default());
        let accept = async {
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(self.clone().tunnel(request, respond, activity.clone()));
            }
        };
        tokio::select! {
            () = accept => {}
            () = activity.until_silent(pings) => {}
        }
    }

    async fn tunnel(
        self: Arc<Self>,
        request: Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
        activity: LinkActivity,
    ) {
        let origin = self.dial_origin(&request).await;
        let mut response = Response::new(());
        *response.status_mut() = origin.as_ref().err().copied().unwrap_or(StatusCode::OK);
        let sent = respond.send_response(response, origin.is_err());
        if let (Ok(mut origin), Ok(send)) = (origin, sent) {
            let mut stream = TunnelStream::new(send, request.into_body(), activity);
            // After an error, dropping the stream resets it.
            let _ = tokio::io::copy_bidirectional_with_sizes(
                &mut stream,
                &mut origin,
                COPY_BUFFER,
                COPY_BUFFER,
            )
            .await;
        }
    }

    async fn dial_origin(&self, request: &Request<RecvStream>) -> Result<BoxedStream, StatusCode> {
        let authority = request
            .uri()
            .authority()
            .filter(|_| request.method() == Method::CONNECT);
        let Some(Ok((host, Some(port)))) = authority.map(|it| parse_authority(it.as_str())) else {
            return Err(StatusCode::BAD_REQUEST);
        };
        let Some(mut settings) = dial_settings(&self.allowed, &host, port) else {
            tracing::warn!("refused {host}:{port}, which --allow does not list");
            return Err(StatusCode::FORBIDDEN);
        };
        settings.timeouts.connect = DIAL_TIMEOUT;
        let pool = Pool::new(self.dialer.clone(), settings);
        self.dial(&pool, &host, port, BufferSize::Medium)
            .await
            .map_err(|error| {
                let why = match error {
                    UpstreamError::Private(ip) => {
                        format!("it resolves to {ip}; list it without a wildcard")
                    }
                    other => other.to_string(),
                };
                tracing::warn!("cannot reach {host}:{port}: {why}");
                StatusCode::BAD_GATEWAY
            })
    }

    #[expect(clippy::disallowed_methods, reason = "its flags name these servers")]
    async fn dial(
        &self,
        pool: &Pool,
        host: &Host,
        port: u16,
        buffers: BufferSize,
    ) -> Result<BoxedStream, UpstreamError> {
        let context = SendContext {
            requester: &self.requester,
            buffers,
            has_secret: false,
            sent: &AtomicBool::new(false),
        };
        pool.tunnel(context, host, port).await
    }

    fn authorization(&self) -> anyhow::Result<HeaderValue> {
        let file = || format!("--token-file {}", self.token_file.display());
        let token = text_file::read(&self.token_file, MAX_TOKEN_FILE).with_context(file)?;
        let token = token.trim();
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{}: it must hold one word of ASCII, such as from `openssl rand -hex 32`",
            file()
        );
        let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
        value.set_sensitive(true);
        Ok(value)
    }

    fn roots(&self) -> anyhow::Result<Vec<rustls::pki_types::CertificateDer<'static>>> {
        let roots = self.ca_file.as_deref().map(tls::read_certificates);
        Ok(roots.transpose().context("--ca-file")?.unwrap_or_default())
    }
}
