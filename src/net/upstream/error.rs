//! Why a request to an origin failed, and whether it can be retried.

use std::error::Error;

use super::replay_body::ReplayBody;
use crate::common::{BoxError, Refusal};
use crate::net::http1;

/// The detailed error, for the operator. The client sees only the [`Refusal`] made from it.
#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("cannot resolve the name: {0}")]
    Resolve(String),
    #[error("{0} is not a public address; list its network in `upstream.networks` to allow it")]
    Private(std::net::IpAddr),
    #[error("{0} is one of the gateway's own listeners")]
    OwnListener(std::net::SocketAddr),
    #[error("cannot connect: {0}")]
    Connect(std::io::Error),
    #[error("no address or no connection within the connect timeout")]
    ConnectTimeout,
    #[error("{0}; if the origin has a private CA, name it in `ca_file`")]
    Untrusted(rustls::Error),
    #[error("the parent proxy {0}")]
    Parent(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("{0}")]
    Http1(#[from] http1::Http1Error),
    #[error("{0}")]
    Http2(#[from] h2::Error),
    #[error("the body to be sent failed: {0}")]
    Body(#[source] BoxError),
    #[error("the origin would not begin it, and it could not be sent once more")]
    Unprocessed,
    #[error("the request cannot be put on the wire: {0}")]
    Request(#[from] http::Error),
}

impl From<&UpstreamError> for Refusal {
    fn from(failure: &UpstreamError) -> Self {
        let failed = |why: &'static str| Self::UpstreamFailed(why.into());
        // If the request body failed with a refusal, that refusal is the cause.
        let broke = |error: &dyn Error| {
            let cause = error.source().and_then(|it| it.downcast_ref()).cloned();
            cause.unwrap_or_else(|| failed("the origin broke off or sent no valid reply"))
        };
        match failure {
            UpstreamError::Private(_) | UpstreamError::OwnListener(_) => Self::PrivateAddress,
            UpstreamError::Untrusted(_) => Self::UpstreamUntrusted,
            UpstreamError::ConnectTimeout => Self::UpstreamTimeout(
                "the origin was not found or did not accept a connection in time".into(),
            ),
            UpstreamError::Resolve(_) => failed("the host's name did not resolve"),
            UpstreamError::Connect(_) | UpstreamError::Parent(_) => {
                failed("the origin could not be reached")
            }
            UpstreamError::Tls(_) => failed("the TLS handshake with the origin failed"),
            UpstreamError::Http1(error) => broke(error),
            UpstreamError::Http2(_) | UpstreamError::Body(_) => broke(failure),
            UpstreamError::Unprocessed => {
                failed("the origin would not begin it, so it is safe to send again")
            }
            UpstreamError::Request(_) => Self::BadRequest("its target is not a valid URL".into()),
        }
    }
}

/// An attempt to send a request that got no response.
pub struct FailedAttempt {
    pub failure: UpstreamError,
    pub retry: Retryability,
}

/// Whether the request may be retried on another connection, and why.
pub enum Retryability {
    /// The origin may have acted on it.
    Never,
    /// The connection broke, and the request has a safe method and no body.
    SafeToRepeat,
    /// None of it was written.
    Unsent(ReplayBody),
    /// The origin said that it did not process the request. Holds the body, unless that was too
    /// large to buffer.
    Refused(Option<ReplayBody>),
}

impl FailedAttempt {
    pub fn new(failure: impl Into<UpstreamError>, retry: Retryability) -> Self {
        let failure = failure.into();
        Self { failure, retry }
    }
}

impl From<http::Error> for FailedAttempt {
    fn from(error: http::Error) -> Self {
        Self::new(error, Retryability::Never)
    }
}
