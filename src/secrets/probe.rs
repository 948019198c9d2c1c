//! `keystile check --live`: fetches each secret once, and revokes any that were minted.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::future::join_all;
use serde::Serialize;

use super::lease::{LeaseStore, time_until};
use super::{
    LeaseManager, OAuth2Flow, SecretKeyring, SecretName, SecretSpec, SecretSpecs, SourceSpec,
};
use crate::common::{Sandbox, Secret};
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

pub async fn probe(
    specs: &SecretSpecs,
    policy: &Policy,
    dialer: Arc<Dialer>,
    store: Option<Arc<LeaseStore>>,
) -> Vec<ProbeResult> {
    let leases = Arc::new(LeaseManager::without_telemetry(dialer, store));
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

/// Fetches one value for a command, without starting the policy's unrelated secrets.
pub async fn fetch_value(
    reference: &str,
    specs: &SecretSpecs,
    policy: &Policy,
    dialer: &Arc<Dialer>,
    store: &Arc<LeaseStore>,
) -> anyhow::Result<Secret> {
    let mut needed = specs.clone();
    needed.secrets.clear();
    let mut pending = vec![reference];
    while let Some((name, spec, _)) = pending.pop().and_then(|it| specs.resolve(it)) {
        if needed.secrets.insert(name.clone(), spec.clone()).is_none() {
            pending.extend(spec.needs.iter().map(|need| &**need));
        }
    }
    let leases = LeaseManager::without_telemetry(dialer.clone(), Some(store.clone()));
    let leases = Arc::new(leases);
    let keyring = SecretKeyring::new(&leases, &needed, policy, None);
    let value = async {
        let entry = keyring
            .entry(reference)
            .context("it is not in the policy")?;
        let lease = entry.lease(&Arc::new(Sandbox::anonymous())).await;
        lease.map_err(|cause| anyhow!(cause))?;
        anyhow::Ok(keyring.value(reference).await?)
    };
    let value = value.await;
    leases.shutdown().await;
    value.with_context(|| format!("cannot read `{reference}`"))
}

fn skip_reason(spec: &SecretSpec, specs: &SecretSpecs) -> Option<&'static str> {
    match &spec.source {
        SourceSpec::Supplied => Some("its value is given when a sandbox is created"),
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
