//! The server's side of a session: connecting, cancelling, and making sure that it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::connection::MessageStream;
use super::login::{self, LoginError, StartupResponse};
use super::statements::StatementLog;
use crate::common::Refusal;
use crate::net::stream::BoxedStream;
use crate::net::upstream::{Pool, UpstreamError, UpstreamTimeouts};
use crate::policy::Permit;
use crate::protocols::postgres::{ALPN, CancelKey, DatabaseTarget, message};
use crate::proxy::exchange::Exchange;
use crate::secrets::DatabaseLogin;

/// How long a statement may go on once its client has left without Terminate. It gets no time after
/// a refusal, but an idle server needs a moment to close.
const AFTER_CLIENT: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_millis(50);
const AFTER_CANCEL: Duration = Duration::from_millis(500);
const INVALID_PASSWORD: &str = "28P01";

/// Where and as whom one session connects.
pub struct DatabaseServer {
    pool: Arc<Pool>,
    target: DatabaseTarget,
    uses_tls: bool,
    connect_timeout: Duration,
    pub exchange: Arc<Exchange>,
    pub login: DatabaseLogin,
    log: StatementLog,
}

/// However it is dropped, the server's process is stopped. Until then, the exchange stays open and
/// the lease is not revoked.
pub struct ServerConnection {
    pub server: Arc<DatabaseServer>,
    pub stream: BoxedStream,
    pub key: Option<CancelKey>,
}

impl DatabaseServer {
    pub fn new(
        pool: Arc<Pool>,
        permit: &Permit,
        target: &DatabaseTarget,
        exchange: &Arc<Exchange>,
        login: DatabaseLogin,
        log: StatementLog,
    ) -> Arc<Self> {
        let service = permit.service();
        let access = service.and_then(|service| service.postgres.as_ref());
        let timeouts = service.map_or_else(UpstreamTimeouts::default, |it| it.upstream.timeouts);
        Arc::new(Self {
            pool,
            target: target.clone(),
            uses_tls: access.is_none_or(|access| access.tls),
            connect_timeout: timeouts.connect,
            exchange: exchange.clone(),
            login,
            log,
        })
    }

    /// Returns once the server has taken the request, which it shows by closing.
    pub async fn cancel(&self, key: &CancelKey) -> Result<(), Refusal> {
        self.log.cancel().await?;
        self.with_timeout(async {
            let (mut stream, _) = self.connect().await?;
            let sent = stream.send(&message::cancel_request(key)).await;
            sent.map_err(|error| self.refuse_login(error.into()))?;
            let _ = stream.read_more().await;
            Ok(())
        })
        .await
    }

    /// A statement can catch a cancel, but a user may always terminate its own processes.
    async fn terminate(&self, key: &CancelKey) -> Result<(), Refusal> {
        self.log.terminate().await?;
        self.with_timeout(async {
            let (mut stream, _) = self.log_in(&[]).await?;
            let query = format!("SELECT pg_catalog.pg_terminate_backend({})\0", key.process);
            let messages = [
                message::encode(b'Q', query.as_bytes()),
                message::encode(b'X', b""),
            ];
            let sent = stream.send(&messages.concat()).await;
            sent.map_err(|error| self.refuse_login(error.into()))?;
            while stream.receive().await.is_ok() {}
            Ok(())
        })
        .await
    }

    async fn log_in(
        &self,
        settings: &[(String, Vec<u8>)],
    ) -> Result<(MessageStream, StartupResponse), Refusal> {
        let DatabaseLogin { user, password, .. } = &self.login;
        let (mut stream, certificate) = self.connect().await?;
        let own = [
            ("user", user.as_str()),
            ("database", self.target.database()),
        ];
        let own = own.map(|(name, value)| (name, value.as_bytes()));
        let settings = settings.iter().map(|(name, value)| (&**name, &**value));
        let startup = message::startup(own.into_iter().chain(settings));
        self.exchange.sender().sent.store(true, Relaxed);
        let greeting = login::log_in(&mut stream, &startup, password, certificate.as_deref()).await;
        Ok((stream, greeting.map_err(|error| self.refuse_login(error))?))
    }

    /// Also returns the server's certificate.
    #[expect(clippy::disallowed_methods, reason = "the pipeline's way out")]
    async fn connect(&self) -> Result<(MessageStream, Option<Vec<u8>>), Refusal> {
        let (DatabaseTarget { host, port, .. }, exchange) = (&self.target, &self.exchange);
        let failed = |failure: UpstreamError| exchange.upstream_refusal(&failure);
        let dialled = self.pool.tunnel(exchange.sender(), host, *port).await;
        let mut stream = dialled.map_err(failed)?;
        if !self.uses_tls {
            return Ok((MessageStream::new(stream), None));
        }
        // Exactly one byte is read, so that nothing sent in clear can pass for the server's.
        let request = message::untagged(&message::SSL_REQUEST.to_be_bytes());
        let answer = async {
            stream.write_all(&request).await?;
            stream.flush().await?;
            stream.read_u8().await
        };
        if answer
            .await
            .map_err(|error| self.refuse_login(error.into()))?
            != b'S'
        {
            let why = "the database does not offer TLS, which its service requires";
            return Err(exchange.response_refusal(Refusal::UpstreamUnusable(why.into()).into()));
        }
        let secured = (self.pool).start_tls(stream, host, vec![ALPN.into()], exchange.buffers());
        let secured = secured.await.map_err(failed)?;
        let chain = secured.get_ref().1.peer_certificates().unwrap_or_default();
        let certificate = chain.first().map(|leaf| leaf.to_vec());
        Ok((MessageStream::new(Box::new(secured)), certificate))
    }

    async fn with_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let done = timeout(self.connect_timeout, work).await;
        done.unwrap_or_else(|_| {
            Err(self
                .exchange
                .upstream_refusal(&UpstreamError::ConnectTimeout))
        })
    }

    /// The server's words may name addresses behind the gateway, so only the operator gets them.
    fn refuse_login(&self, error: LoginError) -> Refusal {
        self.exchange.warn(&error);
        Refusal::UpstreamFailed(match error {
            LoginError::Refused { sqlstate, .. } => {
                if sqlstate == INVALID_PASSWORD {
                    self.login.report_rejected();
                }
                let sqlstate = sqlstate.chars().filter(char::is_ascii_alphanumeric).take(5);
                let sqlstate = String::from_iter(sqlstate);
                format!("the database refused the gateway's login, with SQLSTATE {sqlstate}").into()
            }
            LoginError::NoScram => {
                let why = "the database does not ask for a SCRAM-SHA-256 login";
                return Refusal::UpstreamUnusable(why.into());
            }
            LoginError::NoProof => "the database did not prove that it knows the password".into(),
            LoginError::Io(_) | LoginError::Unexpected => "the login to the database failed".into(),
        })
    }
}

impl ServerConnection {
    pub async fn open(
        server: Arc<DatabaseServer>,
        settings: &[(String, Vec<u8>)],
    ) -> Result<(Self, StartupResponse), Refusal> {
        let (stream, greeting) = server.with_timeout(server.log_in(settings)).await?;
        let connection = Self {
            server,
            stream: stream.into_stream(),
            key: greeting.key.as_ref().map(|(key, _)| key.clone()),
        };
        Ok((connection, greeting))
    }
}

impl Drop for ServerConnection {
    fn drop(&mut self) {
        let stream = std::mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
        tokio::spawn(close(self.server.clone(), stream, self.key.take()));
    }
}

/// A server that is busy with a statement does not notice that its connection has closed.
async fn close(server: Arc<DatabaseServer>, mut stream: BoxedStream, key: Option<CancelKey>) {
    let patience = match server.exchange.is_aborted() {
        true => AFTER_REFUSAL,
        false => AFTER_CLIENT,
    };
    let is_closed = closes_within(patience, &mut stream).await;
    let Some(key) = key.filter(|_| !is_closed) else {
        return;
    };
    let _ = server.cancel(&key).await;
    if closes_within(AFTER_CANCEL, &mut stream).await {
        return;
    }
    let _ = server.terminate(&key).await;
    if !closes_within(AFTER_CANCEL, &mut stream).await {
        let (process, host) = (key.process, &server.target.host);
        tracing::warn!("the PostgreSQL process {process} on {host} may outlive its session");
    }
}

async fn closes_within(patience: Duration, stream: &mut BoxedStream) -> bool {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let drain = async { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await };
    // Both at once, since a server that waits to write reads nothing.
    let closed = async { tokio::join!(writer.shutdown(), drain) };
    timeout(patience, closed).await.is_ok()
}
