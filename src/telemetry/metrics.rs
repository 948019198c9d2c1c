//! Prometheus metrics. Every label value is ours or the policy's, never a sandbox's.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    Result, TextEncoder,
};

pub struct Metrics {
    registry: Registry,
    pub requests: IntCounterVec,
    pub bytes: IntCounterVec,
    pub sent_bytes: IntCounterVec,
    pub masked: IntCounterVec,
    pub leaks: IntCounterVec,
    pub added_latency: Histogram,
    pub connections: IntGauge,
    tasks: IntGauge,
    pub handshake_failures: IntCounter,
    pub secret_fetches: IntCounterVec,
    pub policy_reloads: IntCounterVec,
    pub policy_stale: IntGauge,
    pub policy_info: IntGaugeVec,
    pub audit_healthy: IntGauge,
    pub ca_expiry: IntGauge,
}

const LATENCY_BUCKETS: [f64; 10] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0,
];

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let counters = |name, help, labels: &[&str]| {
            add(&registry, IntCounterVec::new(opts(name, help), labels))
        };
        let gauges = |name, help, labels: &[&str]| {
            add(&registry, IntGaugeVec::new(opts(name, help), labels))
        };
        let counter = |name, help| add(&registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| add(&registry, IntGauge::with_opts(opts(name, help)));
        let histogram = |name, help| {
            let opts = HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into());
            add(&registry, Histogram::with_opts(opts))
        };
        let metrics = Self {
            requests: counters(
                "requests_total",
                "Requests, by verdict and by the code of any refusal.",
                &["role", "service", "verdict", "code"],
            )?,
            bytes: counters(
                "bytes_total",
                "Body and tunnel bytes of ended exchanges.",
                &["service", "direction"],
            )?,
            sent_bytes: counters(
                "sent_bytes_total",
                "URL, header, body and tunnel bytes that ended exchanges sent.",
                &["role", "service"],
            )?,
            masked: counters(
                "masked_total",
                "Secrets found in replies and withheld.",
                &["service"],
            )?,
            leaks: counters(
                "leaks_total",
                "Finds of the leak guard.",
                &["service", "kind", "action"],
            )?,
            added_latency: histogram(
                "added_latency_seconds",
                "From a request's arrival until it is ready to go upstream.",
            )?,
            connections: gauge("connections", "Open client connections.")?,
            tasks: gauge("tasks", "Live asynchronous tasks.")?,
            handshake_failures: counter(
                "handshake_failures_total",
                "Failed TLS handshakes with clients, most often for want of trust in the CA.",
            )?,
            secret_fetches: counters(
                "secret_fetches_total",
                "Reads of a secret from its source.",
                &["secret", "result"],
            )?,
            policy_reloads: counters(
                "policy_reloads_total",
                "Attempts to take a changed policy.",
                &["result"],
            )?,
            policy_stale: gauge(
                "policy_stale",
                "1 while the policy, a team's file or a boundary on disk is broken.",
            )?,
            policy_info: gauges("policy_info", "The policy in force.", &["sha256"])?,
            audit_healthy: gauge("audit_healthy", "1 while the audit log can be written.")?,
            ca_expiry: gauge(
                "ca_expiry_timestamp_seconds",
                "When the signing CA expires.",
            )?,
            registry: registry.clone(),
        };
        gauges("build_info", "The version that runs.", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        // Export these at zero, so that a rate query sees their first increment.
        for result in ["ok", "error"] {
            metrics.policy_reloads.with_label_values(&[result]);
        }
        Ok(metrics)
    }

    /// For a module that keeps metrics of its own.
    pub fn register<T: Collector + Clone + 'static>(&self, metric: Result<T>) -> Result<T> {
        add(&self.registry, metric)
    }

    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.register(IntCounterVec::new(opts(name, help), labels))
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<IntGauge> {
        self.register(IntGauge::with_opts(opts(name, help)))
    }

    pub fn render(&self) -> Result<String> {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.tasks.set(runtime.metrics().num_alive_tasks() as i64);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// Puts `keystile_` before the name.
pub fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("keystile")
}

fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
