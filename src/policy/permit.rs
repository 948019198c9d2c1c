//! The policy's verdicts other than a refusal. Only `policy` can make these.

use std::sync::Arc;

use super::{Auth, Credential, Service, ToolFilter};
use crate::common::Refusal;
use crate::common::limit::Limit;

/// The answer to a CONNECT.
#[derive(Debug)]
pub enum ConnectDecision {
    /// Intercept the connection, and judge each request inside.
    Inspect,
    Tunnel(Permit),
    /// Speak PostgreSQL, and judge the session by its database.
    Postgres,
    Refuse(Refusal),
}

#[derive(Debug)]
pub enum Decision {
    Permit(Permit),
    Ask(ApprovalRequired),
}

impl Decision {
    /// The terms on which the request goes out: at once, or after a person has approved it.
    pub fn permit(&self) -> &Permit {
        match self {
            Self::Permit(permit) => permit,
            Self::Ask(ask) => &ask.permit,
        }
    }
}

/// Proof that the policy lets one request or tunnel out.
#[derive(Debug)]
pub struct Permit {
    pub(super) service: Option<Arc<Service>>,
    pub(super) rule: Option<Arc<str>>,
    pub(super) auth: Auth,
    pub(super) asked: bool,
    pub(super) limits: Vec<Arc<Limit>>,
    pub(super) watched: bool,
    pub(super) tool_filter: Option<Arc<ToolFilter>>,
}

impl Permit {
    /// `None` for a host that only `unmatched` lets through.
    pub fn service(&self) -> Option<&Arc<Service>> {
        self.service.as_ref()
    }

    /// `None` for a host that only `unmatched` lets through, and for a tunnel.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.rule.as_ref()
    }

    pub fn is_observed(&self) -> bool {
        self.service.is_none() && !self.asked
    }

    /// Whether the rule requires approval.
    pub fn was_asked(&self) -> bool {
        self.asked
    }

    pub fn auth(&self) -> Auth {
        self.auth
    }

    /// The secret that the request is to carry, and where.
    pub fn credential(&self) -> Option<&Credential> {
        let credential = self.service()?.credential.as_ref();
        credential.filter(|_| self.auth == Auth::Inject)
    }

    /// The limits of the role, of the service, and of every rule that matches.
    pub fn limits(&self) -> &[Arc<Limit>] {
        &self.limits
    }

    /// The service's name, if an `after` condition names it. The sandbox must be marked before it
    /// sees any of the response.
    pub fn marks(&self) -> Option<&Arc<str>> {
        self.service().filter(|_| self.watched).map(|s| &s.name)
    }

    /// Present if the reply may hold a list of tools.
    pub fn tool_filter(&self) -> Option<&Arc<ToolFilter>> {
        self.tool_filter.as_ref()
    }
}

/// A request that may go out once a person approves it. Its permit can only be borrowed, so the
/// pipeline cannot treat it as allowed.
#[derive(Debug)]
pub struct ApprovalRequired {
    pub(super) permit: Permit,
    pub(super) message: Option<Arc<str>>,
    pub(super) plain: bool,
}

impl ApprovalRequired {
    /// `None` under `unmatched: ask`.
    pub fn service(&self) -> Option<&Arc<Service>> {
        self.permit.service()
    }

    /// `None` under `unmatched: ask`.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.permit.rule()
    }

    pub fn message(&self) -> Option<&Arc<str>> {
        self.message.as_ref()
    }

    /// False if the rule matches only possibly, as with another letter case or a mistyped value.
    pub fn is_plain(&self) -> bool {
        self.plain
    }
}
