//! The records that wait to be written, already serialized.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::oneshot;

use crate::telemetry::audit::record::RecordFields;

#[derive(Default)]
pub struct RecordQueue {
    /// Each entry's fields and closing brace, back to back. The writer adds the opening.
    pub text: Vec<u8>,
    pub entries: Vec<QueuedRecord>,
    pub lost: u64,
    /// The `gateway` field of every record, behind a comma, or nothing.
    pub gateway_field: String,
    clock: TimestampCache,
    /// A write has blocked for too long, so there is no point in waiting behind it.
    pub stuck: bool,
}

pub struct QueuedRecord {
    /// Zero stands for the checkpoint at shutdown.
    pub length: usize,
    /// Notified once the record is written, and dropped if it cannot be.
    pub waiter: Option<oneshot::Sender<()>>,
    /// The waiter was refused during a blocked write, so the recorded action did not happen.
    pub refused: bool,
}

impl QueuedRecord {
    pub fn new(length: usize, waiter: Option<oneshot::Sender<()>>) -> Self {
        Self {
            length,
            waiter,
            refused: false,
        }
    }

    /// False once the waiter is dropped: its closing record follows, so this one must be kept.
    pub fn is_awaited(&self) -> bool {
        self.refused || (self.waiter.as_ref()).is_some_and(|waiter| !waiter.is_closed())
    }
}

impl RecordQueue {
    pub fn push(
        &mut self,
        event: &str,
        fields: &impl RecordFields,
        waiter: Option<oneshot::Sender<()>>,
    ) {
        let start = self.text.len();
        match self.serialize(event, fields) {
            Ok(()) => (self.entries).push(QueuedRecord::new(self.text.len() - start, waiter)),
            Err(_) => {
                self.text.truncate(start);
                self.lost += 1;
            }
        }
    }

    /// Drains the entries, whose text begins at `offset`, and returns those that nobody awaits. The
    /// awaited ones count as lost, and their waiters are refused.
    pub fn drop_awaited(&mut self, offset: usize) -> (Vec<u8>, Vec<QueuedRecord>) {
        let mut rest = self.text.get(offset..).unwrap_or_default();
        let (mut text, mut entries) = (Vec::new(), Vec::new());
        for entry in self.entries.drain(..) {
            let record = rest.split_off(..entry.length).unwrap_or_default();
            if entry.is_awaited() {
                self.lost += 1;
            } else {
                text.extend(record);
                entries.push(entry);
            }
        }
        (text, entries)
    }

    fn serialize(&mut self, event: &str, fields: &impl RecordFields) -> serde_json::Result<()> {
        let Self {
            text,
            clock,
            gateway_field,
            ..
        } = self;
        text.extend_from_slice(br#""time":""#);
        text.extend_from_slice(clock.now().as_bytes());
        text.extend_from_slice(br#"","event":""#);
        text.extend_from_slice(event.as_bytes());
        text.push(b'"');
        text.extend_from_slice(gateway_field.as_bytes());
        fields.write(text)
    }
}

/// Caches the formatted time, since a busy gateway writes many records in one millisecond.
#[derive(Default)]
struct TimestampCache {
    milliseconds: Option<u128>,
    text: String,
}

impl TimestampCache {
    fn now(&mut self) -> &str {
        let now = SystemTime::now();
        let since_epoch = now.duration_since(UNIX_EPOCH).unwrap_or_default();
        let milliseconds = Some(since_epoch.as_millis());
        if milliseconds != self.milliseconds {
            self.milliseconds = milliseconds;
            self.text.clear();
            let _ = write!(self.text, "{}", humantime::format_rfc3339_millis(now));
        }
        &self.text
    }
}
