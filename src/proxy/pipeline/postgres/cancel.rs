//! Cancel requests. A client gets a key of the gateway's own, which works only for its sandbox.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::login::StartupResponse;
use super::server::{DatabaseServer, ServerConnection};

use crate::common::Refusal;
use crate::protocols::postgres::CancelKey;
use crate::proxy::authenticated::{AuthenticatedSandbox, no_rule};
use crate::proxy::client::ClientConnection;

/// The open sessions, by the key that their clients hold.
#[derive(Default)]
pub struct PostgresSessions(Arc<SessionsByKey>);

type SessionsByKey = Mutex<HashMap<CancelKey, Arc<CancellableSession>>>;

struct CancellableSession {
    server: Arc<DatabaseServer>,
    server_key: CancelKey,

    client: IpAddr,
    /// A session has at most one cancel on its way.
    turn: Semaphore,
}

/// Removes a session's key when it is dropped.
pub struct KeyRegistration(Arc<SessionsByKey>, CancelKey);

impl PostgresSessions {
    /// Puts a new key in `greeting`. The process id stays, since notifications carry it too.
    pub(super) fn register(
        &self,
        client: &ClientConnection,
        connection: &ServerConnection,

        greeting: &mut StartupResponse,
    ) -> Result<Option<KeyRegistration>, Refusal> {
        let Some((server_key, at)) = greeting.key.take() else {
            return Ok(None);
        };
        let process = server_key.process;
        let session = Arc::new(CancellableSession {
            server: connection.server.clone(),
            server_key,

            client: client.peer.ip(),
            turn: Semaphore::new(1),
        });
        loop {
            let secret = greeting.bytes.get_mut(at..at + 4).unwrap_or_default();
            aws_lc_rs::rand::fill(secret)
                .map_err(|_| Refusal::Overloaded("it has no random numbers".into()))?;
            let secret = secret.to_vec();
            let key = CancelKey { process, secret };
            if let Entry::Vacant(entry) = self.0.lock().entry(key.clone()) {
                entry.insert(session);
                return Ok(Some(KeyRegistration(self.0.clone(), key)));
            }
        }
    }

    /// A cancel request has no password. Where only a password would show its `sandbox`, it must
    /// come from the session's own address.
    pub async fn cancel(
        &self,
        client: &ClientConnection,
        sandbox: Option<&AuthenticatedSandbox>,
        key: &CancelKey,
    ) -> Result<(), Refusal> {
        let Some(session) = self.0.lock().get(key).cloned() else {
            // As a rule, the session has just ended.
            let why = "its cancel key is not that of an open session";
            return Err(Refusal::BadRequest(why.into()));
        };
        let exchange = &session.server.exchange;
        let is_own = match sandbox {
            Some(sandbox) => sandbox.sandbox().id == exchange.sandbox().id,
            None => client.peer.ip() == session.client,
        };
        if !is_own {
            return Err(no_rule("its cancel key is that of another's session"));
        }
        let _turn = session.turn.acquire().await;
        exchange.check()?;

        // A failure is the session's, and is logged for the operator.
        let _ = session.server.cancel(&session.server_key).await;
        Ok(())
    }
}

impl Drop for KeyRegistration {
    fn drop(&mut self) {
        let session = self.0.lock().remove(&self.1);
        drop(session);
    }
}
