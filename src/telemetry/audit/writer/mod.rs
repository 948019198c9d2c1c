//! Appends to the audit log. Records are queued and one task writes them, so that many connections
//! share a system call.

mod disk_quota;
mod fsync;
mod queue;
mod refusal_limiter;
mod rotation;
mod sink;
mod task;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot};

pub use rotation::Rotation;
pub use sink::LogDestination;

use super::chain::ChainHead;
use super::keys::SigningKey;
use super::record::RecordFields;
use crate::common::Refusal;
use crate::common::runtime::tasks;
use queue::{QueuedRecord, RecordQueue};

/// While the log cannot be written, this much waits in memory; further records are counted as lost.
const MAX_QUEUED: usize = 4 * 1024 * 1024;
/// Added to a record's quota charge, for its chain fields and its `response` record.
const RECORD_OVERHEAD: u64 = 512;
/// The same, for a record that has no `response`.
const CHAIN_OVERHEAD: u64 = 128;
const QUICK_SUCCESSION: Duration = Duration::from_millis(5);
/// How long shutdown waits for the last sync.
const FINAL_SYNC_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct AuditLog(Arc<LogState>);

#[derive(Default)]
struct LogState {
    queue: Mutex<RecordQueue>,
    queued: Notify,
    last_batched: Mutex<Option<Instant>>,
    batch_quota: BatchQuota,
    healthy: AtomicBool,
    refusal_limiter: Mutex<refusal_limiter::RefusalLimiter>,
    quota: Mutex<disk_quota::DiskQuota>,
    syncer: fsync::Syncer,
    taps: Mutex<Vec<Tap>>,
}

/// The part of the queue that `commit_all` may fill, so that it cannot crowd out other records.
struct BatchQuota(Semaphore);

impl BatchQuota {
    const BYTES: usize = MAX_QUEUED / 4;
}

impl Default for BatchQuota {
    fn default() -> Self {
        Self(Semaphore::new(Self::BYTES))
    }
}

type Tap = Box<dyn Fn(&[u8]) + Send + Sync>;

impl AuditLog {
    pub fn open(
        destination: &LogDestination,
        key: SigningKey,
        rotation: Rotation,
    ) -> io::Result<Self> {
        let (sink, head) = sink::LogSink::open(destination)?;
        let head = head.unwrap_or_else(ChainHead::new);
        let mut quota = disk_quota::DiskQuota::default();
        quota.update_space(sink.space(&rotation, 0));
        let shared = Arc::new(LogState {
            healthy: AtomicBool::new(true),
            quota: Mutex::new(quota),
            ..LogState::default()
        });
        let writer = task::run(shared.clone(), sink, head, key, rotation);
        tasks::spawn("audit writer", writer);
        tasks::spawn("audit sync", fsync::run(shared.clone()));
        Ok(Self(shared))
    }

    /// Names this gateway in every later record.
    pub fn set_gateway_name(&self, name: &str) {
        self.0.queue.lock().gateway_field = format!(r#","gateway":{}"#, serde_json::json!(name));
    }

    /// Queues a record at once. The future ends when the operating system has it.
    pub fn commit(&self, event: &str, fields: &impl RecordFields) -> Commit {
        let (waiter, written) = oneshot::channel();
        self.0.push(event, fields, Some(waiter));
        self.0.queued.notify_one();
        Commit(written)
    }

    /// Like `commit`, and charges the record to the disk quota of `client`.
    pub fn commit_for(&self, client: &str, event: &str, fields: &impl RecordFields) -> Commit {
        let (waiter, written) = oneshot::channel();
        let length = self.0.push(event, fields, Some(waiter));
        self.0.queued.notify_one();
        (self.0.quota.lock()).charge(client, length as u64 + RECORD_OVERHEAD);
        Commit(written)
    }

    /// Returns when the operating system has all of `records`, which take about `size` bytes. They
    /// are charged to the disk quota of `client`, if there is one.
    pub async fn commit_all(
        &self,
        client: Option<&str>,
        event: &str,
        records: &[impl RecordFields + Sync],
        size: usize,
    ) -> Result<(), Refusal> {
        client.map_or(Ok(()), |client| self.check_disk_quota(client))?;
        let Some((last, others)) = records.split_last() else {
            return Ok(());
        };
        let size = size.min(BatchQuota::BYTES) as u32;
        let _permit = self.0.batch_quota.0.acquire_many(size).await;
        let (waiter, written) = oneshot::channel();
        let length = {
            let mut queue = self.0.queue.lock();
            if queue.text.len() > MAX_QUEUED || queue.stuck {
                queue.lost += records.len() as u64;
                return Err(Refusal::AuditUnavailable);
            }
            let start = queue.text.len();
            // Records are written in order, so the last one answers for all.
            (others.iter()).for_each(|record| queue.push(event, record, None));
            queue.push(event, last, Some(waiter));
            queue.text.len() - start
        };
        self.0.queued.notify_one();
        if let Some(client) = client {
            let overhead = records.len() as u64 * CHAIN_OVERHEAD;
            (self.0.quota.lock()).charge(client, length as u64 + overhead);
        }
        Commit(written).await
    }

    /// Refuses a sandbox whose records have used up its disk quota.
    pub fn check_disk_quota(&self, sandbox_id: &str) -> Result<(), Refusal> {
        match self.0.quota.lock().is_exceeded(sandbox_id) && self.is_healthy() {
            true => Err(Refusal::Overloaded(
                "this sandbox's records have filled its share of the audit log's disk".into(),
            )),
            false => Ok(()),
        }
    }

    /// Records that a change which was committed in advance has failed.
    pub fn retract(&self, event: &str, fields: serde_json::Value) {
        self.record(event, &task::with_failed_action(fields));
    }

    /// Writes the final checkpoint and syncs the file, at shutdown.
    pub async fn close(&self) {
        let (waiter, written) = oneshot::channel();
        {
            let mut queue = self.0.queue.lock();
            if queue.stuck {
                return;
            }
            queue.entries.push(QueuedRecord::new(0, Some(waiter)));
        }
        self.0.queued.notify_one();
        let _ = written.await;
        let _ = tokio::time::timeout(FINAL_SYNC_TIMEOUT, fsync::sync(&self.0)).await;
    }

    /// Records something that has already happened. It waits in memory if the log is down.
    pub fn record(&self, event: &str, fields: &impl RecordFields) {
        self.0.push(event, fields, None);
        self.0.queued.notify_one();
    }

    /// Like `record`. While they come in quick succession, each goes out with the next write or
    /// `flush`.
    pub fn record_batched(&self, event: &str, fields: &impl RecordFields) {
        self.0.push(event, fields, None);
        let now = Instant::now();
        let last = self.0.last_batched.lock().replace(now);
        if last.is_none_or(|last| now.duration_since(last) > QUICK_SUCCESSION) {
            self.0.queued.notify_one();
        }
    }

    pub fn flush(&self) {
        if !self.0.queue.lock().entries.is_empty() {
            self.0.queued.notify_one();
        }
    }

    /// Whether the next refusal of `client` gets a record of its own. If not, it is counted.
    pub fn should_record_refusal(&self, client: &str) -> bool {
        let is_over_quota = self.0.quota.lock().is_exceeded(client);
        let mut limiter = self.0.refusal_limiter.lock();
        limiter.allow(client, is_over_quota, Instant::now())
    }

    /// Records the counts of suppressed refusals.
    pub fn record_suppressed(&self) {
        let counts = self.0.refusal_limiter.lock().take_counts(Instant::now());
        for count in counts {
            self.record("refusals", &count);
        }
    }

    /// Also records the counts that are being held back for a client over its disk quota.
    pub fn record_all_suppressed(&self) {
        self.0.refusal_limiter.lock().release();
        self.record_suppressed();
    }

    /// Calls `each_line` with every later record, once it is written. The callback must not block.
    pub fn tap(&self, each_line: impl Fn(&[u8]) + Send + Sync + 'static) {
        self.0.taps.lock().push(Box::new(each_line));
    }

    pub fn is_healthy(&self) -> bool {
        self.0.healthy.load(Ordering::Relaxed)
    }
}

/// Resolves when a queued record has been written, or cannot be.
#[must_use = "await the record before acting on it, or call `detach`"]
pub struct Commit(oneshot::Receiver<()>);

impl Commit {
    /// Leaves the record queued without waiting for it to be written.
    pub fn detach(self) {}
}

impl Future for Commit {
    type Output = Result<(), Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let written = Pin::new(&mut self.0).poll(cx);
        written.map_err(|_| Refusal::AuditUnavailable)
    }
}

impl LogState {
    /// Returns the length of what it queued.
    fn push(
        &self,
        event: &str,
        fields: &impl RecordFields,
        waiter: Option<oneshot::Sender<()>>,
    ) -> usize {
        let mut queue = self.queue.lock();
        if queue.text.len() > MAX_QUEUED || (queue.stuck && waiter.is_some()) {
            queue.lost += 1;
            return 0;
        }
        let start = queue.text.len();
        queue.push(event, fields, waiter);
        queue.text.len() - start
    }
}
