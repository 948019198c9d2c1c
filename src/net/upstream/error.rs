//! Why a request to an origin failed, and whether it can be retried.

use std::error::Error;

use http::StatusCode;

use super::replay_body::ReplayBody;
use super::tls_failure;
use crate::common::{BoxError, Refusal, Why};
use crate::net::connector::ConnectorError;
use crate::net::http1::{self, Http1Error};

/// The detailed error, for the operator. The client sees only the [`Refusal`] made from it.
#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("cannot resolve the name: {0}")]
    Resolve(String),
    #[error("cannot resolve the name: {0}")]
    NoAddress(String),
    #[error("{0} is not a public address; list its network in `upstream.networks` to allow it")]
    Private(std::net::IpAddr),
    #[error("{0} is one of the gateway's own listeners")]
    OwnListener(std::net::SocketAddr),
    #[error("cannot connect: {0}")]
    Connect(std::io::Error),
    #[error("no address or no connection within the connect timeout")]
    ConnectTimeout,
    #[error("{0}: {advice}", advice = tls_failure::of_certificate(.0))]
    Untrusted(rustls::CertificateError),
    #[error("TLS failed: {0}")]
    Handshake(rustls::Error),
    #[error("the parent proxy answered {0}")]
    ParentStatus(StatusCode),
    #[error("the parent proxy {0}")]
    Parent(String),
    #[error("the connector `{0}` {1}")]
    Connector(std::sync::Arc<str>, ConnectorError),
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
        if let Some(why) = failure.permanent_cause() {
            return Self::UpstreamUnusable(why);
        }
        match failure {
            UpstreamError::Private(_) | UpstreamError::OwnListener(_) => Self::PrivateAddress,
            UpstreamError::Untrusted(error) => {
                Self::UpstreamUntrusted(tls_failure::of_certificate(error))
            }
            UpstreamError::ConnectTimeout => Self::UpstreamTimeout(
                "the origin was not found or did not accept a connection in time".into(),
            ),
            UpstreamError::Resolve(_) | UpstreamError::NoAddress(_) => {
                failed("the host's name did not resolve")
            }
            UpstreamError::Connect(_)
            | UpstreamError::Parent(_)
            | UpstreamError::ParentStatus(_) => failed("the origin could not be reached"),
            UpstreamError::Tls(_) | UpstreamError::Handshake(_) => {
                failed("the TLS handshake with the origin failed")
            }
            UpstreamError::Connector(..) => Self::UpstreamFailed(failure.to_string().into()),
            UpstreamError::Http1(error) => broke(error),
            UpstreamError::Http2(_) | UpstreamError::Body(_) => broke(failure),
            UpstreamError::Unprocessed => {
                failed("the origin would not begin it, so it is safe to send again")
            }
            UpstreamError::Request(_) => Self::BadRequest("its target is not a valid URL".into()),
        }
    }
}

impl UpstreamError {
    /// The cause and the way round it, if a retry would fail in the same way.
    fn permanent_cause(&self) -> Option<Why> {
        let io = match self {
            Self::Http1(Http1Error::Io(error)) => Some(error),
            Self::Http2(error) => error.get_io(),
            _ => None,
        };
        let why = match self {
            _ if io.is_some_and(tls_failure::is_client_certificate_alert) => {
                tls_failure::CLIENT_CERTIFICATE
            }
            Self::Handshake(error) => tls_failure::of_handshake(error)?,
            Self::Connector(_, ConnectorError::NotAllowed) => return Some(self.to_string().into()),
            Self::NoAddress(_) => {
                "the host's name did not resolve: DNS has no address for it. Correct the name, or \
                 have the operator set the service's `upstream.address`"
            }
            Self::ParentStatus(StatusCode::PROXY_AUTHENTICATION_REQUIRED) => {
                "the parent proxy refused the gateway's login, which the operator must correct"
            }
            Self::ParentStatus(StatusCode::FORBIDDEN | StatusCode::METHOD_NOT_ALLOWED) => {
                "the parent proxy does not allow CONNECT to this host and port; the operator can \
                 allow it there, or name the host in `--parent-proxy-except`"
            }
            Self::Http1(Http1Error::TooLarge) => "the origin's headers are larger than 128 KiB",
            Self::Http1(Http1Error::Malformed(why)) => {
                return Some(
                    format!(
                        "the origin's reply is not valid HTTP ({why}); if the port speaks another \
                     protocol, the operator can list it with `tunnel: true`"
                    )
                    .into(),
                );
            }
            Self::Http2(error)
                if error.is_library() && error.reason() == Some(h2::Reason::PROTOCOL_ERROR) =>
            {
                "the origin's reply is not valid HTTP/2"
            }
            _ => return None,
        };
        Some(why.into())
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
