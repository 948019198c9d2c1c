//! The audit log: JSON Lines, written before a request leaves.
//!
//! Records queue here and one task writes them, so that many connections share a system call.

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
use tokio::sync::{Notify, oneshot};

pub use rotation::Rotation;
pub use sink::Destination;

use super::chain::Head;
use super::keys::SigningKey;
use super::record::Fields;
use crate::common::refusal::Refusal;
use crate::common::runtime::tasks;
use queue::{Entry, Queue};

/// While the log cannot be written, this much waits in memory; further records are counted as lost.
const MAX_QUEUED: usize = 4 * 1024 * 1024;
/// About what the chain adds to a request's record, and all of its `response` record.
const CHARGED_BESIDE: u64 = 512;
/// How long the end waits for the disk.
const LAST_SYNC: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    queued: Notify,
    healthy: AtomicBool,
    flood: Mutex<refusal_limiter::Flood>,
    quota: Mutex<disk_quota::Quota>,
    syncer: fsync::Syncer,
    taps: Mutex<Vec<Tap>>,
}

type Tap = Box<dyn Fn(&[u8]) + Send + Sync>;

impl Log {
    pub fn open(
        destination: &Destination,
        key: SigningKey,
        rotation: Rotation,
    ) -> io::Result<Self> {
        let (sink, head) = sink::Sink::open(destination)?;
        let head = head.unwrap_or_else(Head::new);
        let mut quota = disk_quota::Quota::default();
        quota.measured(sink.space(&rotation, 0));
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            queued: Notify::new(),
            healthy: AtomicBool::new(true),
            flood: Mutex::default(),
            quota: Mutex::new(quota),
            syncer: fsync::Syncer::default(),
            taps: Mutex::default(),
        });
        let writer = task::run(shared.clone(), sink, head, key, rotation);
        tasks::spawn("audit writer", writer);
        tasks::spawn("audit sync", fsync::run(shared.clone()));
        Ok(Self(shared))
    }

    /// Queues a record at once. The future ends when the operating system has it.
    pub fn commit(&self, event: &str, fields: &impl Fields) -> Commit {
        let (waiter, written) = oneshot::channel();
        self.0.push(event, fields, Some(waiter));
        self.0.queued.notify_one();
        Commit(written)
    }

    /// The same for a record that `client` causes, and which counts towards its share of the disk.
    pub fn commit_for(&self, client: &str, event: &str, fields: &impl Fields) -> Commit {
        let (waiter, written) = oneshot::channel();
        let length = self.0.push(event, fields, Some(waiter));
        self.0.queued.notify_one();
        (self.0.quota.lock()).charge(client, length as u64 + CHARGED_BESIDE);
        Commit(written)
    }

    /// Refuses a sandbox whose records have filled its share of the disk.
    pub fn check_share(&self, sandbox_id: &str) -> Result<(), Refusal> {
        match self.0.quota.lock().is_spent(sandbox_id) && self.is_healthy() {
            true => Err(Refusal::Overloaded(
                "this sandbox's records have filled its share of the audit log's disk".into(),
            )),
            false => Ok(()),
        }
    }

    /// Says that a change which was committed ahead of time could not be made after all.
    pub fn retract(&self, event: &str, fields: serde_json::Value) {
        self.note(event, &task::failed(fields));
    }

    /// Signs all that was recorded and has it put on disk, as the process's last act.
    pub async fn close(&self) {
        let (waiter, written) = oneshot::channel();
        {
            let mut queue = self.0.queue.lock();
            if queue.stuck {
                return;
            }
            queue.entries.push(Entry::new(0, Some(waiter)));
        }
        self.0.queued.notify_one();
        let _ = written.await;
        let _ = tokio::time::timeout(LAST_SYNC, fsync::sync(&self.0)).await;
    }

    /// Records something that has already happened. It waits in memory if the log is down.
    pub fn note(&self, event: &str, fields: &impl Fields) {
        self.note_later(event, fields);
        self.0.queued.notify_one();
    }

    /// The same, but it is written only with another record or at a `flush`.
    pub fn note_later(&self, event: &str, fields: &impl Fields) {
        self.0.push(event, fields, None);
    }

    pub fn flush(&self) {
        if !self.0.queue.lock().entries.is_empty() {
            self.0.queued.notify_one();
        }
    }

    /// Whether `client` may have one more refusal listed. If not, it is counted.
    pub fn lists_refusal_of(&self, client: &str) -> bool {
        let is_spent = self.0.quota.lock().is_spent(client);
        self.0.flood.lock().admit(client, is_spent, Instant::now())
    }

    /// Writes out the counts of refusals that were not listed.
    pub fn note_unlisted(&self) {
        let counts = self.0.flood.lock().take_counts(Instant::now());
        for count in counts {
            self.note("refusals", &count);
        }
    }

    /// The same with those that would wait for their minute to pass.
    pub fn note_all_unlisted(&self) {
        self.0.flood.lock().release();
        self.note_unlisted();
    }

    /// Shows `each_line` every record from now on, once it is written. It must not block.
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
        Pin::new(&mut self.0)
            .poll(cx)
            .map_err(|_| Refusal::AuditUnavailable)
    }
}

impl Shared {
    /// Returns the length of what it queued.
    fn push(
        &self,
        event: &str,
        fields: &impl Fields,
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
