//! The task that chains queued records and hands them to the operating system.
//!
//! It makes no call that touches the disk itself, since a frozen disk never returns one.

use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::LogState;
use super::queue::{QueuedRecord, RecordQueue};
use super::rotation::Rotation;
use super::sink::LogSink;
use crate::common::Refusal;
use crate::common::runtime::inline_io;
use crate::telemetry::audit::chain::{ChainHead, CheckpointReason, MAX_UNSIGNED};
use crate::telemetry::audit::keys::SigningKey;

const RETRY: Duration = Duration::from_millis(500);
/// A write that blocks for this long counts as failed until it ends.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const SIGN_EVERY: Duration = Duration::from_secs(5);
/// How often to check whether the file is full or was moved.
const CHECK_FILE_EVERY: Duration = Duration::from_secs(1);

struct LogWriter {
    shared: Arc<LogState>,
    sink: Arc<LogSink>,
    key: SigningKey,
    rotation: Rotation,
    /// The chain as of the last completely written record.
    head: ChainHead,
    /// A checkpoint that must come before any other record.
    due: Option<CheckpointReason>,
    /// The last checkpoint was a shutdown's, which only a start may follow.
    stopped: bool,
    torn: bool,
    lines: Vec<u8>,
    ends: Vec<LineEnd>,
    file_checked: Instant,
    written_since_check: u64,
    cannot_rotate: bool,
}

/// The writer's state once `lines` is written up to `offset`.
struct LineEnd {
    offset: usize,
    head: ChainHead,
    entries: usize,
    stopped: bool,
}

pub async fn run(
    shared: Arc<LogState>,
    sink: LogSink,
    head: ChainHead,
    key: SigningKey,
    rotation: Rotation,
) {
    let mut writer = LogWriter {
        shared: shared.clone(),
        torn: sink.torn,
        sink: Arc::new(sink),
        key,
        rotation,
        head,
        due: Some(CheckpointReason::Start),
        stopped: false,
        lines: Vec::new(),
        ends: Vec::new(),
        file_checked: Instant::now(),
        written_since_check: 0,
        cannot_rotate: false,
    };
    let mut batch = RecordQueue::default();
    let mut signing = tokio::time::interval(SIGN_EVERY);
    signing.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    signing.reset();
    loop {
        if shared.healthy.load(Ordering::Relaxed) {
            tokio::select! {
                () = shared.queued.notified() => {}
                _ = signing.tick() => if writer.head.unsigned > 0 {
                    writer.due.get_or_insert(CheckpointReason::Interval);
                },
            }
        } else {
            let _ = tokio::time::timeout(RETRY, shared.queued.notified()).await;
        }
        writer.rotate_if_needed().await;
        {
            let mut queue = writer.shared.queue.lock();
            mem::swap(&mut queue.text, &mut batch.text);
            mem::swap(&mut queue.entries, &mut batch.entries);
            batch.lost += mem::take(&mut queue.lost);
        }
        writer.flush(&mut batch).await;
    }
}

impl LogWriter {
    async fn rotate_if_needed(&mut self) {
        let step = self.rotation.max_size.map_or(u64::MAX, |max| max / 16);
        let is_time =
            self.written_since_check > step || self.file_checked.elapsed() > CHECK_FILE_EVERY;
        // The start checkpoint must come first, or another would sign an earlier process's records.
        if !is_time || self.due == Some(CheckpointReason::Start) {
            return;
        }
        (self.file_checked, self.written_since_check) = (Instant::now(), 0);
        let (sink, rotation) = (self.sink.clone(), self.rotation);
        let written = self.shared.quota.lock().total();
        let check = move || (sink.next_file(&rotation), sink.space(&rotation, written));
        let Ok((next, space)) = self.run_blocking(&mut [], check).await else {
            return;
        };
        self.shared.quota.lock().update_space(space);
        let known = mem::replace(&mut self.cannot_rotate, next.is_err());
        match next {
            Ok(Some(next)) => {
                // If this fails, the new file's first checkpoint signs the same records.
                self.due = Some(CheckpointReason::Rotate);
                self.append(&mut RecordQueue::default()).await;
                (self.torn, self.due) = (next.torn, Some(CheckpointReason::Continue));
                self.sink = Arc::new(next);
            }
            Err(error) if !known => tracing::warn!("cannot rotate the audit log: {error}"),
            _ => {}
        }
    }

    /// Leaves `batch` with no entries, and with the count of records still to be reported lost.
    async fn flush(&mut self, batch: &mut RecordQueue) {
        // After a failure, this record reports the gap and tests whether the log works again.
        let reports_gap = batch.lost > 0 || !self.shared.healthy.load(Ordering::Relaxed);
        if reports_gap {
            batch.push("audit_gap", &json!({ "lost": batch.lost }), None);
        }
        let (whole, failure) = self.append(batch).await;
        let mut offset = 0;
        for entry in batch.entries.drain(..whole) {
            if entry.refused {
                let record = batch.text.get(offset..offset + entry.length);
                retract(&self.shared, record.unwrap_or_default());
            }
            offset += entry.length;
            entry.waiter.map(|waiter| waiter.send(()));
        }
        if batch.entries.is_empty() {
            batch.lost = 0;
        } else {
            if reports_gap {
                batch.entries.pop();
            }
            self.requeue(batch, offset);
        }
        batch.text.clear();
        self.set_health(failure);
    }

    /// Returns how many entries were written completely. The chain advances by only those.
    async fn append(&mut self, batch: &mut RecordQueue) -> (usize, Option<io::Error>) {
        self.format(batch);
        let failure = self.write(&mut batch.entries).await.err();
        let taken = (failure.as_ref()).map_or(self.lines.len(), |&(taken, _)| taken);
        self.written_since_check += taken as u64;
        if let Some(last) = taken.checked_sub(1) {
            self.torn = self.lines.get(last) != Some(&b'\n');
        }
        // A record that lacks only its newline is whole: the next write supplies that.
        self.ends.retain(|end| end.offset <= taken + 1);
        for tap in self.shared.taps.lock().iter() {
            let mut start = 0;
            for end in &self.ends {
                let line = self.lines.get(start..end.offset).unwrap_or_default();
                tap(line.trim_ascii());
                start = end.offset;
            }
        }
        let mut whole = 0;
        if let Some(end) = self.ends.last() {
            (self.head, self.due, whole) = (end.head, None, end.entries);
            self.stopped = end.stopped;
        }
        (whole, failure.map(|(_, error)| error))
    }

    /// Fills `lines` and `ends`.
    fn format(&mut self, batch: &RecordQueue) {
        self.lines.clear();
        self.ends.clear();
        if self.torn {
            self.lines.push(b'\n');
        }
        let (mut head, mut due) = (self.head, self.due);
        let (mut rest, mut entries) = (batch.text.as_slice(), 0);
        let mut stopped = self.stopped;
        loop {
            let late =
                (stopped && entries < batch.entries.len()).then_some(CheckpointReason::Start);
            stopped = false;
            let full = (head.unsigned >= MAX_UNSIGNED).then_some(CheckpointReason::Interval);
            if let Some(reason) = due.take().or(full).or(late) {
                head.checkpoint(&mut self.lines, reason, &self.key);
            } else if let Some(entry) = batch.entries.get(entries) {
                entries += 1;
                match rest.split_off(..entry.length).unwrap_or_default() {
                    [] => {
                        head.checkpoint(&mut self.lines, CheckpointReason::Stop, &self.key);
                        stopped = true;
                    }
                    fields => head.record(&mut self.lines, fields),
                }
            } else {
                return;
            }
            let offset = self.lines.len();
            self.ends.push(LineEnd {
                offset,
                head,
                entries,
                stopped,
            });
        }
    }

    async fn write(&mut self, entries: &mut [QueuedRecord]) -> Result<(), (usize, io::Error)> {
        self.shared.syncer.check().map_err(|error| (0, error))?;
        if self.lines.is_empty() && !self.cannot_rotate {
            return Ok(());
        }
        let (sink, lines) = (self.sink.clone(), mem::take(&mut self.lines));
        let may_be_deleted = self.cannot_rotate;
        let write = move || match may_be_deleted && sink.is_deleted() {
            true => (Err((0, io::Error::other("its file was deleted"))), lines),
            false => (sink.write(&lines), lines),
        };
        let written;
        (written, self.lines) =
            (self.run_blocking(entries, write).await).map_err(|error| (0, error))?;
        self.shared.syncer.add(&self.sink);
        written
    }

    /// Runs `job` outside this task. If it takes too long, the waiters of `entries` and of the
    /// queue are refused.
    async fn run_blocking<T: Send + 'static>(
        &self,
        entries: &mut [QueuedRecord],
        job: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let mut job = inline_io::spawn(job);
        if let Ok(done) = tokio::time::timeout(WRITE_TIMEOUT, &mut job).await {
            return done.map_err(io::Error::other);
        }
        self.refuse_waiters(entries);
        let done = job.await;
        self.shared.queue.lock().stuck = false;
        done.map_err(io::Error::other)
    }

    fn refuse_waiters(&self, entries: &mut [QueuedRecord]) {
        self.set_health(Some(io::Error::other(match self.sink.is_file {
            true => "its disk does not answer",
            false => "its reader has stopped reading",
        })));
        let mut queue = self.shared.queue.lock();
        queue.stuck = true;
        (queue.text, queue.entries) = queue.drop_awaited(0);
        for entry in entries {
            entry.refused = entry.is_awaited();
            entry.waiter = None;
        }
    }

    /// Puts the unwritten records that nobody awaits back at the front of the queue.
    fn requeue(&self, batch: &mut RecordQueue, offset: usize) {
        let (text, entries) = batch.drop_awaited(offset);
        let mut queue = self.shared.queue.lock();
        queue.text.splice(..0, text);
        queue.entries.splice(..0, entries);
    }

    fn set_health(&self, error: Option<io::Error>) {
        let was_healthy = self.shared.healthy.swap(error.is_none(), Ordering::Relaxed);
        match (was_healthy, error) {
            (true, Some(error)) => {
                tracing::error!("cannot write the audit log, so requests are refused: {error}")
            }
            (false, None) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
    }
}

/// Queues a correction for a record that reached the log after its waiter was refused.
fn retract(shared: &LogState, record: &[u8]) {
    let Ok(Value::Object(mut fields)) = serde_json::from_slice(&[b"{", record].concat()) else {
        return;
    };
    fields.shift_remove("time");
    let event = fields.shift_remove("event").unwrap_or_default();
    match event.as_str() {
        Some("request") if fields.get("code").is_some_and(Value::is_null) => {
            let refusal = Refusal::AuditUnavailable;
            let response = json!({
                "id": fields.get("id"), "status": refusal.status().as_u16(), "bytes_up": 0,
                "bytes_down": 0, "duration_ms": WRITE_TIMEOUT.as_millis() as u64, "masked": 0,
                "code": refusal.code(),
            });
            shared.push("response", &response, None);
        }
        Some(event) if fields.contains_key("action") => {
            shared.push(event, &with_failed_action(fields.into()), None);
        }
        _ => return,
    }
    shared.queued.notify_one();
}

/// The same fields, with `_failed` after the action.
pub fn with_failed_action(mut fields: Value) -> Value {
    if let Some(Value::String(action)) = fields.get_mut("action") {
        action.push_str("_failed");
    }
    fields
}
