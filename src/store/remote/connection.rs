//! The connection to Redis or Valkey. One task keeps it up and sends this process's heartbeat;
//! while it is down, callers fail at once rather than wait.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo, RedisResult};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::common::runtime::tasks;
use crate::common::{Secret, text, text_file};
use crate::net::tls;
use crate::net::upstream::ClientIdentity;
use crate::store::error::{StoreError, unavailable};
use crate::store::location::RedisServer;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A process without a heartbeat for this long counts as dead.
const HEARTBEAT_TTL_MS: u64 = 5000;

pub struct RedisConnection {
    state: Arc<Mutex<RedisState>>,
    /// Runs `reconnect_loop`.
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// The connection and the number of reconnections, or the reason that there is no connection.
type RedisState = Result<(MultiplexedConnection, u64), String>;

struct RedisSession {
    connection: MultiplexedConnection,
    driver: AbortOnDropHandle<()>,
}

impl RedisConnection {
    /// The key `alive` exists for as long as this process can reach the server.
    pub async fn open(server: RedisServer, alive: &str) -> Result<Self, StoreError> {
        let mut heartbeat = redis::cmd("SET");
        heartbeat.arg(alive).arg(1).arg("PX").arg(HEARTBEAT_TTL_MS);
        let server = Arc::new(server);
        let session = connect(&server, &heartbeat).await.map_err(unavailable)?;
        let state = Arc::new(Mutex::new(Ok((session.connection.clone(), 0))));
        let reconnect = reconnect_loop(server, heartbeat, session, state.clone());
        let task = tasks::spawn("store connection", reconnect);
        let task = Mutex::new(Some(AbortOnDropHandle::new(task)));
        Ok(Self { state, task })
    }

    pub fn connection(&self) -> Result<(MultiplexedConnection, u64), StoreError> {
        self.state.lock().clone().map_err(StoreError::Unavailable)
    }

    pub async fn close(&self) {
        let task = self.task.lock().take();
        if let Some(task) = task {
            task.abort();
            let _ = task.await;
        }
        *self.state.lock() = Err("it is closed".to_owned());
    }
}

async fn reconnect_loop(
    server: Arc<RedisServer>,
    heartbeat: Cmd,
    mut session: RedisSession,
    state: Arc<Mutex<RedisState>>,
) {
    for epoch in 1.. {
        let why = session.until_lost(&heartbeat).await;
        tracing::warn!("lost the store: {why}");
        *state.lock() = Err(why);
        session = loop {
            sleep(RETRY).await;
            match connect(&server, &heartbeat).await {
                Ok(session) => break session,
                Err(why) => *state.lock() = Err(why),
            }
        };
        *state.lock() = Ok((session.connection.clone(), epoch));
        tracing::info!("the store is back");
    }
}

impl RedisSession {
    /// The heartbeat is a write, so it also notices a primary that has become a replica.
    async fn until_lost(mut self, heartbeat: &Cmd) -> String {
        while timeout(HEARTBEAT, &mut self.driver).await.is_err() {
            if let Err(error) = heartbeat.exec_async(&mut self.connection).await {
                return error.to_string();
            }
        }
        "the server closed the connection".to_owned()
    }
}

async fn connect(server: &Arc<RedisServer>, heartbeat: &Cmd) -> Result<RedisSession, String> {
    let attempt = dial(server, heartbeat);
    let late = |_| Err(anyhow!("no answer in time"));
    let session = timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or_else(late);
    session.map_err(|why| text::printable(&format!("{}:{}: {why}", server.host, server.port)))
}

#[expect(clippy::disallowed_methods, reason = "the operator names this server")]
async fn dial(server: &Arc<RedisServer>, heartbeat: &Cmd) -> anyhow::Result<RedisSession> {
    // Files are read anew each time, so that a rotated password or certificate needs no restart.
    let settings = server.clone();
    let read = move || anyhow::Ok((login(&settings)?, connector(&settings)?));
    let (login, connector) = tokio::task::spawn_blocking(read).await??;
    let stream = TcpStream::connect((server.host.as_str(), server.port)).await?;
    stream.set_nodelay(true)?;
    match connector {
        None => Ok(handshake(&login, heartbeat, stream).await?),
        Some(connector) => {
            let name = ServerName::try_from(server.host.clone())?;
            let stream = connector.connect(name, stream).await?;
            // In TLS 1.3 a server rejects a client only after the client's handshake has ended.
            let session = handshake(&login, heartbeat, stream).await;
            session.map_err(|why| match (why.is_io_error() && !why.is_timeout(), &server.client_cert) {
                (true, None) => anyhow!(
                    "{why}; if the server asks for a client certificate, as it does by default, \
                     add client_cert=FILE and client_key=FILE to the URL"
                ),
                (true, Some(_)) => anyhow!("{why}; the server may not trust `client_cert`"),
                (false, _) => why.into(),
            })
        }
    }
}

async fn handshake(
    login: &RedisConnectionInfo,
    heartbeat: &Cmd,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> RedisResult<RedisSession> {
    let config = AsyncConnectionConfig::new().set_response_timeout(Some(RESPONSE_TIMEOUT));
    let (mut connection, driver) =
        MultiplexedConnection::new_with_config(login, stream, config).await?;
    let driver = AbortOnDropHandle::new(tokio::spawn(driver));
    heartbeat.exec_async(&mut connection).await?;
    Ok(RedisSession { connection, driver })
}

#[expect(clippy::disallowed_methods, reason = "the password goes to its server")]
fn login(server: &RedisServer) -> anyhow::Result<RedisConnectionInfo> {
    let password = match &server.password_file {
        Some(path) => {
            let text = text_file::read(path, 4096)
                .map_err(|why| anyhow!("cannot read {}: {why}", path.display()))?;
            Some(Secret::new(text.trim_end_matches(['\r', '\n'])))
        }
        None => server.password.clone().or_else(|| {
            let variable = env::var("KEYSTILE_STORE_PASSWORD").ok();
            variable.filter(|text| !text.is_empty()).map(Secret::new)
        }),
    };
    let mut login = RedisConnectionInfo::default()
        .set_db(server.database.into())
        .set_skip_set_lib_name();
    if let Some(user) = &server.user {
        (password.as_ref()).context("a user needs password_file or KEYSTILE_STORE_PASSWORD")?;
        login = login.set_username(user);
    }
    if let Some(password) = &password {
        login = login.set_password(password.expose());
    }
    Ok(login)
}

fn connector(server: &RedisServer) -> anyhow::Result<Option<TlsConnector>> {
    if !server.tls {
        return Ok(None);
    }
    let extra = server.ca_file.as_deref().map(tls::read_certificates);
    let mut config =
        tls::TrustRoots::system().client_config(&extra.transpose()?.unwrap_or_default())?;
    if let (Some(cert), Some(key)) = (&server.client_cert, &server.client_key) {
        ClientIdentity::read(cert, key)?.install(&mut config);
    }
    Ok(Some(Arc::new(config).into()))
}
