//! Diagnostics on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tracing_subscriber::filter::{Targets, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use crate::common::runtime::token_bucket::TokenBucket;
use crate::secrets::MISSING_TARGET;

/// While output is paused, log lines are dropped past the first of these buffer sizes, and
/// announcements past the second.
const MAX_BUFFERED_LOG: usize = 16 << 10;
const MAX_BUFFERED_ANNOUNCEMENTS: usize = 1 << 20;

/// `Some` while the sandboxed command is using the terminal.
static PAUSED: Mutex<Option<PausedOutput>> = Mutex::new(None);
static HIDES_MISSING: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct PausedOutput {
    text: Vec<u8>,
    dropped: usize,
}

/// Expects one whole log line in each write.
struct StderrLog;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

pub fn start(level: LogLevel) {
    let level = match level {
        LogLevel::Error => tracing::Level::ERROR,
        LogLevel::Warn => tracing::Level::WARN,
        LogLevel::Info => tracing::Level::INFO,
        LogLevel::Debug => tracing::Level::DEBUG,
    };
    // Log only this crate's events: libraries log headers, which may hold secrets.
    let ours = Targets::new().with_target("keystile", level);
    // Warnings are rate-limited, since a sandbox can cause them at will.
    let warnings = Mutex::new(TokenBucket::new(100, 5, Instant::now()));
    let bounded = dynamic_filter_fn(move |event, _| {
        if event.target() == MISSING_TARGET && HIDES_MISSING.load(Ordering::Relaxed) {
            return false;
        }
        *event.level() != tracing::Level::WARN || warnings.lock().take(Instant::now())
    });
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(|| StderrLog);
    let _ = tracing_subscriber::registry()
        .with(lines.with_filter(bounded))
        .with(ours)
        .try_init();
}

/// Prints a line at every log level.
pub fn announce(line: &str) {
    let line = format!("keystile: {line}\n");
    emit(line.as_bytes(), MAX_BUFFERED_ANNOUNCEMENTS);
}

/// Suppresses the warnings about missing secrets while the caller reports them itself.
pub fn hide_missing_secrets(hidden: bool) {
    HIDES_MISSING.store(hidden, Ordering::Relaxed);
}

/// If standard error is a terminal, buffers all lines until [`resume`] and returns true.
pub fn pause() -> bool {
    let is_terminal = io::stderr().is_terminal();
    *PAUSED.lock() = is_terminal.then(PausedOutput::default);
    is_terminal
}

pub fn resume() {
    let Some(PausedOutput { text, dropped }) = PAUSED.lock().take() else {
        return;
    };
    let _ = io::stderr().write_all(&text);
    if dropped > 0 {
        announce(&format!(
            "{dropped} more messages were dropped; send standard error to a file to keep them all"
        ));
    }
}

fn emit(line: &[u8], buffer_limit: usize) {
    if let Some(held) = &mut *PAUSED.lock() {
        match held.text.len() + line.len() <= buffer_limit {
            true => held.text.extend_from_slice(line),
            false => held.dropped += 1,
        }
        return;
    }
    super::stderr::write(line);
}

impl Write for StderrLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        emit(line, MAX_BUFFERED_LOG);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
