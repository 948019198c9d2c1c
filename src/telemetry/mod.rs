//! The audit log, Prometheus metrics and OTLP export.

pub mod audit;
pub mod metrics;
pub mod otlp;
