//! Reloads a changed policy once it has stopped changing: half a file can be a valid, wider policy.
//!
//! Contents are polled, since file watchers miss the symlink swaps of Kubernetes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::common::text;
use crate::config::{self, Config, Verdict};
use crate::proxy::{Gateway, Snapshot};
use crate::secrets::LeaseManager;
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

const POLL: Duration = Duration::from_millis(500);
const DEBOUNCE: Duration = Duration::from_secs(1);
/// The shorter wait after SIGHUP, whose sender vouches that the file is complete.
const DEBOUNCE_AFTER_SIGHUP: Duration = Duration::from_millis(100);
/// Above the policy's own size limit, so any file too large to hash also fails to load.
const MAX_READ: u64 = 16 * 1024 * 1024;

/// Each file's SHA-256; zeros for one that cannot be read.
type FileDigests = Vec<(PathBuf, [u8; 32])>;

pub struct Reloader {
    pub source: config::PolicySource,
    pub validate_policy: super::PolicyValidator,
    pub gateway: Arc<Gateway>,
    pub leases: Arc<LeaseManager>,
    pub requested: Arc<Notify>,
}

impl Reloader {
    pub async fn run(self, mut tried: FileDigests) {
        let mut stale = false;
        loop {
            let mut requested = timeout(POLL, self.requested.notified()).await.is_ok();
            let mut seen = read_digests(&tried).await;
            // A broken policy may lack only a file that it names, so it is tried again.
            if !requested && !stale && seen == tried {
                continue;
            }
            loop {
                if !requested {
                    requested = timeout(DEBOUNCE, self.requested.notified()).await.is_ok();
                }
                sleep(DEBOUNCE_AFTER_SIGHUP).await;
                let before = std::mem::replace(&mut seen, read_digests(&tried).await);
                if before == seen {
                    break;
                }
            }
            let (source, validate_policy) = (self.source.clone(), self.validate_policy.clone());
            let load = move || {
                let config = source.load().context("the new one is broken")?;
                validate_policy(&config).context("the new one was not taken")?;
                check_tests(&config).context("the new one was not taken")?;
                anyhow::Ok(config)
            };
            let Ok(loaded) = spawn_blocking(load).await else {
                return;
            };
            let differs =
                |(path, digest): &(_, _)| seen.iter().any(|(p, d)| p == path && d != digest);
            match loaded {
                // A file changed while the policy was loading.
                Ok(config) if config.files.iter().any(differs) => continue,
                Ok(config) => {
                    tried = self.install(config);
                    stale = false;
                }
                Err(error) => {
                    if requested || seen != tried {
                        self.count_reload("error");
                        let cause = error.root_cause();
                        tracing::error!("the last good policy stays, since {error}:\n{cause}");
                    }
                    tried = seen;
                    stale = true;
                }
            }
            self.gateway.metrics.policy_stale.set(stale.into());
        }
    }

    fn install(&self, config: Config) -> FileDigests {
        let gateway = &self.gateway;
        record_policy(&config, &gateway.audit, &gateway.metrics);
        let next = Snapshot::new(
            config.policy,
            &config.secrets,
            &gateway.dialer,
            &self.leases,
            Some(&gateway.snapshot.load()),
        );
        gateway.snapshot.store(Arc::new(next));
        self.count_reload("ok");
        tracing::info!("policy reloaded, sha256 {}", config.sha256);
        config.files
    }

    fn count_reload(&self, result: &str) {
        let reloads = &self.gateway.metrics.policy_reloads;
        reloads.with_label_values(&[result]).inc();
    }
}

/// Refuses a policy that is more open than one of its own tests expects. One that is stricter only
/// gets a warning, so that an urgent block takes effect.
pub fn check_tests(config: &Config) -> anyhow::Result<()> {
    let openness = |verdict| match verdict {
        Verdict::Deny => 0,
        Verdict::Ask => 1,
        Verdict::Allow | Verdict::Observe => 2,
    };
    let failures = config.tests.iter().filter_map(|test| {
        let outcome = test.dry_run.judge(&config.policy, &test.sandbox);
        let (line, expected, verdict) = (test.line, test.expect, outcome.verdict());
        let by = outcome.rule().map(|rule| format!(" by {rule}"));
        let by = by.unwrap_or_default();
        (openness(verdict) > openness(expected)).then(|| {
            format!("\n  the test on line {line} expects {expected} and gets {verdict}{by}")
        })
    });
    let failures: String = failures.collect();
    anyhow::ensure!(
        failures.is_empty(),
        "the policy lets out what its own tests forbid; mend the rule or the test:{failures}"
    );
    Ok(())
}

/// Records the policy that is about to take effect in the log, the audit log and the metrics.
pub fn record_policy(config: &Config, audit: &audit::AuditLog, metrics: &Metrics) {
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    for failure in config.failing_tests() {
        tracing::warn!("{failure}");
    }
    audit.record("policy", &json!({ "sha256": config.sha256 }));
    metrics.policy_info.reset();
    let info = metrics.policy_info.with_label_values(&[&config.sha256]);
    info.set(1);
}

async fn read_digests(files: &FileDigests) -> FileDigests {
    let mut files = files.clone();
    let read = spawn_blocking(move || {
        for (path, file_digest) in &mut files {
            *file_digest = sha256(path).unwrap_or_default();
        }
        files
    });
    read.await.unwrap_or_default()
}

fn sha256(path: &Path) -> Option<[u8; 32]> {
    let bytes = text::read_bytes(path, MAX_READ).ok()?;
    digest(&SHA256, &bytes).as_ref().try_into().ok()
}
