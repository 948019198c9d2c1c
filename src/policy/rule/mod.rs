//! One entry of `allow`, `ask` or `deny`.

mod conditions;

use std::sync::Arc;

use http::Method;

pub use conditions::Fields;

use super::request::{Facts, RequestPattern};
use super::service::{Auth, Service};
use crate::common::limit::Limit;
use crate::protocols::BodyCondition;
use crate::protocols::matching::Match;

#[derive(Debug)]
pub struct Rule {
    pub name: Arc<str>,
    pub service: Arc<Service>,
    pub place: Place,
    pub request: RequestPattern,
    pub fields: Fields,
    /// Any one of these exempts a request from `ask` or `deny`.
    pub unless: Vec<Excuse>,
    pub message: Option<Arc<str>>,
    pub effect: Effect,
    pub limited: Option<Box<Limited>>,
    /// For an `ask` rule: the same rule compiled as an `allow`, so without its doubtful matches.
    pub plain: Option<Box<Rule>>,
}

#[derive(Debug)]
pub struct Limited {
    /// The same rule compiled as a `deny`, so that no spelling of a request escapes its limits
    /// through a broader `allow`.
    pub when: Rule,
    pub limits: Vec<Arc<Limit>>,
}

/// Where a rule is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Line(u32),
    Preset(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug)]
pub enum Effect {
    Allow(Grant),
    Ask(Grant),
    Deny { only_websocket: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub auth: Auth,
    pub also_websocket: bool,
}

#[derive(Debug)]
pub struct Excuse {
    pub request: Option<RequestPattern>,
    pub fields: Fields,
}

impl Kind {
    pub fn mode(self) -> Match {
        match self {
            Self::Allow => Match::Surely,
            Self::Ask | Self::Deny => Match::Possibly,
        }
    }
}

impl Effect {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Allow(_) => Kind::Allow,
            Self::Ask(_) => Kind::Ask,
            Self::Deny { .. } => Kind::Deny,
        }
    }

    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Allow(grant) | Self::Ask(grant) => Some(grant),
            Self::Deny { .. } => None,
        }
    }
}

impl Rule {
    /// The `${name}`s that it uses. Names may repeat.
    pub fn params(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.request.params().chain(self.fields.params()).collect();
        for excuse in &self.unless {
            names.extend(excuse.request.iter().flat_map(RequestPattern::params));
            names.extend(excuse.fields.params());
        }
        names
    }

    /// Its own conditions, and those of each entry of `unless`.
    pub fn all_fields(&self) -> impl Iterator<Item = &Fields> {
        std::iter::once(&self.fields).chain(self.unless.iter().map(|excuse| &excuse.fields))
    }

    pub fn contents(&self) -> impl Iterator<Item = &BodyCondition> {
        self.all_fields().filter_map(Fields::body)
    }

    pub fn reads_body(&self) -> bool {
        self.contents().next().is_some()
    }

    /// For a request whose body no rule has to read.
    pub(super) fn matches(&self, method: &Method, facts: &Facts) -> bool {
        self.covers(method, facts) && self.excuses(method, facts).next().is_none()
    }

    /// Whether the request head matches the rule's own conditions, ignoring `unless`.
    pub(super) fn covers(&self, method: &Method, facts: &Facts) -> bool {
        let fits = match self.effect {
            Effect::Allow(_) => true,
            // `ask` also grants, so it matches no method that an `allow` would not.
            Effect::Ask(_) => self.request.grants_method(method),
            Effect::Deny { only_websocket } => !only_websocket || facts.target.is_websocket(),
        };
        fits && self.is_for(&self.request, method, facts) && self.fields.matches(facts)
    }

    /// The entries of `unless` that match the request head.
    pub(super) fn excuses(&self, method: &Method, facts: &Facts) -> impl Iterator<Item = &Excuse> {
        self.unless
            .iter()
            .filter(move |Excuse { request, fields }| {
                (request.as_ref()).is_none_or(|request| self.is_for(request, method, facts))
                    && fields.matches(facts)
            })
    }

    fn is_for(&self, request: &RequestPattern, method: &Method, facts: &Facts) -> bool {
        request.matches_method(method) && request.matches_path(facts, self.service.literal_slash)
    }
}
