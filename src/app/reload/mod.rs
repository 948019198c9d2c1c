//! Puts a policy in force, at the start and whenever its files have changed.

pub mod owners;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::PolicyValidator;
use crate::config::{Config, PolicySource, TeamHistory};
use crate::policy::{Boundary, Policy};
use crate::proxy::{Gateway, Snapshot};
use crate::secrets::{LeaseManager, SecretSpecs};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;
use watch::{DEBOUNCE_AFTER_SIGHUP, FileWatch, SettledFiles};

/// A broken policy may lack only a file that it names, so it is tried again this often.
const RETRY: Duration = Duration::from_millis(1500);

pub struct Reloader {
    pub source: PolicySource,
    pub validate_policy: PolicyValidator,
    pub gateway: Arc<Gateway>,
    pub leases: Arc<LeaseManager>,
    pub requested: Arc<Notify>,
}

/// What is kept of the policy in force, beside its snapshot.
pub struct ReloadState {
    watch: FileWatch,
    history: TeamHistory,
    secrets: SecretSpecs,
    named_boundary: Option<PathBuf>,
    boundaries: Vec<Boundary>,
    team_faults: Vec<String>,
}

impl ReloadState {
    pub fn of(config: &Config) -> Self {
        Self {
            watch: FileWatch::new(config.inputs.clone()),
            history: config.history.clone(),
            secrets: config.secrets.clone(),
            named_boundary: config.named_boundary.clone(),
            boundaries: config.policy.boundaries().to_vec(),
            team_faults: config.team_faults.iter().map(ToString::to_string).collect(),
        }
    }
}

impl Reloader {
    pub async fn run(self, mut current: ReloadState) {
        let (mut requested, mut failed_at) = (false, None::<Instant>);
        loop {
            let pause = if requested {
                DEBOUNCE_AFTER_SIGHUP
            } else {
                current.watch.interval()
            };
            let is_new_request =
                timeout(pause, self.requested.notified()).await.is_ok() && !requested;
            requested |= is_new_request;
            current.watch.poll().await;
            let Some(settled) = current.watch.settled(requested).filter(|_| !is_new_request) else {
                continue;
            };
            let is_asked = requested || current.watch.has_changed(&settled);
            if !is_asked && failed_at.is_none_or(|at| at.elapsed() < RETRY) {
                continue;
            }
            match self.load(&current, &settled).await {
                Ok(config) if watch::was_overtaken(&config.inputs, &settled) => continue,
                Ok(config) => {
                    self.install(config, &mut current);
                    failed_at = None;
                }
                Err(error) => {
                    if is_asked {
                        self.count_reload("error");
                        let cause = error.root_cause().to_string();
                        tracing::error!("the last good policy stays, since {error}:\n{cause}");
                        self.add_present_boundaries(&current).await;
                    }
                    self.gateway.metrics.policy_stale.set(1);
                    current.watch.failed_on(&settled);
                    failed_at = Some(Instant::now());
                }
            }
            requested = false;
        }
    }

    async fn load(&self, current: &ReloadState, settled: &SettledFiles) -> anyhow::Result<Config> {
        let (source, validate_policy) = (self.source.clone(), self.validate_policy.clone());
        let mut history = current.history.clone();
        history.settled = Some(settled.clone());
        let load = move || {
            let config = source
                .load_after(&history)
                .context("the new one is broken")?;
            validate_policy(&config).context("the new one was not taken")?;
            check_tests(&config).context("the new one was not taken")?;
            Ok(config)
        };
        spawn_blocking(load).await?
    }

    fn install(&self, config: Config, current: &mut ReloadState) {
        let gateway = &self.gateway;
        record_policy(
            &config,
            &current.team_faults,
            &gateway.audit,
            &gateway.metrics,
        );
        if config.history.owners != current.history.owners {
            owners::save(&gateway.store, &config);
        }
        let before = std::mem::replace(current, ReloadState::of(&config));
        current.watch = before.watch;
        current.watch.loaded(config.inputs);
        self.replace_snapshot(config.policy, &config.secrets);
        self.count_reload("ok");
        tracing::info!("policy reloaded, sha256 {}", config.sha256);
    }

    /// A boundary holds whatever becomes of the policy. So the last good policy gets the boundaries
    /// as they are now, and keeps those with which it was accepted.
    async fn add_present_boundaries(&self, current: &ReloadState) {
        let (source, named) = (self.source.clone(), current.named_boundary.clone());
        let load = move || source.load_boundaries(source.present_boundary().or(named).as_deref());
        let Ok(present) = spawn_blocking(load).await else {
            return;
        };
        for error in &present.errors {
            tracing::error!("every request is refused until the boundary is mended: {error}");
        }
        let snapshot = self.gateway.snapshot.load_full();
        if !(present.boundaries.is_empty() && snapshot.policy.boundaries().is_empty()) {
            let boundaries = [&current.boundaries[..], &present.boundaries].concat();
            let policy = snapshot.policy.clone().with_boundaries(boundaries);
            self.replace_snapshot(policy, &current.secrets);
        }
    }

    fn replace_snapshot(&self, policy: Policy, secrets: &SecretSpecs) {
        let Gateway {
            snapshot, dialer, ..
        } = &*self.gateway;
        let next = Snapshot::new(
            policy,
            secrets,
            dialer,
            &self.leases,
            Some(&snapshot.load()),
        );
        snapshot.store(Arc::new(next));
    }

    fn count_reload(&self, result: &str) {
        let reloads = &self.gateway.metrics.policy_reloads;
        reloads.with_label_values(&[result]).inc();
    }
}

/// Refuses a policy that is more open than one of its own tests expects. One that is stricter only
/// gets a warning, so that an urgent block takes effect.
pub fn check_tests(config: &Config) -> anyhow::Result<()> {
    let failures = config.tests.iter().filter_map(|test| {
        let why = test.too_open(&config.policy)?;
        Some(format!("\n  the test on {} {why}", test.place()))
    });
    let failures: String = failures.collect();
    anyhow::ensure!(
        failures.is_empty(),
        "the policy lets out what its own tests forbid; mend the rule or the test:{failures}"
    );
    Ok(())
}

/// Records the policy that is about to take effect in the log, the audit log and the metrics.
/// `known_faults` have been logged before.
pub fn record_policy(
    config: &Config,
    known_faults: &[String],
    audit: &audit::AuditLog,
    metrics: &Metrics,
) {
    let faults = config.team_faults.iter().map(ToString::to_string);
    for fault in faults.filter(|fault| !known_faults.contains(fault)) {
        tracing::error!("{fault}");
    }
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    for failure in config.failing_tests() {
        tracing::warn!("{failure}");
    }
    let teams = |keeps_last_good: bool| {
        let faults = config
            .team_faults
            .iter()
            .filter(|it| it.keeps_last_good == keeps_last_good);
        Vec::from_iter(faults.filter_map(|fault| fault.team.as_ref()))
    };
    let (sha256, stale, refused) = (&config.sha256, teams(true), teams(false));
    audit.record(
        "policy",
        &match config.team_faults.is_empty() {
            true => json!({ "sha256": sha256 }),
            false => json!({ "sha256": sha256, "stale_teams": stale, "refused_teams": refused }),
        },
    );
    metrics
        .policy_stale
        .set((!config.team_faults.is_empty()).into());
    metrics.policy_info.reset();
    metrics.policy_info.with_label_values(&[sha256]).set(1);
}
