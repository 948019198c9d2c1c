//! Every reason to refuse a request, with the one mapping to status, code and message.
//!
//! The agent reads these messages, so they never hold a secret, an address behind the gateway or
//! text from an origin. Those details go to the operator's log.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

/// The rest of a sentence: lower case, no final stop.
pub type Why = Cow<'static, str>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    // The request is at fault.
    #[error("{0}")]
    BadRequest(Why),
    #[error("{0}")]
    AmbiguousPath(Why),
    #[error("the request line and headers are larger than 64 KiB")]
    HeadTooLarge,
    #[error("its headers did not arrive in time")]
    HeadTooSlow,
    #[error("{0}")]
    HostMismatch(Why),
    #[error(
        "it needs an upgrade to {0}, in which the gateway cannot judge what is sent. Use the \
        client's WebSocket mode, or have the operator list the host with `tunnel: true`"
    )]
    UnsupportedUpgrade(Why),

    #[error("{0}")]
    UnreadableBody(Why),
    #[error("{0}")]
    BodyTooLarge(Why),
    #[error("{0}")]
    Unauthenticated(Why),
    /// For a request to the gateway itself.
    #[error("{0}")]
    NotFound(Why),

    // The policy refuses.
    #[error("{why}")]
    NoRule {
        /// The first service that lists the host, if any does.
        service: Option<Arc<str>>,
        why: Why,
    },
    /// An upgrade to WebSocket on a path that rules allow for plain HTTP only.
    #[error("{why}")]
    HttpOnly { service: Arc<str>, why: Why },
    /// Wraps the refusal of a request that an agent preset marks as optional (`quiet`).
    #[error("{0}")]
    Quiet(Box<Refusal>),
    #[error("{}", message.as_deref().unwrap_or("a deny rule matches it"))]
    Denied {
        service: Arc<str>,
        rule: Arc<str>,
        message: Option<Arc<str>>,
    },
    #[error("this host is blocked for every sandbox")]
    Blocked,
    #[error("the host's address is not public, and its service's `upstream.networks` omits it")]
    PrivateAddress,

    #[error("{0}")]
    LeakDetected(Why),
    #[error("it cannot be proved that the push discards no commits, since the origin {0}")]
    UnprovablePush(Why),
    #[error("it waits for a person's approval, under the id {0}")]
    ApprovalPending(Arc<str>),
    #[error("{0}")]
    ApprovalRejected(Why),

    #[error("the secret `{0}` is missing: its variable or file gives the gateway no value")]
    SecretMissing(Arc<str>),
    #[error("{0}")]
    SecretUnset(Why),
    #[error("this sandbox was created without a value for the secret `{0}`")]
    SecretNotSupplied(Arc<str>),

    // A limit is reached.
    #[error("{why}")]
    RateLimited { why: Why, retry_after: Duration },
    #[error("{0}")]
    BudgetSpent(Why),
    #[error("{0}")]
    Suspended(Why),

    // The origin is at fault.
    #[error("{0}")]
    UpstreamFailed(Why),
    /// A failure that a retry would meet again.
    #[error("{0}")]
    UpstreamUnusable(Why),
    #[error("{0}")]
    UpstreamUntrusted(&'static str),
    #[error("{0}")]
    UpstreamTimeout(Why),

    // The gateway cannot serve just now.
    #[error("the secret `{0}` is not available to the gateway")]
    SecretUnavailable(Arc<str>),
    #[error("the lease of the secret `{0}`, with which it was opened, is ending")]
    LeaseEnded(Arc<str>),
    #[error("its boundary cannot be read, so it refuses everything")]
    BoundaryUnavailable,
    #[error("the decider `{0}`, which must agree to it, gave no answer")]
    DeciderUnavailable(Arc<str>),
    #[error("its store cannot be reached")]
    StoreUnavailable,
    #[error("its store has lost data, and it waits for the operator's `keystile store accept`")]
    StoreLost,
    #[error("the audit log cannot be written, and nothing leaves unrecorded")]
    AuditUnavailable,
    #[error("{0}")]
    Overloaded(Why),
}

/// The status and codes that identify a refusal to the client.
struct RefusalCodes {
    status: StatusCode,
    code: &'static str,
    /// The error type of RFC 9209 §2.3.
    proxy_error: &'static str,
}

impl Refusal {
    pub fn bad_request(why: &'static str) -> Self {
        Self::BadRequest(why.into())
    }

    #[rustfmt::skip]
    fn codes(&self) -> RefusalCodes {
        use StatusCode as S;
        let (status, code, proxy_error) = match self {
            Self::BadRequest(_) => (S::BAD_REQUEST, "bad_request", "http_request_error"),
            Self::AmbiguousPath(_) => (S::BAD_REQUEST, "ambiguous_path", "http_request_error"),
            Self::UnsupportedUpgrade(_) => (S::BAD_REQUEST, "unsupported_upgrade", "http_request_error"),
            Self::HeadTooLarge => (S::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large", "http_request_error"),
            Self::UnreadableBody(_) => (S::BAD_REQUEST, "unreadable_body", "http_request_error"),
            Self::BodyTooLarge(_) => (S::PAYLOAD_TOO_LARGE, "too_large", "http_request_error"),
            Self::Unauthenticated(_) => (S::PROXY_AUTHENTICATION_REQUIRED, "unauthenticated", "http_request_denied"),
            Self::NotFound(_) => (S::NOT_FOUND, "not_found", "http_request_error"),
            Self::HeadTooSlow => (S::REQUEST_TIMEOUT, "bad_request", "http_request_error"),
            Self::HostMismatch(_) => (S::MISDIRECTED_REQUEST, "host_mismatch", "http_request_error"),
            Self::NoRule { .. } => (S::FORBIDDEN, "no_rule", "http_request_denied"),
            Self::HttpOnly { .. } => (S::UPGRADE_REQUIRED, "http_only", "http_request_denied"),
            Self::Quiet(refusal) => return refusal.codes(),
            Self::SecretMissing(_) | Self::SecretUnset(_) | Self::SecretNotSupplied(_) => (S::FORBIDDEN, "secret_missing", "proxy_configuration_error"),
            Self::Denied { .. } => (S::FORBIDDEN, "denied", "http_request_denied"),
            Self::Blocked => (S::FORBIDDEN, "blocked", "http_request_denied"),
            Self::PrivateAddress => (S::FORBIDDEN, "private_address", "destination_ip_prohibited"),
            Self::LeakDetected(_) => (S::FORBIDDEN, "leak_detected", "http_request_denied"),
            Self::UnprovablePush(_) => (S::FORBIDDEN, "unprovable_push", "http_request_denied"),
            Self::ApprovalPending(_) => (S::FORBIDDEN, "approval_pending", "http_request_denied"),
            Self::ApprovalRejected(_) => (S::FORBIDDEN, "approval_rejected", "http_request_denied"),
            Self::RateLimited { .. } => (S::TOO_MANY_REQUESTS, "rate_limited", "http_request_denied"),
            Self::BudgetSpent(_) => (S::TOO_MANY_REQUESTS, "budget_spent", "http_request_denied"),
            Self::Suspended(_) => (S::FORBIDDEN, "sandbox_suspended", "http_request_denied"),
            Self::UpstreamFailed(_) | Self::UpstreamUnusable(_) => (S::BAD_GATEWAY, "upstream_failed", "destination_unavailable"),
            Self::UpstreamUntrusted(_) => (S::BAD_GATEWAY, "upstream_untrusted", "tls_certificate_error"),
            Self::UpstreamTimeout(_) => (S::GATEWAY_TIMEOUT, "upstream_timeout", "http_response_timeout"),
            Self::SecretUnavailable(_) => (S::SERVICE_UNAVAILABLE, "secret_unavailable", "proxy_internal_error"),
            Self::LeaseEnded(_) => (S::SERVICE_UNAVAILABLE, "lease_ended", "proxy_internal_error"),
            Self::StoreUnavailable | Self::StoreLost => (S::SERVICE_UNAVAILABLE, "store_unavailable", "proxy_internal_error"),
            Self::BoundaryUnavailable => (S::SERVICE_UNAVAILABLE, "boundary_unavailable", "proxy_configuration_error"),
            Self::DeciderUnavailable(_) => (S::SERVICE_UNAVAILABLE, "decider_unavailable", "proxy_internal_error"),
            Self::AuditUnavailable => (S::SERVICE_UNAVAILABLE, "audit_unavailable", "proxy_internal_error"),
            Self::Overloaded(_) => (S::SERVICE_UNAVAILABLE, "overloaded", "connection_limit_reached"),
        };
        RefusalCodes { status, code, proxy_error }
    }

    pub fn status(&self) -> StatusCode {
        self.codes().status
    }

    pub fn code(&self) -> &'static str {
        self.codes().code
    }

    pub fn proxy_error(&self) -> &'static str {
        self.codes().proxy_error
    }

    pub fn service(&self) -> Option<&str> {
        match self {
            Self::NoRule { service, .. } => service.as_deref(),
            Self::Denied { service, .. } | Self::HttpOnly { service, .. } => Some(service),
            Self::Quiet(refusal) => refusal.service(),
            _ => None,
        }
    }

    pub fn rule(&self) -> Option<&str> {
        match self {
            Self::Denied { rule, .. } => Some(rule),
            Self::Quiet(refusal) => refusal.rule(),
            _ => None,
        }
    }

    /// Whether well-behaved agents get this refusal routinely, so it is not counted against them.
    pub fn is_quiet(&self) -> bool {
        matches!(self, Self::Quiet(_) | Self::HttpOnly { .. })
    }

    /// Whether a retry is futile although the status may suggest one.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::UpstreamUnusable(_) | Self::UpstreamUntrusted(_))
            || matches!(self.code(), "budget_spent" | "secret_missing")
    }

    pub fn approval(&self) -> Option<&str> {
        match self {
            Self::ApprovalPending(id) => Some(id),
            _ => None,
        }
    }

    /// Says who refused, why, and whether a retry can help.
    pub fn message(&self) -> String {
        let (verb, advice) = match self {
            Self::RateLimited { .. } => {
                ("refused", "Wait for the time in Retry-After, then retry.")
            }
            Self::BudgetSpent(_) => (
                "refused",
                "Do not retry; stop, or ask the gateway's operator for more.",
            ),
            Self::ApprovalPending(_) => (
                "has not yet sent",
                "Send the identical request again in a while; it will go through once it is approved.",
            ),
            Self::UnprovablePush(_) => (
                "refused",
                "Fetch and push again; if that fails too, push to a new branch.",
            ),
            Self::HttpOnly { .. } => ("refused", "Send plain HTTP requests instead."),
            Self::SecretMissing(_) | Self::SecretNotSupplied(_) => (
                "refused",
                "Do not retry; tell the user, who can supply it and start again.",
            ),
            Self::SecretUnset(_) => (
                "refused",
                "Ask the user to run that outside the sandbox, and then retry.",
            ),
            Self::HeadTooSlow => ("refused", "Retrying may help."),
            Self::UpstreamUnusable(_) | Self::UpstreamUntrusted(_) => {
                ("could not complete", "Retrying will not help.")
            }
            _ if self.status().is_server_error() => {
                ("could not complete", "Retrying later may help.")
            }
            _ if self.status() == StatusCode::FORBIDDEN => (
                "refused",
                "Your API key is not the cause and retrying will not help; \
                 if you need this request, ask the gateway's operator.",
            ),
            _ => ("refused", "Retrying it unchanged will not help."),
        };
        let why = self.to_string();
        let why = why.trim_end_matches('.');
        format!("The Keystile egress gateway {verb} this request: {why}. {advice}")
    }
}
