//! The outcome of a request, either under the model of the rules or from the real decision code.

use std::sync::Arc;

use http::{HeaderMap, Method};

use super::model::{Case, Hit};
use crate::common::limit::Limit;
use crate::common::target::{Origin, Target};
use crate::policy::decide::View;
use crate::policy::{Admission, Auth, Decision, Kind, Permit, Service};
use crate::protocols::Body;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    Deny,
    Ask,
    Allow,
    Tunnel,
}

#[derive(Clone)]
pub struct Outcome {
    pub level: Level,
    pub rule: Option<Arc<str>>,
    pub service: Option<Arc<Service>>,
    pub auth: Auth,
    pub limits: Vec<Arc<Limit>>,
}

impl Outcome {
    pub fn denied(rule: Option<Arc<str>>) -> Self {
        Self {
            level: Level::Deny,
            rule,
            service: None,
            auth: Auth::None,
            limits: Vec::new(),
        }
    }

    /// For a request with no headers and no body. `None` is a role that the policy does not have.
    pub fn real(view: Option<View>, origin: &Origin, method: &Method, url: &str) -> Self {
        let Some(view) = view else {
            return Self::denied(None);
        };
        if let Ok(Admission::Tunnel(permit)) = view.admit(&origin.host, origin.port) {
            return Self::of(Level::Tunnel, permit);
        }
        let headers = HeaderMap::new();
        let body = Body::new(&headers, &[], 0);
        let target = Target::from_url(method.as_str(), url, &headers);
        match target.and_then(|target| view.decide(&target, &headers, Some(&body), None)) {
            Ok(Decision::Permit(permit)) => Self::of(Level::Allow, permit),
            Ok(Decision::Ask(question)) => Self::of(Level::Ask, question.permit),
            Err(refusal) => Self::denied(refusal.rule().map(Arc::from)),
        }
    }

    /// The outcome if exactly the unknowns in `truths` hold. It mirrors `RunningVerdict::add`.
    pub fn modelled(view: View, case: &Case, hits: &[Hit], truths: &[&str]) -> Self {
        Self::modelled_within(view, case, hits, truths, None)
    }

    /// The same, if only the service at this index may grant it.
    pub fn modelled_within(
        view: View,
        case: &Case,
        hits: &[Hit],
        truths: &[&str],
        service: Option<usize>,
    ) -> Self {
        let fits = |hit: &&Hit| service.is_none_or(|index| hit.line.rule.service.index == index);
        let of_kind =
            |kind| (hits.iter()).filter(move |hit| hit.line.kind() == kind && hit.holds(truths));
        if let Some(hit) = of_kind(Some(Kind::Deny)).next() {
            return Self::denied(Some(hit.line.rule.name.clone()));
        }
        let mut allows = of_kind(Some(Kind::Allow)).filter(fits);
        let (level, hit) = match of_kind(Some(Kind::Ask)).next() {
            Some(ask) => {
                let owner = ask.line.rule.service.index;
                let is_granted = ask.grants(case.websocket, truths)
                    || allows.any(|allow| allow.line.rule.service.index == owner);
                (Level::Ask, is_granted.then_some(ask).filter(fits))
            }
            None => (Level::Allow, allows.next()),
        };
        let Some(rule) = hit.map(|hit| hit.line.rule) else {
            return Self::denied(None);
        };
        let mut outcome = Self::of(level, view.permit_for(Some(&rule.service)));
        outcome.rule = Some(rule.name.clone());
        outcome.auth = match rule.effect.grant().map_or(Auth::None, |grant| grant.auth) {
            Auth::Inject if matches!(case.method.as_str(), "TRACE" | "TRACK") => Auth::None,
            auth => auth,
        };
        let limits = of_kind(None).flat_map(|hit| hit.line.limits);
        outcome.limits.extend(limits.cloned());
        outcome
    }

    fn of(level: Level, permit: Permit) -> Self {
        Self {
            level,
            rule: permit.rule,
            service: permit.service,
            auth: permit.auth,
            limits: permit.limits,
        }
    }

    pub fn verdict(&self) -> &'static str {
        match self.level {
            Level::Deny => "deny",
            Level::Ask => "ask",
            Level::Allow if self.service.is_none() => "observe",
            Level::Allow => "allow",
            Level::Tunnel => "tunnel",
        }
    }

    pub fn secret(&self) -> Option<&Arc<str>> {
        let credential = self.service.as_ref()?.credential.as_ref()?;
        (self.auth == Auth::Inject).then_some(&credential.secret)
    }
}
