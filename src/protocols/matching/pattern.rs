//! A compiled pattern for one value, and the memory budget for all patterns of a policy.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use super::glob::{self, GlobSyntax};
use super::{MatchMode, params};
use crate::common::Params;

/// `{a,b}` multiplies a pattern, so the size of the file does not bound that of the patterns.
const MAX_WEIGHT: usize = 128 << 20;

pub type Patterns = Arc<[ValuePattern]>;

#[derive(Debug, PartialEq)]
pub struct ValuePattern {
    alternatives: Vec<String>,
    mode: MatchMode,
    syntax: GlobSyntax,
}

impl ValuePattern {
    pub fn parse(text: &str, mode: MatchMode) -> Result<Self, String> {
        Self::parse_as(text, mode, GlobSyntax::Value)
    }

    pub fn parse_as(text: &str, mode: MatchMode, syntax: GlobSyntax) -> Result<Self, String> {
        let mut alternatives = glob::parse(text, syntax)?;
        if mode == MatchMode::AnyReading {
            alternatives = alternatives.iter().map(|text| glob::fold(text)).collect();
        }
        Ok(Self {
            alternatives,
            mode,
            syntax,
        })
    }

    pub fn mode(&self) -> MatchMode {
        self.mode
    }

    /// The glob tokens of each alternative that `{a,b}` expands to.
    pub fn alternatives(&self) -> &[String] {
        &self.alternatives
    }

    /// Every matching value starts with one of these.
    pub fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.alternatives.iter().map(|tokens| match self.mode {
            MatchMode::EveryReading => tokens.split(char::is_control).next().unwrap_or_default(),
            MatchMode::AnyReading => "",
        })
    }

    pub fn params(&self) -> impl Iterator<Item = &str> {
        (self.alternatives.iter()).flat_map(|tokens| params::names(tokens))
    }

    /// Matches a decoded value, allowing for origins that fold, trim, split or truncate it.
    pub fn matches_decoded(&self, value: &str, params: &Params) -> bool {
        if self.mode == MatchMode::EveryReading {
            return !value.contains('\0') && self.matches(value, params);
        }
        let value = glob::fold(value);
        let mut items = value.split([',', ';', '\0']);
        self.matches(&value, params)
            || self.matches(value.trim(), params)
            || items.any(|item| self.matches(item.trim(), params))
    }

    /// Matches the value exactly as it is given.
    pub fn matches(&self, value: &str, params: &Params) -> bool {
        (self.alternatives.iter())
            .any(|tokens| params::fill_and_match(tokens, value, params, self.mode, self.syntax))
    }
}

pub fn any_matches(patterns: &[ValuePattern], value: &str, params: &Params) -> bool {
    patterns.iter().any(|p| p.matches_decoded(value, params))
}

pub fn percent_decode(text: &str) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy()
}

/// Roughly how many bytes a policy's compiled patterns take so far.
#[derive(Default)]
pub struct PatternBudget(Cell<usize>);

impl PatternBudget {
    pub fn charge(&self, pattern: ValuePattern) -> Result<ValuePattern, String> {
        let weights = pattern.alternatives.iter().map(|text| text.len() + 32);
        self.spend(weights.sum()).map(|()| pattern)
    }

    pub fn spend(&self, weight: usize) -> Result<(), String> {
        self.0.set(self.0.get() + weight);
        if self.0.get() > MAX_WEIGHT {
            return Err(
                "the policy's patterns spell out more than 128 MiB; use `*` for `{a,b}`".into(),
            );
        }
        Ok(())
    }
}
