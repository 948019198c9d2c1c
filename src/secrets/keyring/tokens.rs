//! Narrows the roles' static tokens to those that a password could be, so that a login does not
//! hash them all. The caller still compares the password with each.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::common::Secret;
use crate::policy::{Identify, Role};
use crate::secrets::SecretName;
use crate::secrets::lease::{FOREVER, SecretDigest, digest_of};

pub struct StaticTokens {
    /// In the policy's order.
    tokens: Vec<(Arc<Role>, SecretName)>,
    index: Mutex<Option<TokenIndex>>,
}

struct TokenIndex {
    /// The index is valid while the change counter has this value, and until a token expires.
    changes: u64,
    until: SystemTime,
    /// Positions in `tokens`. The time that a digest lookup takes reveals nothing about a token.
    by_digest: HashMap<SecretDigest, Vec<usize>>,
    /// Tokens that had no value when the index was built, and so may match any password.
    unknown: Vec<usize>,
}

impl StaticTokens {
    pub fn new(roles: &[Arc<Role>]) -> Self {
        let tokens = roles.iter().flat_map(|role| {
            role.identify.iter().filter_map(|method| match method {
                Identify::Token { secret } => Some((role.clone(), secret.clone())),
                _ => None,
            })
        });
        Self {
            tokens: tokens.collect(),
            index: Mutex::default(),
        }
    }

    /// `changes` must increase whenever a value from `current` changes, except by expiring.
    pub fn candidates(
        &self,
        password: &Secret,
        changes: u64,
        current: impl Fn(&str) -> Option<(Secret, SystemTime)>,
    ) -> Vec<(&Role, &SecretName)> {
        let (digest, now) = (digest_of(password), SystemTime::now());
        let mut index = self.index.lock();
        index.take_if(|index| index.changes < changes || index.until <= now);
        let index = index.get_or_insert_with(|| self.build(changes, now, current));
        let equal = index.by_digest.get(&digest).into_iter().flatten();
        let mut positions: Vec<usize> = equal.chain(&index.unknown).copied().collect();
        positions.sort_unstable();
        (positions.into_iter())
            .filter_map(|position| self.tokens.get(position))
            .map(|(role, name)| (&**role, name))
            .collect()
    }

    fn build(
        &self,
        changes: u64,
        now: SystemTime,
        current: impl Fn(&str) -> Option<(Secret, SystemTime)>,
    ) -> TokenIndex {
        let mut index = TokenIndex {
            changes,
            until: now + FOREVER,
            by_digest: HashMap::new(),
            unknown: Vec::new(),
        };
        for (position, (_, name)) in self.tokens.iter().enumerate() {
            let Some((value, usable_until)) = current(name) else {
                index.unknown.push(position);
                continue;
            };
            index.until = index.until.min(usable_until);
            let equal = index.by_digest.entry(digest_of(&value));
            equal.or_default().push(position);
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;

    /// Each role has the token of its own name.
    fn tokens(names: &[&str]) -> StaticTokens {
        let role = |&name: &&str| {
            let secret: SecretName = name.into();
            Arc::new(Role {
                name: secret.clone(),
                services: Vec::new(),
                params: Vec::new(),
                lifetime: None,
                identify: vec![Identify::Token { secret }],
                limits: Vec::new(),
                team: None,
                children: Vec::new(),
                is_enforced: true,
            })
        };
        StaticTokens::new(&names.iter().map(role).collect::<Vec<_>>())
    }

    fn lease(value: &str, life: Duration) -> Option<(Secret, SystemTime)> {
        Some((Secret::new(value), SystemTime::now() + life))
    }

    fn names<'a>(found: Vec<(&Role, &'a SecretName)>) -> Vec<&'a str> {
        found.into_iter().map(|(_, name)| &**name).collect()
    }

    #[test]
    fn a_password_matches_equal_tokens_and_those_that_cannot_be_read() {
        let tokens = tokens(&["twin", "down", "other", "second-twin"]);
        let current = |name: &str| match name {
            "down" => None,
            _ => lease(name.trim_start_matches("second-"), FOREVER),
        };
        let like = |password: &str| names(tokens.candidates(&Secret::new(password), 0, current));
        assert_eq!(like("twin"), ["twin", "down", "second-twin"]);
        assert_eq!(like("wrong"), ["down"]);
    }

    #[test]
    fn values_are_read_again_only_after_a_change_or_once_one_runs_out() {
        let (tokens, reads) = (tokens(&["a"]), Cell::new(0));
        let like = |changes, value: &str, life| {
            let current = |_: &str| {
                reads.set(reads.get() + 1);
                lease(value, life)
            };
            names(tokens.candidates(&Secret::new(value), changes, current))
        };
        assert_eq!(like(0, "first", FOREVER), ["a"]);
        assert_eq!(like(0, "first", FOREVER), ["a"]);
        assert_eq!(reads.get(), 1);
        assert_eq!(like(1, "second", Duration::ZERO), ["a"]);
        assert_eq!(like(1, "third", FOREVER), ["a"]);
    }
}
