//! Finds the roles that an address, a JWT or a certificate could belong to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde_json::Value;

use crate::net::tls::ClientCa;
use crate::policy::{CertificateRule, Identify, JwtRule, Role};

#[derive(Clone, Default)]
pub struct RoleIndex {
    by_network: HashMap<IpNet, Vec<Arc<Role>>>,
    network_lengths: BTreeSet<u8>,
    /// In the policy's order.
    jwts: Vec<(Arc<Role>, Arc<JwtRule>)>,
    issuers: HashSet<String>,
    /// Positions in `jwts`, by the literal text that the subject must start with.
    by_subject: HashMap<String, Vec<usize>>,
    subject_lengths: BTreeSet<usize>,
    certificates: Vec<(Arc<Role>, Arc<CertificateRule>)>,
    /// By id.
    client_cas: HashMap<Arc<str>, ClientCa>,
}

impl RoleIndex {
    pub fn new(roles: &[Arc<Role>]) -> Self {
        let mut index = Self::default();
        for role in roles {
            for identify in &role.identify {
                match identify {
                    Identify::Network(network) => index.add_network(role, *network),
                    Identify::Jwt(rule) => index.add_jwt(role, rule),
                    Identify::Certificate(rule) => {
                        index.certificates.push((role.clone(), rule.clone()));
                        (index.client_cas)
                            .extend(rule.cas.iter().map(|ca| (ca.id.clone(), ca.clone())));
                    }
                    // Tokens are looked up elsewhere, since the policy holds no secret's value.
                    Identify::Token { .. } => {}
                }
            }
        }
        index
    }

    fn add_network(&mut self, role: &Arc<Role>, network: IpNet) {
        self.network_lengths.insert(network.prefix_len());
        let roles = self.by_network.entry(network.trunc()).or_default();
        roles.push(role.clone());
    }

    fn add_jwt(&mut self, role: &Arc<Role>, rule: &Arc<JwtRule>) {
        let subject = rule.claims.iter().find(|(name, _)| name == "sub");
        let starts = subject.map_or(vec![""], |(_, pattern)| pattern.prefixes().collect());
        for start in starts {
            self.subject_lengths.insert(start.len());
            let positions = self.by_subject.entry(start.into()).or_default();
            positions.push(self.jwts.len());
        }
        self.issuers.insert(rule.issuer.clone());
        self.jwts.push((role.clone(), rule.clone()));
    }

    /// The roles that have a network with this address in it. They may repeat.
    pub fn roles_at(&self, address: IpAddr) -> impl Iterator<Item = &Role> {
        (self.network_lengths.iter())
            .filter_map(move |&length| IpNet::new(address, length).ok())
            .filter_map(|network| self.by_network.get(&network.trunc()))
            .flatten()
            .map(|role| &**role)
    }

    pub fn certificate_rules(&self) -> impl Iterator<Item = (&Role, &CertificateRule)> {
        (self.certificates.iter()).map(|(role, rule)| (&**role, &**rule))
    }

    pub fn client_cas(&self) -> impl Iterator<Item = &ClientCa> {
        self.client_cas.values()
    }

    pub fn takes_certificates(&self) -> bool {
        !self.certificates.is_empty()
    }

    pub fn has_issuer(&self, issuer: &str) -> bool {
        self.issuers.contains(issuer)
    }

    /// In the policy's order, every rule that could match these claims, and a few that do not.
    pub fn rules_for(&self, claims: &Value) -> Vec<(&Role, &Arc<JwtRule>)> {
        let subject = match claims.get("sub") {
            Some(Value::String(text)) => text.clone(),
            other => other.map(Value::to_string).unwrap_or_default(),
        };
        let starts = self.subject_lengths.range(..=subject.len());
        let found = starts.filter_map(|&length| self.by_subject.get(subject.get(..length)?));
        let positions: BTreeSet<usize> = found.flatten().copied().collect();
        (positions.into_iter())
            .filter_map(|position| self.jwts.get(position))
            .map(|(role, rule)| (&**role, rule))
            .collect()
    }
}
