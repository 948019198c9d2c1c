//! The `METHOD /path` of a rule.

use http::Method;

use super::RequestFacts;
use crate::common::target::path::{self, Reading, ReadingChoices};
use crate::protocols::matching::glob::{self, GlobSyntax};
use crate::protocols::matching::{MatchMode, params};

/// The methods that `ANY` grants.
const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

#[derive(Debug)]
pub struct RequestPattern {
    /// As the policy spells it.
    text: Box<str>,
    /// `None` is `ANY`.
    methods: Option<Box<[Method]>>,
    /// For each `{a,b}` alternative of the path, every form to which a server may normalise it.
    paths: Box<[Box<[Reading]>]>,
    mode: MatchMode,
}

impl RequestPattern {
    pub fn parse(text: &str, mode: MatchMode) -> Result<Self, String> {
        let text = text.trim();
        if text.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            return Err("this holds a no-break or other unusual space; type a plain one".into());
        }
        let (methods, path) = (text.split_once(char::is_whitespace))
            .ok_or("a rule is a method and a path, such as `GET /v1/**`")?;
        let path = path.trim_start();
        if methods.ends_with([',', '|']) || methods.contains(',') || path.starts_with('|') {
            return Err("join methods with `|` and no spaces, as in `GET|POST /v1/**`".into());
        }
        Ok(Self {
            text: text.into(),
            methods: parse_methods(methods)?,
            paths: parse_paths(path, mode)?,
            mode,
        })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// `None` for `ANY`.
    pub fn methods(&self) -> Option<&[Method]> {
        self.methods.as_deref()
    }

    /// Whether the path is `/**`.
    pub fn covers_every_path(&self) -> bool {
        (self.tokens()).any(|tokens| tokens.strip_suffix(glob::GLOBSTAR) == Some("/"))
    }

    /// Its approximate size in bytes, for `PatternBudget`.
    pub fn weight(&self) -> usize {
        self.tokens().map(|tokens| tokens.len() + 64).sum()
    }

    pub(in crate::policy) fn params(&self) -> impl Iterator<Item = &str> {
        self.tokens().flat_map(params::names)
    }

    /// Every normalised form of every `{a,b}` alternative.
    pub(in crate::policy) fn tokens(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().flatten().map(|reading| &*reading.text)
    }

    pub(in crate::policy) fn matches_method(&self, method: &Method) -> bool {
        self.has_method(method, self.mode)
    }

    pub(in crate::policy) fn grants_method(&self, method: &Method) -> bool {
        self.has_method(method, MatchMode::EveryReading)
    }

    fn has_method(&self, method: &Method, mode: MatchMode) -> bool {
        let is = |name: &str| match mode {
            MatchMode::EveryReading => name == method.as_str(),
            MatchMode::AnyReading => name.eq_ignore_ascii_case(method.as_str()),
        };
        match &self.methods {
            None => mode == MatchMode::AnyReading || USUAL_METHODS.into_iter().any(is),
            Some(methods) => {
                (methods.iter()).any(|m| is(m.as_str()) || (m == Method::GET && is("HEAD")))
            }
        }
    }

    pub(in crate::policy) fn matches_path(
        &self,
        facts: &RequestFacts,
        literal_slash: bool,
    ) -> bool {
        let counts = |choices: ReadingChoices| !(literal_slash && choices.splits_at_slash());
        let pairs =
            |of: ReadingChoices, with: ReadingChoices| counts(of) && of.is_compatible_with(with);
        let matches = |pattern: &Reading, text| self.glob_matches(&pattern.text, text, facts);
        match self.mode {
            MatchMode::EveryReading => (facts.target.readings())
                .filter(|(_, choices)| counts(*choices))
                .all(|(text, choices)| {
                    self.paths.iter().any(|alternative| {
                        (alternative.iter().filter(|p| pairs(p.choices, choices)))
                            .all(|pattern| matches(pattern, text))
                    })
                }),
            MatchMode::AnyReading => (facts.folded_paths().iter())
                .filter(|(_, choices)| counts(*choices))
                .any(|(text, choices)| {
                    let bare = text.strip_suffix('/').unwrap_or(text);
                    (self.paths.iter().flatten())
                        .filter(|pattern| pairs(pattern.choices, *choices))
                        .any(|pattern| matches(pattern, bare) || matches(pattern, text))
                }),
        }
    }

    /// Whether the path matches in some reading, if not in all. For explaining a refusal only.
    pub(in crate::policy) fn nearly_matches_path(&self, facts: &RequestFacts) -> bool {
        (facts.target.readings())
            .any(|(text, _)| (self.tokens()).any(|tokens| self.glob_matches(tokens, text, facts)))
    }

    /// Whether a `deny` rule with this path would match, for any values of its parameters.
    pub(in crate::policy) fn may_match_path(&self, facts: &RequestFacts) -> bool {
        self.tokens().any(|tokens| {
            let tokens = glob::fold(&params::widen(tokens));
            let matches = |text| glob::matches(&tokens, text, GlobSyntax::Path);
            let mut paths = facts.folded_paths().iter();
            paths.any(|(text, _)| matches(text) || text.strip_suffix('/').is_some_and(matches))
        })
    }

    fn glob_matches(&self, tokens: &str, path: &str, facts: &RequestFacts) -> bool {
        params::fill_and_match(
            tokens,
            path,
            facts.caller.params,
            self.mode,
            GlobSyntax::Path,
        )
    }
}

fn parse_methods(text: &str) -> Result<Option<Box<[Method]>>, String> {
    let text = text.to_ascii_uppercase();
    let method = |name: &str| match name {
        "ANY" => Err("`ANY` stands alone, without other methods"),
        "*" => Err("for every method write `ANY`"),
        "CONNECT" => Err("CONNECT is not judged by rules; for an opaque tunnel set `tunnel: true`"),
        _ => (name.parse()).map_err(|_| "a rule starts with a method, as in `GET /v1/**`"),
    };
    if text == "ANY" {
        return Ok(None);
    }
    Ok(Some(text.split('|').map(method).collect::<Result<_, _>>()?))
}

fn parse_paths(text: &str, mode: MatchMode) -> Result<Box<[Box<[Reading]>]>, String> {
    if text.contains(['?', '#']) {
        return Err("a path has no `?` or `#`; match a query with `query:` in a long rule".into());
    }
    if text.contains(char::is_whitespace) {
        return Err("a rule has one path, without spaces; write a space as `%20`".into());
    }
    if text.contains("***") {
        return Err("`***` means nothing; write `*` within a segment or `**` across them".into());
    }
    let read = |tokens: String| {
        if !tokens.starts_with('/') {
            return Err("the path must start with `/`; the host belongs in `hosts`".to_owned());
        }
        let mut readings = path::readings(&tokens)
            .map_err(|what| format!("this can never match: a path with {what} is refused"))?;
        if mode == MatchMode::AnyReading {
            for reading in &mut readings {
                reading.text = glob::fold(&reading.text).into();
            }
        }
        Ok(readings.into())
    };
    let alternatives = glob::parse(text, GlobSyntax::Path)?;
    alternatives.into_iter().map(read).collect()
}
