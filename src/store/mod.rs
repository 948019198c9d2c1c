//! State that outlasts a process and is shared between processes: JSON records by kind and key.
//!
//! A backend offers a read, a conditional write and a feed of changes. Everything else is built on
//! those three, so that it behaves alike on every backend.

mod embedded;
mod link;
mod location;
mod lock;
mod presence;
mod remote;
mod schema;
#[cfg(test)]
pub mod tests;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::rate::Bucket;
use crate::refusal::Refusal;
use crate::text;
use embedded::Embedded;
pub use location::Location;
use remote::Remote;

/// How long a deletion can be learnt of. Whoever asks later gets a full listing.
const MEMORY_MS: i64 = 60_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the store {} {why}", path.display())]
    File { path: PathBuf, why: String },
    #[error("--store: {0}")]
    Setting(String),
    #[error("the store cannot be used: {0}")]
    Unavailable(String),
    #[error("the store's {kind} record `{}` is not readable", text::printable(key))]
    Record { kind: &'static str, key: String },
}

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    owner: String,
    backend: Backend,
}

enum Backend {
    Embedded(Embedded),
    Remote(Remote),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry<T> {
    pub key: String,
    pub value: T,
    /// Differs after every write, even if the record was deleted in between.
    pub revision: u64,
}

/// A place in the store's history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cursor {
    /// Revisions of different epochs cannot be compared.
    epoch: u64,
    revision: u64,
}

#[derive(Debug)]
pub struct Changes<T> {
    pub cursor: Cursor,
    /// `put` is a full listing: forget whatever it omits.
    pub complete: bool,
    pub put: Vec<Entry<T>>,
    pub deleted: Vec<String>,
}

/// What must hold for a write to happen.
#[derive(Clone, Copy)]
enum Expect {
    Anything,
    Absent,
    Present,
    Revision(u64),
}

struct Write {
    kind: &'static str,
    key: String,
    expect: Expect,
    /// `None` deletes.
    value: Option<String>,
    expires: Option<SystemTime>,
}

impl Store {
    pub async fn open(location: &Location, state_dir: &Path) -> Result<Self, Error> {
        let owner = format!("{:032x}", fastrand::u128(..));
        let backend = match location {
            Location::Embedded => Backend::Embedded(Embedded::open(state_dir, &owner).await?),
            Location::Redis(url) => Backend::Remote(Remote::open(url, &owner).await?),
        };
        Ok(Self(Arc::new(Shared { owner, backend })))
    }

    /// From here on this process no longer counts as running, and every call fails.
    pub async fn close(&self) {
        match &self.0.backend {
            Backend::Embedded(backend) => backend.close().await,
            Backend::Remote(backend) => backend.close().await,
        };
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: &'static str,
        key: &str,
    ) -> Result<Option<Entry<T>>, Error> {
        let entry = match &self.0.backend {
            Backend::Embedded(backend) => backend.get(kind, key).await?,
            Backend::Remote(backend) => backend.get(kind, key).await?,
        };
        entry.map(|entry| decode(kind, entry)).transpose()
    }

    /// In the order of the keys.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: &'static str,
    ) -> Result<Vec<Entry<T>>, Error> {
        let mut entries = self.changes(kind, None).await?.put;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(entries)
    }

    pub async fn put<T: Serialize>(
        &self,
        kind: &'static str,
        key: &str,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<(), Error> {
        let write = Write::put(kind, key, Expect::Anything, value, expires)?;
        self.write(write).await.map(drop)
    }

    /// Writes only if the record is at the `expected` revision, or absent for `None`.
    pub async fn swap<T: Serialize>(
        &self,
        kind: &'static str,
        key: &str,
        expected: Option<u64>,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<bool, Error> {
        let expect = expected.map_or(Expect::Absent, Expect::Revision);
        let write = Write::put(kind, key, expect, value, expires)?;
        Ok(self.write(write).await?.is_some())
    }

    /// Of several callers, exactly one learns that the record was there.
    pub async fn delete(&self, kind: &'static str, key: &str) -> Result<bool, Error> {
        let write = Write::delete(kind, key, Expect::Present);
        Ok(self.write(write).await?.is_some())
    }

    /// What was written or deleted after `since`. An expiry is not reported.
    pub async fn changes<T: DeserializeOwned>(
        &self,
        kind: &'static str,
        since: Option<Cursor>,
    ) -> Result<Changes<T>, Error> {
        let changes = match &self.0.backend {
            Backend::Embedded(backend) => backend.changes(kind, since).await?,
            Backend::Remote(backend) => backend.changes(kind, since).await?,
        };
        let put = changes.put.into_iter().map(|entry| decode(kind, entry));
        Ok(Changes {
            cursor: changes.cursor,
            complete: changes.complete,
            put: put.collect::<Result<_, _>>()?,
            deleted: changes.deleted,
        })
    }

    /// This process, among all that ever used the store.
    pub fn owner(&self) -> &str {
        &self.0.owner
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, Error> {
        match &self.0.backend {
            Backend::Embedded(backend) => backend.is_running(owner).await,
            Backend::Remote(backend) => backend.is_running(owner).await,
        }
    }

    /// For how long `is_running` must say no before something is done that cannot be undone. A file
    /// lock is sure, but a heartbeat also stops when its process only cannot reach the store.
    pub fn time_to_presume_dead(&self) -> Duration {
        match &self.0.backend {
            Backend::Embedded(_) => Duration::ZERO,
            Backend::Remote(_) => Duration::from_secs(55),
        }
    }

    /// The new revision, if the expectation held.
    async fn write(&self, write: Write) -> Result<Option<u64>, Error> {
        match &self.0.backend {
            Backend::Embedded(backend) => backend.write(write).await,
            Backend::Remote(backend) => backend.write(write).await,
        }
    }
}

impl Write {
    fn put<T: Serialize>(
        kind: &'static str,
        key: &str,
        expect: Expect,
        value: &T,
        expires: Option<SystemTime>,
    ) -> Result<Self, Error> {
        let key = key.to_owned();
        match serde_json::to_string(value) {
            Ok(value) => Ok(Self {
                kind,
                key,
                expect,
                value: Some(value),
                expires,
            }),
            Err(_) => Err(Error::Record { kind, key }),
        }
    }

    fn delete(kind: &'static str, key: &str, expect: Expect) -> Self {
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
fn decode<T: DeserializeOwned>(
    kind: &'static str,
    entry: Entry<String>,
) -> Result<Entry<T>, Error> {
    let Entry { key, revision, .. } = entry;
    match serde_json::from_str(&entry.value) {
        Ok(value) => Ok(Entry {
            key,
            value,
            revision,
        }),
        Err(_) => Err(Error::Record { kind, key }),
    }
}

fn unavailable(why: impl Display) -> Error {
    Error::Unavailable(why.to_string())
}

/// Since the Unix epoch.
fn millis(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(i64::MAX)
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        // An outage fails every request that needs the store, and one line a second says as much.
        static LINES: Mutex<Option<Bucket>> = Mutex::new(None);
        let now = Instant::now();
        if (LINES.lock().get_or_insert_with(|| Bucket::new(3, 1, now))).take(now) {
            tracing::warn!("{error}");
        }
        Self::StoreUnavailable
    }
}
