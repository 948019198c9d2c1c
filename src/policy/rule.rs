//! One entry of `allow` or `deny`.

use std::sync::Arc;

use http::Method;

use super::facts::Facts;
use super::{Auth, Fields, RequestPattern, Service};

/// On which side doubt falls when origins could read a request in several ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    /// Every reading must match: `allow` and `unless`.
    Surely,
    /// One reading is enough: `deny`.
    Possibly,
}

#[derive(Debug)]
pub struct Rule {
    pub name: Arc<str>,
    pub service: Arc<Service>,
    pub place: Place,
    pub request: RequestPattern,
    pub fields: Fields,
    pub effect: Effect,
}

/// Where a rule is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Line(u32),
    Preset(&'static str),
}

#[derive(Debug)]
pub enum Effect {
    Allow {
        auth: Auth,
        also_websocket: bool,
    },
    Deny {
        message: Option<Arc<str>>,
        only_websocket: bool,
        /// Any one of these excuses a request.
        unless: Vec<Excuse>,
    },
}

#[derive(Debug)]
pub struct Excuse {
    pub request: Option<RequestPattern>,
    pub fields: Fields,
}

impl Rule {
    /// The `${name}`s that it uses. Names may repeat.
    pub fn params(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.request.params().chain(self.fields.params()).collect();
        if let Effect::Deny { unless, .. } = &self.effect {
            for excuse in unless {
                names.extend(excuse.request.iter().flat_map(RequestPattern::params));
                names.extend(excuse.fields.params());
            }
        }
        names
    }

    pub(super) fn matches(&self, method: &Method, facts: &Facts) -> bool {
        let matches = |request: &RequestPattern| {
            request.matches_method(method)
                && request.matches_path(facts, self.service.literal_slash)
        };
        if !matches(&self.request) || !self.fields.matches(facts) {
            return false;
        }
        let websocket = facts.target.is_websocket();
        match &self.effect {
            Effect::Allow { also_websocket, .. } => *also_websocket || !websocket,
            Effect::Deny {
                only_websocket,
                unless,
                ..
            } => {
                let excuses = |excuse: &Excuse| {
                    excuse.request.as_ref().is_none_or(matches) && excuse.fields.matches(facts)
                };
                (websocket || !only_websocket) && !unless.iter().any(excuses)
            }
        }
    }
}
