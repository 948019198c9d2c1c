//! The policy's verdicts other than a refusal. Only `policy` can make these.

use std::sync::Arc;

use super::{Auth, Credential, Decider, Service, ToolFilter};
use crate::common::Refusal;
use crate::common::limit::Limit;
use crate::scan::leak;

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
    /// It has no rule, and goes out only because of `enforce: false`.
    pub(super) observed: bool,
    pub(super) limits: Vec<Arc<Limit>>,
    pub(super) deciders: Box<[Arc<Decider>]>,
    /// The permits of the sandbox's ancestors and of the boundaries, in that order.
    pub(super) outer: Box<[Self]>,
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

    /// Whether it goes out with no rule, by `unmatched: observe` or `enforce: false`.
    pub fn is_observed(&self) -> bool {
        self.observed || (self.service.is_none() && !self.asked)
    }

    /// The services of the ancestors and boundaries that also let it out.
    pub fn outer_services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.outer.iter().filter_map(Self::service)
    }

    /// The service whose `meter` counts the call. The outermost, so that a policy cannot escape a
    /// boundary's budget with another meter or none.
    pub fn metering_service(&self) -> Option<&Arc<Service>> {
        let has_meter = |service: &&Arc<Service>| service.meter.is_some();
        let is_boundary =
            |service: &&Arc<Service>| service.name.starts_with(super::BOUNDARY_PREFIX);
        let outer = || self.outer_services().filter(has_meter);
        (outer()
            .find(is_boundary)
            .or(self.service().filter(has_meter)))
        .or_else(|| outer().next())
    }

    /// The strictest leak guard of all the services that let it out.
    pub fn leak_guard(&self) -> Option<(&Service, leak::Mode)> {
        let services = self.service().into_iter().chain(self.outer_services());
        let guards = services.filter_map(|service| Some((&**service, service.leak_guard?)));
        guards.min_by_key(|(_, mode)| *mode != leak::Mode::Refuse)
    }

    /// Each must agree before the request goes out.
    pub fn deciders(&self) -> &[Arc<Decider>] {
        &self.deciders
    }

    pub(super) fn add_decider(&mut self, decider: &Arc<Decider>) {
        if !self.deciders.iter().any(|it| Arc::ptr_eq(it, decider)) {
            self.deciders = self.deciders.iter().chain([decider]).cloned().collect();
        }
    }

    /// Whether a request goes out in the same way under both.
    pub fn has_terms_of(&self, other: &Self) -> bool {
        fn same<T>(own: &[Arc<T>], other: &[Arc<T>]) -> bool {
            own.iter()
                .map(Arc::as_ptr)
                .eq(other.iter().map(Arc::as_ptr))
        }
        (&self.rule, self.auth, self.asked, self.observed)
            == (&other.rule, other.auth, other.asked, other.observed)
            && same(&self.limits, &other.limits)
            && same(&self.deciders, &other.deciders)
            && (self.outer.iter().zip(&other.outer)).all(|(own, other)| own.has_terms_of(other))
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

    /// The names of its services that an `after` condition names. The sandbox must be marked before
    /// it sees any of the response.
    pub fn marks(&self) -> impl Iterator<Item = &Arc<str>> {
        let watched = std::iter::once(self)
            .chain(&self.outer)
            .filter(|it| it.watched);
        watched.filter_map(|permit| Some(&permit.service()?.name))
    }

    pub fn sets_marks(&self) -> bool {
        self.marks().next().is_some()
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
    pub(super) outer_rules: Vec<String>,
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

    /// The name and pattern of each ancestor's or boundary's rule that asks.
    pub fn outer_rules(&self) -> &[String] {
        &self.outer_rules
    }

    pub fn leak_guard(&self) -> Option<(&Service, leak::Mode)> {
        self.permit.leak_guard()
    }

    pub fn message(&self) -> Option<&Arc<str>> {
        self.message.as_ref()
    }

    /// False if the rule matches only possibly, as with another letter case or a mistyped value.
    pub fn is_plain(&self) -> bool {
        self.plain
    }
}
