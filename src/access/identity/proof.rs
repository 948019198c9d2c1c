//! The evidence with which a sandbox logged in, and whether its role still accepts that.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::jwt;
use super::token::TokenDigest;
use crate::common::{Refusal, Secret};
use crate::policy::{Identify, Role};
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
    Claims {
        claims: Arc<serde_json::Value>,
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
            Self::Claims { claims, key_source } => has(&|method| {
                matches!(method, Identify::Jwt(rule) if jwt::rule_accepts(rule, claims)
                    && key_source.as_deref().is_none_or(|own| own == jwt::key_source(rule)))
            }),
            Self::Token { secret, value } => has_token(secret) && current(secret)? == *value,
            Self::TokenDigest { secret, sha256 } => {
                has_token(secret) && TokenDigest::of_secret(&current(secret)?) == *sha256
            }
        })
    }
}
