//! The connection to Redis or Valkey. One task keeps it up and sends this process's heartbeat;
//! while it is down, callers fail at once rather than wait.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::common::runtime::tasks;
use crate::common::secret::Secret;
use crate::common::text;
use crate::net::tls;
use crate::store::error::{Error, unavailable};
use crate::store::location::Server;

const CONNECT_TIME: Duration = Duration::from_secs(5);
const ANSWER_TIME: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A process without a heartbeat for this long counts as dead.
const SILENCE_MS: u64 = 5000;

pub struct Link {
    state: Arc<Mutex<State>>,
    keeper: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// The connection and the number of reconnections, or the reason that there is no connection.
type State = Result<(MultiplexedConnection, u64), String>;

struct Session {
    connection: MultiplexedConnection,
    driver: AbortOnDropHandle<()>,
}

impl Link {
    /// The key `alive` exists for as long as this process can reach the server.
    pub async fn open(server: Server, alive: &str) -> Result<Self, Error> {
        let mut beat = redis::cmd("SET");
        beat.arg(alive).arg(1).arg("PX").arg(SILENCE_MS);
        let server = Arc::new(server);
        let session = connect(&server, &beat).await.map_err(unavailable)?;
        let state = Arc::new(Mutex::new(Ok((session.connection.clone(), 0))));
        let keeper = tasks::spawn(
            "store connection",
            keep(server, beat, session, state.clone()),
        );
        let keeper = Mutex::new(Some(AbortOnDropHandle::new(keeper)));
        Ok(Self { state, keeper })
    }

    pub fn connection(&self) -> Result<(MultiplexedConnection, u64), Error> {
        self.state.lock().clone().map_err(Error::Unavailable)
    }

    pub async fn close(&self) {
        let keeper = self.keeper.lock().take();
        if let Some(keeper) = keeper {
            keeper.abort();
            let _ = keeper.await;
        }
        *self.state.lock() = Err("it is closed".to_owned());
    }
}

async fn keep(server: Arc<Server>, beat: Cmd, mut session: Session, state: Arc<Mutex<State>>) {
    for epoch in 1.. {
        let why = session.until_lost(&beat).await;
        tracing::warn!("lost the store: {why}");
        *state.lock() = Err(why);
        session = loop {
            sleep(RETRY).await;
            match connect(&server, &beat).await {
                Ok(session) => break session,
                Err(why) => *state.lock() = Err(why),
            }
        };
        *state.lock() = Ok((session.connection.clone(), epoch));
        tracing::info!("the store is back");
    }
}

impl Session {
    /// The heartbeat is a write, so it also notices a primary that has become a replica.
    async fn until_lost(mut self, beat: &Cmd) -> String {
        while timeout(HEARTBEAT, &mut self.driver).await.is_err() {
            if let Err(error) = beat.exec_async(&mut self.connection).await {
                return error.to_string();
            }
        }
        "the server closed the connection".to_owned()
    }
}

async fn connect(server: &Arc<Server>, beat: &Cmd) -> Result<Session, String> {
    let attempt = async {
        let mut session = dial(server).await?;
        beat.exec_async(&mut session.connection).await?;
        Ok(session)
    };
    let late = |_| Err(anyhow!("no answer in time"));
    let session = timeout(CONNECT_TIME, attempt).await.unwrap_or_else(late);
    session.map_err(|why| text::printable(&format!("{}:{}: {why}", server.host, server.port)))
}

#[expect(clippy::disallowed_methods, reason = "the operator names this server")]
async fn dial(server: &Arc<Server>) -> anyhow::Result<Session> {
    // Files are read anew each time, so that a rotated password or CA needs no restart.
    let settings = server.clone();
    let read = move || anyhow::Ok((login(&settings)?, connector(&settings)?));
    let (login, connector) = tokio::task::spawn_blocking(read).await??;
    let stream = TcpStream::connect((server.host.as_str(), server.port)).await?;
    stream.set_nodelay(true)?;
    match connector {
        None => greet(&login, stream).await,
        Some(connector) => {
            let name = ServerName::try_from(server.host.clone())?;
            greet(&login, connector.connect(name, stream).await?).await
        }
    }
}

async fn greet(
    login: &RedisConnectionInfo,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<Session> {
    let config = AsyncConnectionConfig::new().set_response_timeout(Some(ANSWER_TIME));
    let (connection, driver) =
        MultiplexedConnection::new_with_config(login, stream, config).await?;
    let driver = AbortOnDropHandle::new(tokio::spawn(driver));
    Ok(Session { connection, driver })
}

#[expect(clippy::disallowed_methods, reason = "the password goes to its server")]
fn login(server: &Server) -> anyhow::Result<RedisConnectionInfo> {
    let password = match &server.password_file {
        Some(path) => {
            let text = text::read(path, 4096)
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

fn connector(server: &Server) -> anyhow::Result<Option<TlsConnector>> {
    if !server.tls {
        return Ok(None);
    }
    let extra = server.ca_file.as_deref().map(tls::read_certificates);
    let config = tls::Trust::system(&[]).client_config(&extra.transpose()?.unwrap_or_default())?;
    Ok(Some(Arc::new(config).into()))
}
