//! Exports audit records to an OpenTelemetry collector, as logs and spans over OTLP/HTTP.
//!
//! The audit log is authoritative. The export drops what it cannot deliver, and counts it.

mod headers;
mod protobuf;
mod records;
mod sender;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use memchr::memmem;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use headers::parse_lines as parse_headers;
pub use settings::{OtlpCollector, OtlpFlags, client_key_files, has_endpoint_variable};

use crate::common::runtime::tasks;
use crate::net::upstream::Dialer;
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;
use records::{JsonRecord, OpenSpans};
use sender::BatchSender;

const MAX_QUEUED: usize = 8192;
const MAX_BATCH: usize = 256;
const BATCH_DELAY: Duration = Duration::from_millis(200);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Signal {
    Logs,
    Traces,
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Self::Logs => "logs",
            Self::Traces => "traces",
        }
    }
}

pub struct OtlpExport {
    closing: CancellationToken,
    tasks: Vec<JoinHandle<()>>,
}

impl OtlpExport {
    /// Each signal has its own queue and task, so a slow collector of one does not delay the other.
    pub fn start(
        collector: OtlpCollector,
        dialer: Arc<Dialer>,
        log: &audit::AuditLog,
        metrics: &Metrics,
    ) -> anyhow::Result<Self> {
        let help = "Records and spans that did not reach the OTLP collector";
        let dropped = metrics.counters("otlp_dropped_total", help, &["signal"])?;
        let (closing, mut started) = (CancellationToken::new(), Vec::new());
        for exporter in collector.exporters {
            let signal = exporter.signal;
            let dropped = dropped.with_label_values(&[signal.name()]);
            let sender = BatchSender::new(exporter, &collector.resource, &dialer, dropped.clone())?;
            let (queue, queued) = mpsc::channel(MAX_QUEUED);
            log.tap(move |line| match queue.try_reserve() {
                Ok(permit) => permit.send(line.to_vec()),
                Err(_) if signal == Signal::Logs || is_request(line) => dropped.inc(),
                Err(_) => {}
            });
            let export = export(signal, sender, queued, closing.clone());
            started.push(tasks::spawn("OTLP export", export));
        }
        let tasks = started;
        Ok(Self { closing, tasks })
    }

    /// Waits briefly for queued records to be sent.
    pub async fn close(self) {
        self.closing.cancel();
        let _ = timeout(SHUTDOWN_TIMEOUT, join_all(self.tasks)).await;
    }
}

fn is_request(line: &[u8]) -> bool {
    memmem::find(line, br#""event":"request""#).is_some()
}

async fn export(
    signal: Signal,
    mut sender: BatchSender,
    mut queued: mpsc::Receiver<Vec<u8>>,
    closing: CancellationToken,
) {
    let (mut lines, mut open) = (Vec::new(), OpenSpans::default());
    loop {
        tokio::select! {
            count = queued.recv_many(&mut lines, MAX_BATCH) => if count == 0 {
                return;
            },
            () = closing.cancelled(), if !queued.is_closed() => queued.close(),
        }
        let mut items = Vec::new();
        for line in lines.drain(..) {
            if let Ok(record) = serde_json::from_slice::<JsonRecord>(&line) {
                items.extend(match signal {
                    Signal::Logs => Some(records::log_record(&record, &line)),
                    Signal::Traces => open.add(record, &sender.dropped),
                });
            }
            tokio::task::yield_now().await;
        }
        if !items.is_empty() {
            sender.send(items).await;
        }
        if queued.len() < MAX_BATCH && !closing.is_cancelled() {
            sleep(BATCH_DELAY).await;
        }
    }
}
