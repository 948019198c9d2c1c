//! Why a request to an origin failed, and whether it can be retried.

use std::error::Error;

use super::replay_body::Replay;
use crate::common::body::BoxError;
use crate::common::refusal::Refusal;
use crate::net::http1;

/// The detailed error, for the operator. The client sees only the [`Refusal`] made from it.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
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
    Http1(#[from] http1::Error),
    #[error("{0}")]
    Http2(#[from] h2::Error),
    #[error("the body to be sent failed: {0}")]
    Body(#[source] BoxError),
    #[error("the origin would not begin it, and it could not be sent once more")]
    NotBegun,
    #[error("the request cannot be put on the wire: {0}")]
    Request(#[from] http::Error),
}

impl From<&Failure> for Refusal {
    fn from(failure: &Failure) -> Self {
        let failed = |why: &'static str| Self::UpstreamFailed(why.into());
        // If the request body failed with a refusal, that refusal is the cause.
        let broke = |error: &dyn Error| {
            let cause = error
                .source()
                .and_then(|cause| cause.downcast_ref())
                .cloned();
            cause.unwrap_or_else(|| failed("the origin broke off or sent no valid reply"))
        };
        match failure {
            Failure::Private(_) | Failure::OwnListener(_) => Self::PrivateAddress,
            Failure::Untrusted(_) => Self::UpstreamUntrusted,
            Failure::ConnectTimeout => Self::UpstreamTimeout(
                "the origin was not found or did not accept a connection in time".into(),
            ),
            Failure::Resolve(_) => failed("the host's name did not resolve"),
            Failure::Connect(_) | Failure::Parent(_) => failed("the origin could not be reached"),
            Failure::Tls(_) => failed("the TLS handshake with the origin failed"),
            Failure::Http1(error) => broke(error),
            Failure::Http2(_) | Failure::Body(_) => broke(failure),
            Failure::NotBegun => {
                failed("the origin would not begin it, so it is safe to send again")
            }
            Failure::Request(_) => Self::BadRequest("its target is not a valid URL".into()),
        }
    }
}

/// An attempt to send a request that got no response.
pub struct Unanswered {
    pub failure: Failure,
    pub retry: Retry,
}

/// Whether the request may be retried on another connection, and why.
pub enum Retry {
    /// The origin may have acted on it.
    Never,
    /// The connection broke, and the request has a safe method and no body.
    BareRead,
    /// None of it was written.
    Unsent(Replay),
    /// The origin said that it did not process the request. Holds the body, unless that was too
    /// large to buffer.
    Refused(Option<Replay>),
}

impl Unanswered {
    pub fn new(failure: impl Into<Failure>, retry: Retry) -> Self {
        Self {
            failure: failure.into(),
            retry,
        }
    }
}

impl From<http::Error> for Unanswered {
    fn from(error: http::Error) -> Self {
        Self::new(error, Retry::Never)
    }
}
