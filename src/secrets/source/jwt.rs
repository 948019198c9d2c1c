//! Signs the short JWTs with which the gateway proves that it holds a private key.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::anyhow;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Map, Value};

use crate::common::Secret;

/// Seconds by which `iat` is backdated, for a server whose clock is behind ours.
const BACKDATED: u64 = 60;
/// In seconds. GitHub allows ten minutes, and some servers five.
const LIFETIME: u64 = 240;

pub struct JwtKey {
    /// RS256 or ES256.
    pub algorithm: Algorithm,
    key: EncodingKey,
}

impl JwtKey {
    /// Takes the first private key in `pem`, which may hold certificates too.
    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        let pem = with_line_breaks(pem);
        let is_key =
            |rest: &&str| (rest.lines().next()).is_some_and(|it| it.contains("PRIVATE KEY"));
        let mut blocks = pem
            .match_indices("-----BEGIN ")
            .filter_map(|(at, _)| pem.get(at..));
        let pem = blocks.find(is_key).unwrap_or_default().as_bytes();
        let (algorithm, key) = EncodingKey::from_rsa_pem(pem)
            .map(|key| (Algorithm::RS256, key))
            .or_else(|_| EncodingKey::from_ec_pem(pem).map(|key| (Algorithm::ES256, key)))
            .map_err(unusable)?;
        Ok(Self { algorithm, key })
    }

    /// Adds `iat` and `exp` to `claims`.
    pub fn sign(&self, header: &Header, mut claims: Map<String, Value>) -> anyhow::Result<Secret> {
        let start = backdated_now()?;
        claims.insert("iat".into(), start.into());
        claims.insert("exp".into(), (start + BACKDATED + LIFETIME).into());
        let signed = jsonwebtoken::encode(header, &claims, &self.key);
        Ok(Secret::new(signed.map_err(unusable)?))
    }
}

/// Signs with the key's usual algorithm.
pub fn sign(
    pem: &str,
    key_id: Option<String>,
    claims: Map<String, Value>,
) -> anyhow::Result<Secret> {
    let key = JwtKey::from_pem(pem)?;
    let mut header = Header::new(key.algorithm);
    header.kid = key_id;
    key.sign(&header, claims)
}

/// In seconds since 1970.
pub fn backdated_now() -> anyhow::Result<u64> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    Ok(now.saturating_sub(BACKDATED))
}

/// PEM in an environment variable often has `\n` in place of its line breaks.
pub fn with_line_breaks(pem: &str) -> String {
    pem.replace("\\n", "\n")
}

/// The library's errors may quote the key.
fn unusable(_: jsonwebtoken::errors::Error) -> anyhow::Error {
    anyhow!("the private key is not an unencrypted RSA or P-256 key in PEM")
}
