//! One entry of `allow`, `ask` or `deny`.

mod conditions;

use std::sync::Arc;

use http::Method;

pub use conditions::RuleConditions;

use super::Decider;
use super::request::{RequestFacts, RequestPattern};
use super::service::{Auth, Service};
use crate::common::limit::Limit;
use crate::protocols::BodyCondition;
use crate::protocols::matching::MatchMode;

#[derive(Debug)]
pub struct Rule {
    pub name: Arc<str>,
    pub service: Arc<Service>,
    pub location: RuleLocation,
    pub request: RequestPattern,
    pub conditions: RuleConditions,
    /// Any one of these exempts a request from `ask` or `deny`.
    pub unless: Vec<Exception>,
    pub message: Option<Arc<str>>,
    pub effect: Effect,
    pub terms: Option<Box<RuleTerms>>,
    /// For an `ask` rule: the same rule compiled as an `allow`, so without its doubtful matches.
    pub as_allow: Option<Box<Rule>>,
}

/// What a rule demands of every request that it matches, whichever rule allows that.
#[derive(Debug)]
pub struct RuleTerms {
    /// The same rule compiled as a `deny`, so that no spelling of a request escapes these terms
    /// through a broader `allow`.
    pub when: Rule,
    pub limits: Vec<Arc<Limit>>,
    pub decider: Option<Arc<Decider>>,
}

/// Where a rule is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleLocation {
    Line(u32),
    Preset(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleKind {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug)]
pub enum Effect {
    Allow(RuleGrant),
    Ask(RuleGrant),
    Deny { only_websocket: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct RuleGrant {
    pub auth: Auth,
    pub also_websocket: bool,
}

#[derive(Debug)]
pub struct Exception {
    pub request: Option<RequestPattern>,
    pub conditions: RuleConditions,
}

impl RuleKind {
    pub fn mode(self) -> MatchMode {
        match self {
            Self::Allow => MatchMode::EveryReading,
            Self::Ask | Self::Deny => MatchMode::AnyReading,
        }
    }
}

impl Effect {
    pub fn kind(&self) -> RuleKind {
        match self {
            Self::Allow(_) => RuleKind::Allow,
            Self::Ask(_) => RuleKind::Ask,
            Self::Deny { .. } => RuleKind::Deny,
        }
    }

    pub fn grant(&self) -> Option<&RuleGrant> {
        match self {
            Self::Allow(grant) | Self::Ask(grant) => Some(grant),
            Self::Deny { .. } => None,
        }
    }
}

impl Rule {
    /// The `${name}`s that it uses. Names may repeat.
    pub fn params(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.request.params().collect();
        names.extend(self.conditions.params());
        for exception in &self.unless {
            names.extend(exception.request.iter().flat_map(RequestPattern::params));
            names.extend(exception.conditions.params());
        }
        names
    }

    /// Its own conditions, and those of each entry of `unless`.
    pub fn all_conditions(&self) -> impl Iterator<Item = &RuleConditions> {
        std::iter::once(&self.conditions).chain(self.unless.iter().map(|e| &e.conditions))
    }

    pub fn body_conditions(&self) -> impl Iterator<Item = &BodyCondition> {
        self.all_conditions().filter_map(RuleConditions::body)
    }

    pub fn decider(&self) -> Option<&Arc<Decider>> {
        self.terms.as_ref()?.decider.as_ref()
    }

    pub fn reads_body(&self) -> bool {
        self.body_conditions().next().is_some()
    }

    /// For a request whose body no rule has to read.
    pub(super) fn matches(&self, method: &Method, facts: &RequestFacts) -> bool {
        self.matches_head(method, facts) && self.matching_exceptions(method, facts).next().is_none()
    }

    /// Whether the request head matches the rule's own conditions, ignoring `unless`.
    pub(super) fn matches_head(&self, method: &Method, facts: &RequestFacts) -> bool {
        let fits = match self.effect {
            Effect::Allow(_) => true,
            // `ask` also grants, so it matches no method that an `allow` would not.
            Effect::Ask(_) => self.request.grants_method(method),
            Effect::Deny { only_websocket } => !only_websocket || facts.target.is_websocket(),
        };
        fits && self.is_for(&self.request, method, facts) && self.conditions.matches(facts)
    }

    /// The entries of `unless` that match the request head.
    pub(super) fn matching_exceptions(
        &self,
        method: &Method,
        facts: &RequestFacts,
    ) -> impl Iterator<Item = &Exception> {
        self.unless.iter().filter(move |exception| {
            (exception.request.as_ref()).is_none_or(|request| self.is_for(request, method, facts))
                && exception.conditions.matches(facts)
        })
    }

    fn is_for(&self, request: &RequestPattern, method: &Method, facts: &RequestFacts) -> bool {
        request.matches_method(method) && request.matches_path(facts, self.service.literal_slash)
    }
}
