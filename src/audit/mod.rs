//! The audit log: JSON Lines, written before a request leaves.
//!
//! Records queue here and one task writes them, so that many connections share a system call.

mod chain;
mod clock;
mod console;
mod flood;
mod keys;
pub mod reader;
mod record;
mod rotation;
mod sink;
pub mod verify;
mod writer;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

pub use console::{Line, print};
pub use keys::{PublicKey, SigningKey};
pub use record::{Id, MAX_PATH, Request, Response, Verdict};
pub use rotation::Rotation;
pub use sink::Destination;

use crate::refusal::Refusal;
use record::Fields;

/// While the log cannot be written, this much waits in memory; further records are counted as lost.
const MAX_QUEUED: usize = 4 * 1024 * 1024;

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    queued: Notify,
    healthy: AtomicBool,
    flood: Mutex<flood::Flood>,
    taps: Mutex<Vec<Tap>>,
}

type Tap = Box<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Default)]
struct Queue {
    /// Each entry's fields and closing brace, back to back. The writer adds the opening.
    text: Vec<u8>,
    entries: Vec<Entry>,
    lost: u64,
    clock: clock::Clock,
    /// A write has blocked for too long, so there is no point in waiting behind it.
    stuck: bool,
}

struct Entry {
    /// Zero stands for the checkpoint at shutdown.
    length: usize,
    /// Told once the record is written; dropped if it cannot be.
    waiter: Option<oneshot::Sender<()>>,
}

impl Log {
    pub fn open(
        destination: &Destination,
        key: SigningKey,
        rotation: Rotation,
    ) -> io::Result<Self> {
        let (sink, head) = sink::Sink::open(destination)?;
        let head = head.unwrap_or_else(chain::Head::new);
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            queued: Notify::new(),
            healthy: AtomicBool::new(true),
            flood: Mutex::default(),
            taps: Mutex::default(),
        });
        tokio::spawn(writer::run(shared.clone(), sink, head, key, rotation));
        Ok(Self(shared))
    }

    /// Queues a record at once. The future ends when the operating system has it.
    pub fn commit(&self, event: &str, fields: &impl Fields) -> Commit {
        let (waiter, written) = oneshot::channel();
        self.0.push(event, fields, Some(waiter));
        self.0.queued.notify_one();
        Commit(written)
    }

    /// Signs all that was recorded, as the process's last act.
    pub async fn close(&self) {
        let (waiter, written) = oneshot::channel();
        {
            let mut queue = self.0.queue.lock();
            if queue.stuck {
                return;
            }
            let waiter = Some(waiter);
            queue.entries.push(Entry { length: 0, waiter });
        }
        self.0.queued.notify_one();
        let _ = written.await;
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
        self.0.flood.lock().admit(client, Instant::now())
    }

    /// Writes out the counts of refusals that were not listed.
    pub fn note_unlisted(&self) {
        let counts = self.0.flood.lock().take_counts(Instant::now());
        for count in counts {
            self.note("refusals", &count);
        }
    }

    /// Shows `each_line` every record from now on, once it is written. It must not block.
    pub fn tap(&self, each_line: impl Fn(&[u8]) + Send + Sync + 'static) {
        self.0.taps.lock().push(Box::new(each_line));
    }

    pub fn is_healthy(&self) -> bool {
        self.0.healthy.load(Ordering::Relaxed)
    }
}

pub struct Commit(oneshot::Receiver<()>);

impl Future for Commit {
    type Output = Result<(), Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(cx)
            .map_err(|_| Refusal::AuditUnavailable)
    }
}

impl Shared {
    fn push(&self, event: &str, fields: &impl Fields, waiter: Option<oneshot::Sender<()>>) {
        let mut queue = self.queue.lock();
        if queue.text.len() > MAX_QUEUED || (queue.stuck && waiter.is_some()) {
            queue.lost += 1;
            return;
        }
        queue.push(event, fields, waiter);
    }
}

impl Queue {
    fn push(&mut self, event: &str, fields: &impl Fields, waiter: Option<oneshot::Sender<()>>) {
        let start = self.text.len();
        match self.serialize(event, fields) {
            Ok(()) => self.entries.push(Entry {
                length: self.text.len() - start,
                waiter,
            }),
            Err(_) => {
                self.text.truncate(start);
                self.lost += 1;
            }
        }
    }

    fn serialize(&mut self, event: &str, fields: &impl Fields) -> serde_json::Result<()> {
        let Self { text, clock, .. } = self;
        text.extend_from_slice(br#""time":""#);
        text.extend_from_slice(clock.now().as_bytes());
        text.extend_from_slice(br#"","event":""#);
        text.extend_from_slice(event.as_bytes());
        text.push(b'"');
        fields.write(text)
    }
}
