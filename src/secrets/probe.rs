//! `keystile check --live`: fetches each secret once, and revokes any that were minted.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;

use super::lease::left;
use super::{Flow, Keyring, Leases, Name, Source, Spec, Specs};
use crate::common::sandbox::Sandbox;
use crate::net::upstream::Dialer;
use crate::policy::Policy;

/// The result for one secret. It never holds the value.
#[derive(Serialize)]
pub struct Probe {
    name: Name,
    source: &'static str,
    state: State,
    /// In seconds, if the source states a lifetime.
    expires_in: Option<u64>,
    detail: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    Failed,
    Skipped,
}

pub async fn probe(specs: &Specs, policy: &Policy, dialer: Arc<Dialer>) -> Vec<Probe> {
    let leases = Arc::new(Leases::unrecorded(dialer));
    let keyring = Keyring::new(&leases, specs, policy, None);
    let sandbox = Arc::new(Sandbox::anonymous());
    let probes = specs.secrets.iter().map(async |(name, spec)| {
        let (state, ends, detail) = match (why_not(spec, specs), keyring.entry(name)) {
            (None, Some(entry)) => match entry.lease(&sandbox).await {
                Ok(lease) => (State::Ok, lease.ends, None),
                Err(cause) => (State::Failed, None, Some(cause)),
            },
            (why, _) => (State::Skipped, None, why.map(Into::into)),
        };
        Probe {
            name: name.clone(),
            source: spec.source.key(),
            state,
            expires_in: ends.map(|ends| left(ends).as_secs_f64().round() as u64),
            detail,
        }
    });
    let probes = join_all(probes).await;
    leases.shutdown().await;
    probes
}

fn why_not(spec: &Spec, specs: &Specs) -> Option<&'static str> {
    match &spec.source {
        _ if !spec.params.is_empty() => Some("it needs a sandbox's parameters"),
        Source::OAuth2(oauth2) if matches!(oauth2.flow, Flow::RefreshToken(_)) => {
            Some("using a refresh token outside the gateway could spend it")
        }
        _ => (spec.needs.iter()).find_map(|need| why_not(specs.secrets.get(need)?, specs)),
    }
}

impl Probe {
    pub fn failed(&self) -> bool {
        self.state == State::Failed
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            State::Ok => "ok",
            State::Failed => "failed",
            State::Skipped => "skipped",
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
