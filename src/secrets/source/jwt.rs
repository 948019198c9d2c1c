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

/// Adds `iat` and `exp` to `claims`.
pub fn sign(
    pem: &str,
    key_id: Option<String>,
    mut claims: Map<String, Value>,
) -> anyhow::Result<Secret> {
    // The library's errors may quote the key.
    let unusable = |_| anyhow!("the private key is not an unencrypted RSA or P-256 key in PEM");
    // A key in an environment variable often has `\n` in place of its line breaks.
    let pem = pem.replace("\\n", "\n");
    let (algorithm, key) = EncodingKey::from_rsa_pem(pem.as_bytes())
        .map(|key| (Algorithm::RS256, key))
        .or_else(|_| EncodingKey::from_ec_pem(pem.as_bytes()).map(|key| (Algorithm::ES256, key)))
        .map_err(unusable)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    claims.insert("iat".into(), now.saturating_sub(BACKDATED).into());
    claims.insert("exp".into(), (now + LIFETIME).into());
    let mut header = Header::new(algorithm);
    header.kid = key_id;
    let signed = jsonwebtoken::encode(&header, &claims, &key);
    Ok(Secret::new(signed.map_err(unusable)?))
}
