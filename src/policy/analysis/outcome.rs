//! The outcome of a request, either under the model of the rules or from the real decision code.

use std::sync::Arc;

use http::{HeaderMap, Method};

use super::model::{RequestClass, RuleMatch};
use crate::common::limit::Limit;
use crate::common::{Origin, Target};
use crate::policy::decide::CallerPolicy;
use crate::policy::{Auth, ConnectDecision, Decider, Decision, Permit, RuleKind, Service};
use crate::protocols::BufferedBody;
use crate::protocols::postgres::DatabaseTarget;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum AccessLevel {
    Deny,
    Ask,
    Allow,
    Tunnel,
}

#[derive(Clone)]
pub struct PolicyOutcome {
    pub level: AccessLevel,
    pub rule: Option<Arc<str>>,
    pub service: Option<Arc<Service>>,
    pub auth: Auth,
    pub limits: Vec<Arc<Limit>>,
    pub deciders: Vec<Arc<Decider>>,
    /// It goes out with no rule.
    pub is_observed: bool,
}

impl PolicyOutcome {
    pub fn denied(rule: Option<Arc<str>>) -> Self {
        Self {
            level: AccessLevel::Deny,
            rule,
            service: None,
            auth: Auth::None,
            limits: Vec::new(),
            deciders: Vec::new(),
            is_observed: false,
        }
    }

    /// For a request with no headers and no body. `None` is a role that the policy does not have.
    pub fn real(view: Option<CallerPolicy>, origin: &Origin, method: &Method, url: &str) -> Self {
        let Some(view) = view else {
            return Self::denied(None);
        };
        if let Ok(ConnectDecision::Tunnel(permit)) = view.admit(&origin.host, origin.port) {
            return Self::of(AccessLevel::Tunnel, permit);
        }
        let headers = HeaderMap::new();
        let body = BufferedBody::new(&headers, &[], 0);
        let target = Target::from_url(method.as_str(), url, &headers);
        match target.and_then(|target| view.decide(&target, &headers, Some(&body), &[])) {
            Ok(Decision::Permit(permit)) => Self::of(AccessLevel::Allow, permit),
            Ok(Decision::Ask(ask)) => Self::of(AccessLevel::Ask, ask.permit),
            Err(refusal) => Self::denied(refusal.rule().map(Arc::from)),
        }
    }

    pub fn of_database(view: Option<CallerPolicy>, target: &DatabaseTarget) -> Self {
        match view.map(|view| view.decide_database(target)) {
            Some(Ok(permit)) => Self::of(AccessLevel::Allow, permit),
            _ => Self::denied(None),
        }
    }

    /// The outcome if exactly the unknowns in `truths` hold, and only `service`, if given, may grant
    /// it. It mirrors `RunningVerdict::add`.
    pub fn of_request_class(
        view: CallerPolicy,
        case: &RequestClass,
        hits: &[RuleMatch],
        truths: &[&str],
        service: Option<usize>,
    ) -> Self {
        let fits =
            |hit: &&RuleMatch| service.is_none_or(|index| hit.model.rule.service.index == index);
        let of_kind =
            |kind| (hits.iter()).filter(move |hit| hit.model.kind() == kind && hit.holds(truths));
        if let Some(hit) = of_kind(Some(RuleKind::Deny)).next() {
            return Self::denied(Some(hit.model.rule.name.clone()));
        }
        let mut allows = of_kind(Some(RuleKind::Allow)).filter(fits);
        let (level, hit) = match of_kind(Some(RuleKind::Ask)).next() {
            Some(ask) => {
                let owner = ask.model.rule.service.index;
                let is_granted = ask.grants(case.websocket, truths)
                    || allows.any(|allow| allow.model.rule.service.index == owner);
                (AccessLevel::Ask, is_granted.then_some(ask).filter(fits))
            }
            None => (AccessLevel::Allow, allows.next()),
        };
        let Some(rule) = hit.map(|hit| hit.model.rule) else {
            return Self::denied(None);
        };
        let mut outcome = Self::of(level, view.permit_for(Some(&rule.service)));
        outcome.rule = Some(rule.name.clone());
        outcome.auth = match rule.effect.grant().map_or(Auth::None, |grant| grant.auth) {
            Auth::Inject if matches!(case.method.as_str(), "TRACE" | "TRACK") => Auth::None,
            auth => auth,
        };
        for terms in of_kind(None).filter_map(|hit| hit.model.terms) {
            outcome.limits.extend_from_slice(&terms.limits);
            outcome.deciders.extend(terms.decider.clone());
        }
        outcome
    }

    pub fn of(level: AccessLevel, permit: Permit) -> Self {
        Self {
            is_observed: permit.is_observed(),
            deciders: permit.deciders.into(),
            level,
            rule: permit.rule,
            service: permit.service,
            auth: permit.auth,
            limits: permit.limits,
        }
    }

    pub fn verdict(&self) -> &'static str {
        match self.level {
            AccessLevel::Deny => "deny",
            AccessLevel::Ask => "ask",
            AccessLevel::Allow if self.is_observed => "observe",
            AccessLevel::Allow => "allow",
            AccessLevel::Tunnel => "tunnel",
        }
    }

    pub fn secret(&self) -> Option<&Arc<str>> {
        let credential = self.service.as_ref()?.credential.as_ref()?;
        (self.auth == Auth::Inject).then_some(&credential.label)
    }
}
