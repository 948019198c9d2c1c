//! The task that numbers queued records and hands them to the operating system.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::json;

use super::sink::Sink;
use super::{Entry, Queue, Shared};

const RETRY: Duration = Duration::from_millis(500);
/// A write that blocks for this long counts as failed until it ends.
const STUCK: Duration = Duration::from_secs(5);

struct Writer {
    shared: Arc<Shared>,
    sink: Arc<Sink>,
    instance: String,
    /// The number of the last record that was written whole.
    seq: u64,
    torn: bool,
    lines: Vec<u8>,
}

pub async fn run(shared: Arc<Shared>, sink: Sink) {
    let mut writer = Writer {
        shared,
        torn: sink.torn,
        sink: Arc::new(sink),
        instance: format!("{:016x}", fastrand::u64(..)),
        seq: 0,
        lines: Vec::new(),
    };
    let mut batch = Queue::default();
    loop {
        let queued = writer.shared.queued.notified();
        if writer.shared.healthy.load(Ordering::Relaxed) {
            queued.await;
        } else {
            let _ = tokio::time::timeout(RETRY, queued).await;
        }
        {
            let mut queue = writer.shared.queue.lock();
            mem::swap(&mut queue.text, &mut batch.text);
            mem::swap(&mut queue.entries, &mut batch.entries);
            batch.lost += mem::take(&mut queue.lost);
        }
        writer.flush(&mut batch).await;
    }
}

impl Writer {
    /// Leaves `batch` with no entries, and with the count of records still to be reported lost.
    async fn flush(&mut self, batch: &mut Queue) {
        // After a failure, this record tells of the gap and tests whether the log is back.
        let reports_gap = batch.lost > 0 || !self.shared.healthy.load(Ordering::Relaxed);
        if reports_gap {
            batch.push("audit_gap", &json!({ "lost": batch.lost }), None);
        }
        let ends = self.format(batch);
        let failure = self.write(&mut batch.entries).await.err();
        let taken = failure
            .as_ref()
            .map_or(self.lines.len(), |&(taken, _)| taken);
        if let Some(last) = taken.checked_sub(1) {
            self.torn = self.lines.get(last) != Some(&b'\n');
        }
        // A record that lacks only its newline is whole: the next write supplies that.
        let whole = ends.partition_point(|&end| end <= taken);
        self.seq += whole as u64;
        for tap in self.shared.taps.lock().iter() {
            let lines = self
                .lines
                .split(|&byte| byte == b'\n')
                .filter(|line| !line.is_empty());
            lines.take(whole).for_each(tap);
        }
        let mut offset = 0;
        for entry in batch.entries.drain(..whole) {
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
        self.set_health(failure.map(|(_, error)| error));
    }

    /// Fills `lines`, and returns where each record ends.
    fn format(&mut self, batch: &Queue) -> Vec<usize> {
        self.lines.clear();
        if self.torn {
            self.lines.push(b'\n');
        }
        let mut rest = batch.text.as_slice();
        let mut ends = Vec::with_capacity(batch.entries.len());
        for (entry, seq) in batch.entries.iter().zip(self.seq + 1..) {
            let _ = write!(
                self.lines,
                r#"{{"v":1,"instance":"{}","seq":{seq},"#,
                self.instance
            );
            self.lines
                .extend(rest.split_off(..entry.length).unwrap_or_default());
            ends.push(self.lines.len());
            self.lines.push(b'\n');
        }
        ends
    }

    async fn write(&mut self, entries: &mut [Entry]) -> Result<(), (usize, io::Error)> {
        if !self.sink.may_block {
            return self.sink.write(&self.lines);
        }
        let (sink, lines) = (self.sink.clone(), self.lines.clone());
        let mut write = tokio::task::spawn_blocking(move || sink.write(&lines));
        let done = match tokio::time::timeout(STUCK, &mut write).await {
            Ok(done) => done,
            Err(_) => {
                self.give_up_waiting(entries);
                let done = write.await;
                self.shared.queue.lock().stuck = false;
                done
            }
        };
        done.unwrap_or_else(|error| Err((0, error.into())))
    }

    fn give_up_waiting(&self, entries: &mut [Entry]) {
        self.set_health(Some(io::Error::other("its reader has stopped reading")));
        let mut queue = self.shared.queue.lock();
        queue.stuck = true;
        for entry in entries.iter_mut().chain(&mut queue.entries) {
            entry.waiter = None;
        }
    }

    /// Puts what has already happened back at the head of the queue. Requests that wait on their
    /// record are refused instead.
    fn requeue(&self, batch: &mut Queue, offset: usize) {
        let mut rest = batch.text.get(offset..).unwrap_or_default();
        let (mut text, mut entries) = (Vec::new(), Vec::new());
        for entry in batch.entries.drain(..) {
            let record = rest.split_off(..entry.length).unwrap_or_default();
            if entry.waiter.is_some() {
                batch.lost += 1;
            } else {
                text.extend(record);
                entries.push(entry);
            }
        }
        let mut queue = self.shared.queue.lock();
        queue.text.splice(..0, text);
        queue.entries.splice(..0, entries);
    }

    fn set_health(&self, error: Option<io::Error>) {
        match (
            self.shared.healthy.swap(error.is_none(), Ordering::Relaxed),
            error,
        ) {
            (true, Some(error)) => {
                tracing::error!("cannot write the audit log, so requests are refused: {error}")
            }
            (false, None) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
    }
}
