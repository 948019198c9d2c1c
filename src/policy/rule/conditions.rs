//! A rule's conditions beside its method and path, and the matching of those on query and headers.
//!
//! Origins disagree on which of two values counts, on whether `;` separates parameters and on which
//! names are equal. So `allow` must match in every such reading, and `ask` and `deny` in any.

use std::sync::Arc;

use http::HeaderName;
use http::header::CONNECTION;

use crate::common::Params;
use crate::common::headers::has_token;
use crate::policy::request::RequestFacts;
use crate::policy::request::spelling::{form_decode, is_header_like, parameters_like, split_pair};
use crate::protocols::BodyCondition;
use crate::protocols::matching::{MatchMode, ValuePattern, percent_decode};

#[derive(Debug, Default)]
pub struct RuleConditions {
    pub query: Vec<(String, ValuePattern)>,
    pub headers: Vec<(HeaderName, ValuePattern)>,
    /// Services, of which the sandbox must have used one.
    pub after: Box<[Arc<str>]>,
    pub body: Option<Box<BodyCondition>>,
}

impl RuleConditions {
    pub fn body(&self) -> Option<&BodyCondition> {
        self.body.as_deref()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_head_conditions() && self.body.is_none()
    }

    pub fn has_head_conditions(&self) -> bool {
        !(self.query.is_empty() && self.headers.is_empty() && self.after.is_empty())
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &str> {
        let query = self.query.iter().map(|(_, value)| value);
        let headers = self.headers.iter().map(|(_, value)| value);
        let body = self.body.iter().flat_map(|body| body.patterns());
        (query.chain(headers).chain(body)).flat_map(ValuePattern::params)
    }

    /// Ignores the condition on the body.
    pub(in crate::policy) fn matches(&self, facts: &RequestFacts) -> bool {
        let params = facts.caller.params;
        let query = || facts.target.query().unwrap_or_default();
        let marked = |service| facts.caller.marks.contains(service);
        (self.after.is_empty() || self.after.iter().any(marked))
            && (self.query.iter()).all(|(name, value)| query_matches(name, value, query(), params))
            && (self.headers.iter()).all(|(name, value)| header_matches(name, value, facts))
    }
}

fn query_matches(name: &str, pattern: &ValuePattern, query: &str, params: &Params) -> bool {
    let mut values = parameters_like(name, query);
    let matches = |value: &str| pattern.matches_decoded(value, params);
    match pattern.mode() {
        MatchMode::EveryReading => {
            let is_named = |pair: &str| form_decode(split_pair(pair).0) == name;
            query.split('&').any(is_named) && values.all(|value| matches(&form_decode(value)))
        }
        MatchMode::AnyReading => values.any(|value| {
            let once = percent_decode(value);
            matches(&once) || matches(&percent_decode(&once))
        }),
    }
}

fn header_matches(name: &HeaderName, pattern: &ValuePattern, facts: &RequestFacts) -> bool {
    let (headers, params) = (facts.headers, facts.caller.params);
    let mut values = (headers.iter())
        .filter(|(sent, _)| is_header_like(sent, name.as_str()))
        .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()));
    if pattern.mode() == MatchMode::AnyReading {
        return values.any(|value| pattern.matches_decoded(&value, params));
    }
    // A list in one line means the same as a repeated header (RFC 9110 §5.3).
    let wants_list = pattern.alternatives().iter().any(|text| text.contains(','));
    let matches = |value: &str| pattern.matches(value, params);
    let each_item = |list: &str| list.split(',').map(str::trim).all(matches);
    // A header that `Connection` names is removed before the origin sees it.
    headers.contains_key(name)
        && !has_token(headers, &CONNECTION, name.as_str())
        && values.all(|value| matches(&value) && (wants_list || each_item(&value)))
}
