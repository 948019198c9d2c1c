//! A PostgreSQL session. It passes the shared stages as one request, and its exchange lasts until
//! the server has closed it.

mod cancel;
mod connection;
mod login;
mod relay;
mod server;
mod statements;

use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;

pub use cancel::PostgresSessions;
pub use connection::MessageStream;
pub use relay::SessionRelay;

use super::identified::{Identified, PipelineRequest, RequestContext};
use super::outbound;
use super::recorded::Recorded;
use crate::access::limits::LimitGuard;
use crate::common::{Host, Refusal};
use crate::policy::Permit;
use crate::protocols::postgres::{BackendMasker, DatabaseTarget};
use crate::proxy::Snapshot;
use crate::proxy::authenticated::{AuthenticatedSandbox, Subject};
use crate::proxy::client::ClientConnection;
use crate::proxy::report::RequestSummary;
use crate::secrets;
use crate::telemetry::audit::RequestId;
use server::{DatabaseServer, ServerConnection};
use statements::{StatementLimits, StatementLog};

pub struct SessionRequest {
    pub target: DatabaseTarget,
    /// The client's run-time parameters.
    pub settings: Vec<(String, Vec<u8>)>,
}

impl PipelineRequest for SessionRequest {
    fn host(&self) -> &Host {
        &self.target.host
    }

    fn summary(&self) -> RequestSummary<'_> {
        RequestSummary::database(&self.target)
    }

    async fn subject(&mut self, _: &RequestContext<'_>) -> Result<Subject, Refusal> {
        Ok(Subject::Database(self.target.clone()))
    }

    async fn admit(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> Result<LimitGuard, Refusal> {
        context.admit_connection(permit).await
    }
}

/// Opens or refuses a session.
pub async fn open(
    client: &ClientConnection,
    sandbox: AuthenticatedSandbox,
    snapshot: Arc<Snapshot>,
    request: SessionRequest,
) -> Result<SessionRelay, (Refusal, RequestId)> {
    let identified = Identified::new(client, snapshot, sandbox, Instant::now(), request);
    match super::admit(identified).await {
        Ok(admitted) => admitted.record_then(connect).await,
        Err(mut refused) => Err(refused.record().await),
    }
}

async fn connect(mut recorded: Recorded<'_, SessionRequest>) -> Result<SessionRelay, Refusal> {
    let pool = outbound::database_pool(&mut recorded);
    let (context, request, permit, exchange) = recorded.parts();
    let (gateway, snapshot) = (context.gateway(), context.snapshot());
    let login = secrets::database_login(permit, &snapshot.keyring, exchange.sandbox()).await?;
    let log = StatementLog::new(gateway, exchange, permit, &request.target);
    log.startup(&login.user, &request.settings).await?;
    exchange.check()?;
    let server = DatabaseServer::new(pool, permit, &request.target, exchange, login, log.clone());
    let (server, mut greeting) = ServerConnection::open(server, &request.settings).await?;
    // The sandbox is marked for `after` rules before it sees anything from the server.
    context.sandbox().mark(context.gateway(), permit).await?;
    let registration = (gateway.postgres).register(context.client(), &server, &mut greeting);
    exchange.record_status(StatusCode::OK);
    let masker = snapshot.masker(&request.target.host);
    Ok(SessionRelay {
        server,
        greeting: greeting.bytes,
        masker: BackendMasker::new(masker, exchange.hits.clone()),
        limits: StatementLimits::new(context.sandbox(), &request.target),
        log,
        _registration: registration?,
    })
}
