//! A rule's conditions beside its method and path, and how those on query and headers are met.
//!
//! Origins disagree on which of two values counts, on whether `;` separates parameters and on
//! which names are the same. A sure match holds for each of them; a possible one, for any.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::CONNECTION;
use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

use super::content::Content;
use super::facts::Facts;
use super::glob::{self, Syntax};
use super::params;
use super::rule::Match;
use crate::common::message::lists;
use crate::common::sandbox::Params;

#[derive(Debug, Default)]
pub struct Fields {
    pub query: Vec<(String, ValuePattern)>,
    pub headers: Vec<(HeaderName, ValuePattern)>,
    /// Services, of which the sandbox must have used one.
    pub after: Box<[Arc<str>]>,
    pub content: Option<Box<Content>>,
}

impl Fields {
    pub fn is_empty(&self) -> bool {
        self.query.is_empty()
            && self.headers.is_empty()
            && self.after.is_empty()
            && self.content.is_none()
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &str> {
        let query = self.query.iter().map(|(_, value)| value);
        let headers = self.headers.iter().map(|(_, value)| value);
        let content = self.content.iter().flat_map(|content| content.patterns());
        query
            .chain(headers)
            .chain(content)
            .flat_map(ValuePattern::params)
    }

    /// Whether all but `content` holds.
    pub(super) fn matches(&self, facts: &Facts) -> bool {
        let params = facts.caller.params;
        let query = || facts.target.query().unwrap_or_default();
        let marked = |service| facts.caller.marks.contains(service);
        (self.after.is_empty() || self.after.iter().any(marked))
            && (self.query.iter()).all(|(name, value)| value.matches_query(name, query(), params))
            && (self.headers.iter())
                .all(|(name, value)| value.matches_header(name, facts.headers, params))
    }
}

#[derive(Debug, PartialEq)]
pub struct ValuePattern {
    alternatives: Vec<String>,
    mode: Match,
    syntax: Syntax,
}

impl ValuePattern {
    pub fn parse(text: &str, mode: Match) -> Result<Self, String> {
        Self::parse_as(text, mode, Syntax::Value)
    }

    /// A pattern for git refs, in which `*` stays within a segment.
    pub fn parse_ref(text: &str, mode: Match) -> Result<Self, String> {
        let pattern = Self::parse_as(text, mode, Syntax::Path)?;
        let is_full = |tokens: &String| {
            tokens.starts_with("refs/") || tokens.starts_with([glob::GLOBSTAR, glob::PARAM])
        };
        if !pattern.alternatives.iter().all(is_full) {
            return Err("give a ref in full, as in `refs/heads/main`, or `**` for any".into());
        }
        Ok(pattern)
    }

    fn parse_as(text: &str, mode: Match, syntax: Syntax) -> Result<Self, String> {
        let mut alternatives = glob::parse(text, syntax)?;
        if mode == Match::Possibly {
            alternatives = alternatives.iter().map(|text| glob::fold(text)).collect();
        }
        Ok(Self {
            alternatives,
            mode,
            syntax,
        })
    }

    /// Roughly the bytes that it takes, which `{a,b}` can multiply.
    pub fn weight(&self) -> usize {
        self.alternatives.iter().map(|text| text.len() + 32).sum()
    }

    /// Texts of which any value that matches must start with one.
    pub(super) fn starts(&self) -> impl Iterator<Item = &str> {
        let literal = self.alternatives.iter();
        literal.map(|tokens| match self.mode {
            Match::Surely => tokens.split(char::is_control).next().unwrap_or_default(),
            Match::Possibly => "",
        })
    }

    pub fn params(&self) -> impl Iterator<Item = &str> {
        (self.alternatives.iter()).flat_map(|tokens| params::names(tokens))
    }

    fn matches_query(&self, name: &str, query: &str, params: &Params) -> bool {
        let mut alike = parameters_like(name, query);
        match self.mode {
            Match::Surely => {
                let is_named = |pair: &str| form_decode(split_pair(pair).0) == name;
                query.split('&').any(is_named)
                    && alike.all(|value| {
                        let value = form_decode(value);
                        !value.contains('\0') && self.matches(&value, params)
                    })
            }
            Match::Possibly => alike.any(|value| {
                let once = decode(value);
                self.may_match(&once, params) || self.may_match(&decode(&once), params)
            }),
        }
    }

    fn matches_header(&self, name: &HeaderName, headers: &HeaderMap, params: &Params) -> bool {
        let mut alike = (headers.iter())
            .filter(|(sent, _)| is_header_like(sent, name.as_str()))
            .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()));
        match self.mode {
            Match::Surely => {
                // A list in one line means the same as a repeated header (RFC 9110 §5.3).
                let wants_list = self.alternatives.iter().any(|text| text.contains(','));
                let each_item = |list: &str| {
                    list.split(',')
                        .all(|item| self.matches(item.trim(), params))
                };
                // What `Connection` names is removed before the origin sees it.
                headers.contains_key(name)
                    && !lists(headers, &CONNECTION, name.as_str())
                    && alike.all(|value| {
                        self.matches(&value, params) && (wants_list || each_item(&value))
                    })
            }
            Match::Possibly => alike.any(|value| self.may_match(&value, params)),
        }
    }

    /// For a value that has been decoded already.
    pub(super) fn holds(&self, value: &str, params: &Params) -> bool {
        match self.mode {
            Match::Surely => !value.contains('\0') && self.matches(value, params),
            Match::Possibly => self.may_match(value, params),
        }
    }

    fn may_match(&self, value: &str, params: &Params) -> bool {
        let value = glob::fold(value);
        let mut items = value.split([',', ';', '\0']);
        self.matches(&value, params)
            || self.matches(value.trim(), params)
            || items.any(|item| self.matches(item.trim(), params))
    }

    pub(super) fn matches(&self, value: &str, params: &Params) -> bool {
        (self.alternatives.iter()).any(|tokens| match params::fill(tokens, params, self.mode) {
            Some(tokens) => glob::matches(&tokens, value, self.syntax),
            None => self.mode == Match::Possibly,
        })
    }
}

/// CGI and its heirs cannot tell `X_A` or `X.A` from `X-A`. `name` is in lower case.
pub(super) fn is_header_like(sent: &HeaderName, name: &str) -> bool {
    let fold = |b: u8| if b.is_ascii_alphanumeric() { b } else { b'-' };
    let sent = sent.as_str();
    sent.len() == name.len() && sent.bytes().map(fold).eq(name.bytes().map(fold))
}

/// The undecoded values of all parameters that some origin would call `name`.
pub(super) fn parameters_like<'a>(name: &str, query: &'a str) -> impl Iterator<Item = &'a str> {
    let name = fold_name(name);
    let parts = query.split('&').filter(|pair| pair.contains(';'));
    let pairs = (query.split('&')).chain(parts.flat_map(|pair| pair.split(';')));
    pairs.map(split_pair).filter_map(move |(sent, value)| {
        let sent = fold_name(&decode(&decode(sent)));
        // PHP, Rack and Express read `a[]` and `a[0]` as `a`; PHP reads `a[b` as `a_b`.
        let rest = sent.strip_prefix(&name);
        let alike = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['[', '\0']))
            || sent.replacen('[', "_", 1) == name
            || sent.trim_matches(['[', ']']) == name;
        alike.then_some(value)
    })
}

/// ASP.NET ignores letter case; PHP drops leading spaces and reads `.` and space as `_`.
fn fold_name(name: &str) -> String {
    glob::fold(name).trim().replace(['.', ' '], "_")
}

fn split_pair(pair: &str) -> (&str, &str) {
    pair.split_once('=').unwrap_or((pair, ""))
}

fn form_decode(text: &str) -> String {
    decode(&text.replace('+', " ")).into_owned()
}

pub(super) fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}
