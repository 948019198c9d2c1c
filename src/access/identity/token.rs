//! Sandbox tokens: generating them, reading them from a request, and their stored digests.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::PROXY_AUTHORIZATION;
use serde::{Deserialize, Serialize};

use crate::common::Secret;
use crate::common::keys::random_hex;

const PREFIX: &str = "kst_";
const ID_BYTES: usize = 8;
const SECRET_BYTES: usize = 32;

/// The proxy password. A login that cannot be read is a wrong password, never an absent one.
pub fn password(headers: &HeaderMap) -> Option<Secret> {
    let mut values = headers.get_all(PROXY_AUTHORIZATION).iter();
    let value = values.next()?.to_str().ok();
    match value.filter(|_| values.next().is_none()).and_then(read) {
        Some(password) if password.is_empty() => None,
        password => Some(Secret::new(password.unwrap_or_default())),
    }
}

fn read(value: &str) -> Option<String> {
    let (scheme, credentials) = value.trim().split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().into());
    }
    let encoded = scheme
        .eq_ignore_ascii_case("basic")
        .then_some(credentials)?;
    let login = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = login.split_once(':').unwrap_or((&login, ""));
    Some(if password.is_empty() { user } else { password }.into())
}

pub(super) fn new_id() -> String {
    random_hex::<ID_BYTES>()
}

/// A token names its sandbox's id, which is no secret, so that one look-up finds its digest.
pub(super) fn generate(id: &str) -> (Secret, TokenDigest) {
    let token = format!("{PREFIX}{id}_{}", random_hex::<SECRET_BYTES>());
    let digest = TokenDigest::of(&token);
    (Secret::new(token), digest)
}

/// The sandbox id in a password that has the shape of our tokens.
pub(super) fn sandbox_id_in(password: &str) -> Option<&str> {
    let (id, secret) = password.strip_prefix(PREFIX)?.split_once('_')?;
    (id.len() == 2 * ID_BYTES && secret.len() == 2 * SECRET_BYTES).then_some(id)
}

/// A token's SHA-256. Comparing two takes the same time whatever the tokens' text or length.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TokenDigest(Vec<u8>);

impl TokenDigest {
    pub fn of(text: &str) -> Self {
        Self(digest(&SHA256, text.as_bytes()).as_ref().into())
    }

    #[expect(clippy::disallowed_methods, reason = "only its digest is kept")]
    pub fn of_secret(secret: &Secret) -> Self {
        Self::of(secret.expose())
    }
}

impl PartialEq for TokenDigest {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl TryFrom<String> for TokenDigest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = hex::decode(text).ok();
        (bytes.filter(|bytes| bytes.len() == SHA256.output_len()))
            .map(Self)
            .ok_or("a SHA-256 is 64 hexadecimal digits")
    }
}

impl From<TokenDigest> for String {
    fn from(digest: TokenDigest) -> Self {
        hex::encode(digest.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn password_in(values: &[&str]) -> Option<Secret> {
        let field = |value: &&str| (PROXY_AUTHORIZATION, value.parse().unwrap());
        password(&values.iter().map(field).collect())
    }

    fn basic(login: &str) -> String {
        format!("Basic {}", STANDARD.encode(login))
    }

    #[test]
    fn the_token_is_found_wherever_clients_put_it() {
        let logins = ["anyone:abc", ":abc", "abc:", "abc"].map(basic);
        let others = ["bearer  abc", "BASIC eDphYmM="].map(String::from);
        for value in logins.iter().chain(&others) {
            assert_eq!(password_in(&[value]), Some(Secret::new("abc")), "{value}");
        }
        assert_eq!(password_in(&[&basic("u:a:b")]), Some(Secret::new("a:b")));
    }

    #[test]
    fn an_unreadable_login_is_wrong_and_an_empty_one_absent() {
        let twice = ["Bearer abc", "Bearer abc"];
        for values in [&["Basic !"][..], &["Digest abc"], &["Bearer"], &twice] {
            assert_eq!(password_in(values), Some(Secret::new("")), "{values:?}");
        }
        assert_eq!(password_in(&[]), None);
        assert_eq!(password_in(&[&basic(":")]), None);
    }
}
