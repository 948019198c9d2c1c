//! A connection that is checked out of the pool for one request.

use std::sync::Arc;

use http::Response;
use http::request::Parts;
use tokio::time::timeout;

use super::connection::{self, Incoming, Link};
use super::error::{Failure, Retry, Unanswered};
use super::http2::{self, LateUpload};
use super::origin_connections::{Shelf, Want};
use super::replay_body::Replay;
use super::requester::Tenant;
use crate::net::http1::LATE_UPLOAD;
use crate::net::stream::Stream;

/// Must outlive the response body. Dropping it returns the connection to the pool.
pub struct Loan {
    link: Option<Link>,
    shelf: Arc<Shelf>,
    tenant: Arc<Tenant>,
    want: Want,
    upload: Option<LateUpload>,
    /// The response was a success, so the origin may still want the rest of the request body.
    is_accepted: bool,
}

impl Loan {
    pub(super) fn new(link: Link, shelf: Arc<Shelf>, tenant: Arc<Tenant>, want: Want) -> Self {
        Self {
            link: Some(link),
            shelf,
            tenant,
            want,
            upload: None,
            is_accepted: false,
        }
    }

    /// Sends the request, with `Host` or `:authority` as the connection's version requires.
    pub(super) async fn send(
        &mut self,
        head: &mut Parts,
        mut body: Replay,
    ) -> Result<Response<Incoming>, Unanswered> {
        let shelf = &*self.shelf;
        match &mut self.link {
            Some(Link::Http1(client, _)) => {
                let reply = connection::send_http1(client, head, &shelf.host, body).await?;
                Ok(reply.map(Incoming::Left))
            }
            Some(Link::Http2(connection)) => {
                body.keep(|| shelf.totals.kept_bytes(&self.tenant));
                let request = http2::request(head, &body, shelf.scheme, &shelf.host)?;
                let (reply, upload) = Box::pin(connection.send(request, body)).await?;
                (self.upload, self.is_accepted) = (upload, reply.status().is_success());
                Ok(reply.map(Incoming::Right))
            }
            None => Err(Unanswered::new(Failure::NotBegun, Retry::Unsent(body))),
        }
    }

    /// Takes the stream after a 101 response.
    pub fn upgrade(&mut self) -> Option<Stream> {
        match &mut self.link {
            Some(Link::Http1(client, _)) => client.upgrade(),
            _ => None,
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(link) = self.link.take() else { return };
        let Some(mut upload) = self.upload.take().filter(|it| !it.is_finished()) else {
            return self.shelf.release(link, &self.tenant, self.want);
        };
        // The stream counts as this requester's until its upload has ended.
        let is_wanted = self.is_accepted;
        let loan = Self::new(link, self.shelf.clone(), self.tenant.clone(), self.want);
        tokio::spawn(async move {
            if !is_wanted || timeout(LATE_UPLOAD, &mut upload).await.is_err() {
                upload.abort();
                let _ = upload.await;
            }
            drop(loan);
        });
    }
}
