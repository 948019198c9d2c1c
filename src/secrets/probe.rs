//! `keystile check --live`: fetches each secret once, and revokes any that were minted.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;

use super::lease::time_until;
use super::{
    LeaseManager, OAuth2Flow, SecretKeyring, SecretName, SecretSpec, SecretSpecs, SourceSpec,
};
use crate::common::Sandbox;
use crate::net::upstream::Dialer;
use crate::policy::Policy;

/// The result for one secret. It never holds the value.
#[derive(Serialize)]
pub struct ProbeResult {
    name: SecretName,
    source: &'static str,
    state: ProbeState,
    /// In seconds, if the source states a lifetime.
    expires_in: Option<u64>,
    detail: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ProbeState {
    Ok,
    Failed,
    Skipped,
}

pub async fn probe(specs: &SecretSpecs, policy: &Policy, dialer: Arc<Dialer>) -> Vec<ProbeResult> {
    let leases = Arc::new(LeaseManager::without_records(dialer));
    let keyring = SecretKeyring::new(&leases, specs, policy, None);
    let sandbox = Arc::new(Sandbox::anonymous());
    let probes = specs.secrets.iter().map(async |(name, spec)| {
        let (state, ends, detail) = match (skip_reason(spec, specs), keyring.entry(name)) {
            (None, Some(entry)) => match entry.lease(&sandbox).await {
                Ok(lease) => (ProbeState::Ok, lease.expires_at, None),
                Err(cause) => (ProbeState::Failed, None, Some(cause)),
            },
            (why, _) => (ProbeState::Skipped, None, why.map(Into::into)),
        };
        ProbeResult {
            name: name.clone(),
            source: spec.source.policy_key(),
            state,
            expires_in: ends.map(|ends| time_until(ends).as_secs_f64().round() as u64),
            detail,
        }
    });
    let probes = join_all(probes).await;
    leases.shutdown().await;
    probes
}

fn skip_reason(spec: &SecretSpec, specs: &SecretSpecs) -> Option<&'static str> {
    match &spec.source {
        _ if !spec.params.is_empty() => Some("it needs a sandbox's parameters"),
        SourceSpec::OAuth2(oauth2) if matches!(oauth2.flow, OAuth2Flow::RefreshToken(_)) => {
            Some("using a refresh token outside the gateway could spend it")
        }
        _ => (spec.needs.iter()).find_map(|need| skip_reason(specs.secrets.get(need)?, specs)),
    }
}

impl ProbeResult {
    pub fn failed(&self) -> bool {
        self.state == ProbeState::Failed
    }
}

impl fmt::Display for ProbeResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            ProbeState::Ok => "ok",
            ProbeState::Failed => "failed",
            ProbeState::Skipped => "skipped",
        };
        write!(f, "secret `{}` ({}): {state}", self.name, self.source)?;
        match (self.expires_in, &self.detail) {
            (_, Some(detail)) => write!(f, ": {detail}"),
            (Some(seconds), None) => {
                let life = humantime::format_duration(std::time::Duration::from_secs(seconds));
                write!(f, ", valid for {life}")
            }
            (None, None) => f.write_str(", with no stated end"),
        }
    }
}
