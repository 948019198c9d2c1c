//! The evidence with which a sandbox logged in, and whether its role still accepts that.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::token::TokenDigest;
use crate::common::{Refusal, Secret};
use crate::net::tls::VerifiedCertificate;
use crate::policy::{Identify, JwtRule, Role};
use crate::secrets::SecretKeyring;

/// A child's record holds its first ancestor's.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoginProof {
    Issued,
    #[serde(skip)]
    Token {
        secret: Arc<str>,
        value: Secret,
    },
    TokenDigest {
        secret: Arc<str>,
        sha256: TokenDigest,
    },
    Network(IpAddr),
    Certificate(Arc<VerifiedCertificate>),
    Claims {
        claims: Arc<Value>,
        /// The location of the keys that verified the claims.
        key_source: Option<Arc<str>>,
    },
}

impl LoginProof {
    pub fn storable(&self) -> Self {
        match self {
            Self::Token { secret, value } => Self::TokenDigest {
                secret: secret.clone(),
                sha256: TokenDigest::of_secret(value),
            },
            other => other.clone(),
        }
    }

    pub fn is_accepted(&self, role: &Role, keyring: &SecretKeyring) -> Result<bool, Refusal> {
        let has = |test: &dyn Fn(&Identify) -> bool| role.identify.iter().any(test);
        let has_token =
            |name| has(&|it| matches!(it, Identify::Token { secret } if secret == name));
        let current = |name: &Arc<str>| {
            (keyring.current(name)).ok_or_else(|| Refusal::SecretUnavailable(name.clone()))
        };
        Ok(match self {
            Self::Issued => true,
            Self::Network(address) => {
                has(&|it| matches!(it, Identify::Network(net) if net.contains(address)))
            }
            Self::Claims {
                claims,
                key_source: source,
            } => has(&|method| {
                matches!(method, Identify::Jwt(rule) if rule_accepts(rule, claims)
                    && source.as_deref().is_none_or(|own| own == key_source(rule)))
            }),
            Self::Certificate(certificate) => has(
                &|method| matches!(method, Identify::Certificate(rule) if rule.matching_name(certificate).is_some()),
            ),
            Self::Token { secret, value } => has_token(secret) && current(secret)? == *value,
            Self::TokenDigest { secret, sha256 } => {
                has_token(secret) && TokenDigest::of_secret(&current(secret)?) == *sha256
            }
        })
    }
}

/// The location of a rule's keys, which distinguishes clusters that share an issuer name. Empty for
/// OIDC discovery.
pub fn key_source(rule: &JwtRule) -> Cow<'_, str> {
    match (&rule.jwks_file, &rule.jwks_url) {
        (Some(path), _) => path.to_string_lossy(),
        (None, url) => url.as_deref().unwrap_or_default().into(),
    }
}

/// Whether `rule` accepts a genuine token with these claims.
pub fn rule_accepts(rule: &JwtRule, claims: &Value) -> bool {
    let is_ours = |audience: &Value| *audience == rule.audience;
    let for_us = match claims.get("aud") {
        Some(Value::Array(audiences)) => audiences.iter().any(is_ours),
        audience => audience.is_some_and(is_ours),
    };
    for_us && claims.get("iss").is_some_and(|iss| *iss == rule.issuer) && rule.matches(claims)
}
