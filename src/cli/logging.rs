//! Diagnostics on standard error.

use std::io::Write;
use std::time::Instant;

use parking_lot::Mutex;
use tracing_subscriber::filter::{Targets, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use crate::rate::Bucket;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

pub fn start(level: Level) {
    let level = match level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    // Our own events only: libraries print headers, and so secrets, in theirs.
    let ours = Targets::new().with_target("keystile", level);
    // A sandbox can cause warnings at will.
    let warnings = Mutex::new(Bucket::new(100, 5, Instant::now()));
    let bounded = dynamic_filter_fn(move |event, _| {
        *event.level() != tracing::Level::WARN || warnings.lock().take(Instant::now())
    });
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    let _ = tracing_subscriber::registry()
        .with(lines.with_filter(bounded))
        .with(ours)
        .try_init();
}

/// A line that shows whatever the level.
pub fn announce(line: &str) {
    let _ = std::io::stderr().write_all(format!("keystile: {line}\n").as_bytes());
}
