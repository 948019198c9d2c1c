//! Records, writes, change feeds and watermarks, as callers and backends exchange them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::StoreError;

/// How long a deletion stays in the change feed. A reader that asks later gets a full listing.
pub const TOMBSTONE_TTL_MS: i64 = 60_000;

#[derive(Clone, Debug, PartialEq)]
pub struct StoreEntry<T> {
    pub key: String,
    pub value: T,
    /// Differs after every write, even if the record was deleted in between.
    pub revision: u64,
    pub expires: Option<SystemTime>,
}

/// A position in the store's change feed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChangeCursor {
    /// A loss of data starts a new epoch, whose changes do not follow from those before.
    pub(super) epoch: u64,
    pub(super) revision: u64,
}

#[derive(Debug)]
pub struct StoreChanges<T> {
    pub cursor: ChangeCursor,
    /// `put` is a full listing: forget whatever it omits.
    pub complete: bool,
    pub put: Vec<StoreEntry<T>>,
    pub deleted: Vec<String>,
}

/// What must hold for a write to happen.
#[derive(Clone, Copy)]
pub enum Precondition {
    Anything,
    Absent,
    Present,
    Revision(u64),
}

pub struct StoreWrite {
    pub kind: &'static str,
    pub key: String,
    pub expect: Precondition,
    /// `None` deletes.
    pub value: Option<String>,
    pub expires: Option<SystemTime>,
}

/// Identifies a write. A store that has this write has all earlier ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Watermark {
    /// The revision at which the store began.
    pub first: u64,
    /// The connection that made the write, if known, so that another's write cannot be mistaken for
    /// it.
    pub writer: String,
    pub revision: u64,
}

/// Detects lost data: each call to a backend names the latest write that its caller has seen.
#[derive(Clone, Default)]
pub struct WatermarkCheck {
    pub seen: Watermark,
    /// Fail with `StoreError::Lost` if the store lacks the write `seen`, or has a loss flagged.
    pub is_strict: bool,
    /// The caller's epoch, as in `ChangeCursor`.
    pub epoch: u64,
}

pub struct LossStatus {
    pub latest: Watermark,
    /// The store has the write that the caller had seen.
    pub is_intact: bool,
    /// The revision at which a loss was flagged, until that is accepted.
    pub loss: Option<u64>,
}

/// A backend call's result, with the store's latest write.
pub type BackendResult<T> = Result<(T, Watermark), StoreError>;

impl Watermark {
    /// Nothing had been written, so nothing can be lost.
    pub fn is_blank(&self) -> bool {
        self.revision == self.first
    }
}

impl StoreWrite {
    pub fn put<T: Serialize>(
        kind: &'static str,
        key: &str,
        expect: Precondition,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<Self, StoreError> {
        let key = key.to_owned();
        match serde_json::to_string(value) {
            Ok(value) => Ok(Self {
                kind,
                key,
                expect,
                value: Some(value),
                expires,
            }),
            Err(_) => Err(StoreError::Record { kind, key }),
        }
    }

    pub fn delete(kind: &'static str, key: &str, expect: Precondition) -> Self {
        Self {
            kind,
            key: key.to_owned(),
            expect,
            value: None,
            expires: None,
        }
    }
}

/// The parser's message is dropped: it may quote the value, and a value may be a token.
pub fn decode<T: DeserializeOwned>(
    kind: &'static str,
    entry: StoreEntry<String>,
) -> Result<StoreEntry<T>, StoreError> {
    let (key, revision, expires) = (entry.key, entry.revision, entry.expires);
    match serde_json::from_str(&entry.value) {
        Ok(value) => Ok(StoreEntry {
            key,
            value,
            revision,
            expires,
        }),
        Err(_) => Err(StoreError::Record { kind, key }),
    }
}

/// Milliseconds since the Unix epoch.
pub fn millis(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(i64::MAX)
}

pub fn time(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0))
}
