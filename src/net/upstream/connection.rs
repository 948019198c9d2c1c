//! One connection to an origin, in HTTP/1.1 or HTTP/2.

use std::sync::Arc;
use std::time::Instant;

use http::header::COOKIE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::Body as _;
use http_body_util::Either;

use super::error::{FailedAttempt, Retryability, UpstreamError};
use super::http2;
use super::replay_body::ReplayBody;
use crate::net::http1;
use crate::net::stream::BufferSize;

/// The body of an origin's response.
pub type OriginBody = Either<http1::IncomingBody, http2::Http2Body>;

pub enum UpstreamConnection {
    Http1(http1::Http1Client, BufferSize),
    Http2(Arc<http2::Http2Connection>),
}

impl UpstreamConnection {
    pub fn buffers(&self) -> BufferSize {
        match self {
            Self::Http1(_, buffers) => *buffers,
            Self::Http2(connection) => connection.buffers,
        }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self, Self::Http2(_))
    }

    /// Whether an idle connection can be reused. A closed HTTP/2 connection passes, since using it
    /// fails before anything is sent.
    pub fn is_usable(&self) -> bool {
        match self {
            Self::Http1(client, _) => client.is_usable(),
            Self::Http2(connection) => connection.accepts_requests(Instant::now()),
        }
    }

    /// Whether an idle connection should be discarded.
    pub fn is_closed(&self) -> bool {
        !self.is_usable() || matches!(self, Self::Http2(connection) if connection.is_closed())
    }
}

pub async fn send_http1(
    client: &mut http1::Http1Client,
    head: &mut Parts,
    host: &HeaderValue,
    body: ReplayBody,
    interim: http1::InterimSink<'_>,
) -> Result<Response<http1::IncomingBody>, FailedAttempt> {
    let is_safe_to_repeat = head.method.is_safe() && body.is_end_stream();
    join_cookies(&mut head.headers)?;
    let response = client
        .send(head, host, body, interim)
        .await
        .map_err(|error| {
            let retry = match is_safe_to_repeat && error.is_disconnect() {
                true => Retryability::SafeToRepeat,
                false => Retryability::Never,
            };
            FailedAttempt::new(error, retry)
        })?;
    // The client would take it for the gateway's own.
    if client.is_proxied() && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        let failure = UpstreamError::ParentStatus(response.status());
        return Err(FailedAttempt::new(failure, Retryability::Never));
    }
    Ok(response)
}

/// HTTP/2 may split the Cookie field; HTTP/1.1 may not (RFC 9113 §8.2.3).
fn join_cookies(headers: &mut HeaderMap) -> Result<(), http::Error> {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies = headers.get_all(COOKIE).iter();
        let crumbs: Vec<_> = cookies.map(HeaderValue::as_bytes).collect();
        headers.insert(COOKIE, HeaderValue::try_from(crumbs.join(&b"; "[..]))?);
    }
    Ok(())
}
