//! A role's `${name}`s in patterns. They stay tokens in the compiled policy and are filled for each
//! request, so that one policy serves any number of sandboxes.

use std::borrow::Cow;

use super::glob::{self, GLOBSTAR, PARAM};
use super::rule::Match;
use crate::common::sandbox::Params;

const MAX_NAME: usize = 64;
const MAX_VALUE: usize = 256;

/// Names are in lower case, so that folding a pattern leaves them as they are.
pub fn check_name(name: &str) -> Result<&str, &'static str> {
    let valid = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
    if name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.len() <= MAX_NAME
        && name.bytes().all(valid)
    {
        return Ok(name);
    }
    Err("a parameter's name starts with a letter and has up to 64 of `a-z`, `0-9` and `_`")
}

/// A value must read as itself everywhere that it can land: in a path under each of its readings,
/// and in a secret's Vault path or cloud policy, where `*`, quotes and `..` have a meaning.
pub(super) fn check_value(value: &str) -> Result<(), &'static str> {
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

pub(super) fn names(tokens: &str) -> impl Iterator<Item = &str> {
    tokens.split(PARAM).skip(1).step_by(2)
}

/// The pattern for one sandbox. `None` if it lacks a value, which no role's check lets happen.
pub(super) fn fill<'a>(tokens: &'a str, params: &Params, mode: Match) -> Option<Cow<'a, str>> {
    if !tokens.contains(PARAM) {
        return Some(tokens.into());
    }
    let mut filled = String::with_capacity(tokens.len() + 32);
    for (position, piece) in tokens.split(PARAM).enumerate() {
        match (position % 2, mode) {
            (0, _) => filled.push_str(piece),
            (_, Match::Surely) => filled.push_str(params.get(piece)?),
            (_, Match::Possibly) => filled.push_str(&glob::fold(params.get(piece)?)),
        }
    }
    Some(filled.into())
}

/// A pattern that covers whatever the values are.
pub(super) fn widen(tokens: &str) -> Cow<'_, str> {
    if !tokens.contains(PARAM) {
        return tokens.into();
    }
    let literal: Vec<_> = tokens.split(PARAM).step_by(2).collect();
    literal.join(GLOBSTAR.encode_utf8(&mut [0; 4])).into()
}
