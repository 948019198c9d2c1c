//! The gateway's side of its links: which connectors are there, and opening streams through them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::client::SendRequest;
use http::{Request, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{CONNECTION_WINDOW, LinkActivity, STREAM_WINDOW, TunnelStream};
use crate::common::Host;
use crate::common::runtime::capacity::CapacityCounter;
use crate::net::stream::BoxedStream;

/// For one sandbox, through all connectors. Each stream may buffer `STREAM_WINDOW`.
const MAX_STREAMS_EACH: usize = 512;
/// The wait before the next link is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_secs(1);

/// The links of each connector, the next to be used first.
#[derive(Default)]
pub struct Connectors(Mutex<HashMap<Arc<str>, Vec<Arc<Link>>>>);

struct Link {
    sender: SendRequest<Bytes>,
    activity: LinkActivity,
}

/// Words to follow the connector's name. A later one says more than an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum ConnectorError {
    #[error("is not connected to the gateway")]
    Away,
    #[error("does not have this host and port in its `--allow` list")]
    NotAllowed,
    #[error("could not reach the origin")]
    Unreachable,
    #[error("already carries 512 connections of this sandbox")]
    Busy,
}

/// Removes a link from the registry when dropped.
struct Registration<'a>(&'a Connectors, &'a Arc<str>, Arc<Link>);

impl Connectors {
    /// Carries streams over an authenticated connection. Returns why that ended.
    pub async fn serve(&self, name: &Arc<str>, stream: BoxedStream) -> &'static str {
        let mut builder = h2::client::Builder::new();
        (builder.enable_push(false))
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let Ok((sender, mut connection)) = builder.handshake(stream).await else {
            return "closed";
        };
        let (pings, activity) = (connection.ping_pong(), LinkActivity::default());
        let link = Arc::new(Link { sender, activity });
        (self.0.lock().entry(name.clone()).or_default()).insert(0, link.clone());
        let registration = Registration(self, name, link);
        tokio::select! {
            biased;
            _ = connection => "closed",
            () = registration.2.activity.until_silent(pings) => "silent",
        }
    }

    /// Links take turns. One that fails or is slow to answer is passed over.
    pub async fn open(
        &self,
        name: &str,
        host: &Host,
        port: u16,
        streams: &CapacityCounter,
    ) -> Result<BoxedStream, ConnectorError> {
        let slot = (streams.try_acquire(1, MAX_STREAMS_EACH)).ok_or(ConnectorError::Busy)?;
        let links = self.0.lock().get_mut(name).map(|links| {
            let order = links.clone();
            links.rotate_left(1);
            order
        });
        let authority = format!("{host}:{port}");
        let (mut waiting, mut attempts) = (links.into_iter().flatten(), FuturesUnordered::new());
        let mut failure = ConnectorError::Away;
        loop {
            attempts.extend(waiting.next().map(|link| link.connect(&authority)));
            match timeout(ATTEMPT_DELAY, attempts.next()).await {
                Ok(Some(Ok(mut stream))) => {
                    stream.slot = Some(slot);
                    return Ok(Box::new(stream));
                }
                Ok(Some(Err(error))) => failure = failure.max(error),
                Ok(None) => return Err(failure),
                Err(_still_trying) => {}
            }
        }
    }
}

impl Link {
    async fn connect(self: Arc<Self>, authority: &str) -> Result<TunnelStream, ConnectorError> {
        let request = Request::connect(authority).body(());
        let request = request.map_err(|_| ConnectorError::NotAllowed)?;
        let sent = async {
            let (response, send) =
                (self.sender.clone().ready().await?).send_request(request, false)?;
            Ok::<_, h2::Error>((response.await?, send))
        };
        let (response, send) = sent.await.map_err(|_| ConnectorError::Away)?;
        match response.status() {
            StatusCode::OK => Ok(TunnelStream::new(
                send,
                response.into_body(),
                self.activity.clone(),
            )),
            StatusCode::FORBIDDEN => Err(ConnectorError::NotAllowed),
            _ => Err(ConnectorError::Unreachable),
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let Self(connectors, name, link) = self;
        let mut all = connectors.0.lock();
        (all.get_mut(*name).into_iter())
            .for_each(|links| links.retain(|it| !Arc::ptr_eq(it, link)));
        all.retain(|_, links| !links.is_empty());
    }
}
