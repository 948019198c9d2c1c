//! A role's `${name}`s in patterns. They stay tokens in the compiled policy and are filled for each
//! request, so that one policy serves any number of sandboxes.

use std::borrow::Cow;

use super::MatchMode;
use super::glob::{self, GLOBSTAR, GlobSyntax, PARAM};
use crate::common::Params;

const MAX_VALUE: usize = 256;

/// A value must stay literal wherever it is filled in: in every reading of a path,
/// and in a secret's Vault path or cloud policy, where `*`, quotes and `..` have a meaning.
pub fn check_value(value: &str) -> Result<(), &'static str> {
    let plain = |c: char| c.is_alphanumeric() || "-_.~@:+=/".contains(c);
    if value.is_empty() || value.len() > MAX_VALUE {
        Err("must have from 1 to 256 bytes")
    } else if !value.chars().all(plain) {
        Err("may hold only letters, digits and `-_.~@:+=/`")
    } else if (value.split('/')).any(|part| part.is_empty() || part.ends_with('.')) {
        Err("cannot have a part that is empty or ends in a dot, before or after a `/`")
    } else {
        Ok(())
    }
}

pub fn names(tokens: &str) -> impl Iterator<Item = &str> {
    tokens.split(PARAM).skip(1).step_by(2)
}

/// If a parameter has no value, the result errs on the side of refusing.
pub fn fill_and_match(
    tokens: &str,
    text: &str,
    params: &Params,
    mode: MatchMode,
    syntax: GlobSyntax,
) -> bool {
    match fill(tokens, params, mode) {
        Some(tokens) => glob::matches(&tokens, text, syntax),
        None => mode == MatchMode::AnyReading,
    }
}

/// Fills in one sandbox's values. `None` if one is missing, which `Role::check_params` prevents.
pub fn fill<'a>(tokens: &'a str, params: &Params, mode: MatchMode) -> Option<Cow<'a, str>> {
    if !tokens.contains(PARAM) {
        return Some(tokens.into());
    }
    let mut filled = String::with_capacity(tokens.len() + 32);
    for (position, piece) in tokens.split(PARAM).enumerate() {
        match (position % 2, mode) {
            (0, _) => filled.push_str(piece),
            (_, MatchMode::EveryReading) => filled.push_str(params.get(piece)?),
            (_, MatchMode::AnyReading) => filled.push_str(&glob::fold(params.get(piece)?)),
        }
    }
    Some(filled.into())
}

/// Replaces each parameter with `**`, so that the pattern matches for any values.
pub fn widen(tokens: &str) -> Cow<'_, str> {
    if !tokens.contains(PARAM) {
        return tokens.into();
    }
    let literal: Vec<_> = tokens.split(PARAM).step_by(2).collect();
    literal.join(GLOBSTAR.encode_utf8(&mut [0; 4])).into()
}
