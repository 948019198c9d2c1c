//! Roles: which services a sandbox has, and how a client proves that it has the role.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use serde_json::Value;

use super::{Service, Team};
use crate::common::Params;
use crate::common::limit::Limit;
use crate::net::tls::{ClientCa, NameKind, VerifiedCertificate};
use crate::protocols::matching::{ValuePattern, glob, params};

#[derive(Debug)]
pub struct Role {
    pub name: Arc<str>,
    /// In the policy's order.
    pub services: Vec<Arc<Service>>,
    pub params: Vec<String>,
    pub lifetime: Option<Duration>,
    pub identify: Vec<Identify>,
    pub limits: Vec<Arc<Limit>>,
    pub team: Team,
    /// The roles that its sandboxes may create. They are of the same file.
    pub children: Vec<Arc<str>>,
    pub is_enforced: bool,
}

impl Role {
    /// The error quotes no value, so it may be shown to the client.
    pub fn check_params(&self, given: &Params) -> Result<(), String> {
        let role = &self.name;
        if let Some(name) = given.keys().find(|name| !self.params.contains(name)) {
            return Err(match glob::check_param_name(name) {
                Ok(name) => format!("the role `{role}` has no parameter `{name}`"),
                Err(why) => why.to_owned(),
            });
        }
        for name in &self.params {
            let value = (given.get(name))
                .ok_or_else(|| format!("the role `{role}` needs the parameter `{name}`"))?;
            params::check_value(value).map_err(|why| format!("the parameter `{name}` {why}"))?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Identify {
    /// The proxy password is this secret's value.
    Token {
        secret: Arc<str>,
    },
    Network(IpNet),
    Jwt(Arc<JwtRule>),
    Certificate(Arc<CertificateRule>),
}

#[derive(Debug, PartialEq)]
pub struct CertificateRule {
    pub cas: Vec<ClientCa>,
    pub kind: NameKind,
    pub name: ValuePattern,
}

impl CertificateRule {
    pub fn matching_name<'a>(&self, certificate: &'a VerifiedCertificate) -> Option<&'a str> {
        (self.cas.iter()).find(|ca| certificate.cas.contains(&ca.id))?;
        let names = certificate
            .names
            .iter()
            .filter(|(kind, _)| *kind == self.kind);
        (names.map(|(_, name)| name.as_str())).find(|name| self.name.matches(name, &Params::new()))
    }
}

#[derive(Debug, PartialEq)]
pub struct JwtRule {
    pub issuer: String,
    pub audience: String,
    /// The required claims, `sub` first. `JwtRule::claim` gives the syntax of their names.
    pub claims: Vec<(String, ValuePattern)>,
    pub sandbox_claim: Option<String>,
    /// For each of the role's parameters, the claim that fills it.
    pub params: BTreeMap<String, String>,
    pub jwks_url: Option<String>,
    pub jwks_file: Option<PathBuf>,
    /// Trusted beside the system's roots when fetching keys.
    pub roots: Vec<CertificateDer<'static>>,
    /// Holds a bearer token for fetching keys.
    pub token_file: Option<PathBuf>,
}

impl JwtRule {
    /// Matches verified claims. A claim that is a list needs one matching entry.
    pub fn matches(&self, claims: &Value) -> bool {
        let holds = |pattern: &ValuePattern, value: &Value| match value {
            Value::String(text) => pattern.matches(text, &Params::new()),
            Value::Number(_) | Value::Bool(_) => {
                pattern.matches(&value.to_string(), &Params::new())
            }
            _ => false,
        };
        (self.claims.iter()).all(|(name, pattern)| match Self::claim(claims, name) {
            Some(Value::Array(values)) if name != "sub" => values.iter().any(|v| holds(pattern, v)),
            value => value.is_some_and(|value| holds(pattern, value)),
        })
    }

    /// `name` is a JSON Pointer if it starts with `/`, and else the name of a top-level claim.
    pub fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
        match name.starts_with('/') {
            true => claims.pointer(name),
            false => claims.get(name),
        }
    }
}
