//! A connection that is checked out of the pool for one request.

use std::sync::Arc;

use http::header::CACHE_CONTROL;
use http::request::Parts;
use http::{HeaderValue, Response};
use tokio::time::timeout;

use super::connection::{self, OriginBody, UpstreamConnection};
use super::error::{FailedAttempt, Retryability, UpstreamError};
use super::http2::{self, LateUpload};
use super::origin_connections::{ConnectionNeeds, OriginConnections};
use super::replay_body::ReplayBody;
use super::requester::Requester;
use crate::net::http1::{InterimSink, LATE_UPLOAD_TIMEOUT};
use crate::net::stream::BoxedStream;

/// Must outlive the response body. Dropping it returns the connection to the pool.
pub struct PooledConnection {
    upstream: Option<UpstreamConnection>,
    connections: Arc<OriginConnections>,
    requester: Arc<Requester>,
    needs: ConnectionNeeds,
    upload: Option<LateUpload>,
    /// The response was a success, so the origin may still want the rest of the request body.
    is_accepted: bool,
}

impl PooledConnection {
    pub(super) fn new(
        upstream: UpstreamConnection,
        connections: Arc<OriginConnections>,
        requester: Arc<Requester>,
        needs: ConnectionNeeds,
    ) -> Self {
        Self {
            upstream: Some(upstream),
            connections,
            requester,
            needs,
            upload: None,
            is_accepted: false,
        }
    }

    /// Sends the request, with `Host` or `:authority` as the connection's version requires.
    pub(super) async fn send(
        &mut self,
        head: &mut Parts,
        mut body: ReplayBody,
        has_secret: bool,
        interim: InterimSink<'_>,
    ) -> Result<Response<OriginBody>, FailedAttempt> {
        let connections = &*self.connections;
        match &mut self.upstream {
            Some(UpstreamConnection::Http1(client, _)) => {
                if has_secret && client.is_proxied() {
                    (head.headers).append(CACHE_CONTROL, HeaderValue::from_static("no-store"));
                }
                let response =
                    connection::send_http1(client, head, &connections.host, body, interim).await?;
                Ok(response.map(OriginBody::Left))
            }
            Some(UpstreamConnection::Http2(connection)) => {
                body.start_buffering(|| connections.totals.replay_budget(&self.requester));
                let request = http2::request(head, &body, connections.scheme, &connections.host)?;
                let (response, upload) = Box::pin(connection.send(request, body, interim)).await?;
                (self.upload, self.is_accepted) = (upload, response.status().is_success());
                Ok(response.map(OriginBody::Right))
            }
            None => Err(FailedAttempt::new(
                UpstreamError::Unprocessed,
                Retryability::Unsent(body),
            )),
        }
    }

    /// Takes the stream after a 101 response.
    pub fn upgrade(&mut self) -> Option<BoxedStream> {
        match &mut self.upstream {
            Some(UpstreamConnection::Http1(client, _)) => client.upgrade(),
            _ => None,
        }
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(upstream) = self.upstream.take() else {
            return;
        };
        let (connections, requester) = (&self.connections, &self.requester);
        let Some(mut upload) = self.upload.take().filter(|it| !it.is_finished()) else {
            return connections.release(upstream, requester, self.needs);
        };
        // The stream counts as this requester's until its upload has ended.
        let is_wanted = self.is_accepted;
        let pooled = Self::new(upstream, connections.clone(), requester.clone(), self.needs);
        tokio::spawn(async move {
            if !is_wanted || timeout(LATE_UPLOAD_TIMEOUT, &mut upload).await.is_err() {
                upload.abort();
                let _ = upload.await;
            }
            drop(pooled);
        });
    }
}
