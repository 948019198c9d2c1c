//! The default backend: SQLite in the state folder, used by one blocking thread at a time.

pub mod schema;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::error::{StoreError, unavailable};
use super::process_lock::{ProcessLock, StartupLock};
use super::record::{
    BackendResult, ChangeCursor, LossStatus, Precondition, StoreChanges, StoreEntry, StoreWrite,
    TOMBSTONE_TTL_MS, Watermark, WatermarkCheck, millis, time,
};
use crate::common::runtime::timeout::timeout;
use schema::OpenError;

/// How long a call waits for earlier calls to finish.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
/// A call that takes longer counts as failed, though it may yet succeed.
const DISK_TIMEOUT: Duration = Duration::from_secs(20);
/// The kind and key of the record that flags a loss of data.
const LOSS_FLAG: (&str, &str) = ("store", "lost");

/// Holds `None` once closed.
pub struct SqliteBackend(Arc<Mutex<Option<OpenDatabase>>>);

struct OpenDatabase {
    db: Connection,
    process_lock: ProcessLock,
}

impl SqliteBackend {
    pub async fn open(state_dir: &Path, owner: &str) -> Result<Self, StoreError> {
        let (dir, owner) = (state_dir.to_owned(), owner.to_owned());
        let open = spawn_blocking(move || -> Result<OpenDatabase, OpenError> {
            let startup_lock = StartupLock::acquire(&dir)?;
            let db = schema::open(&dir)?;
            let process_lock = startup_lock.register(&owner)?;
            Ok(OpenDatabase { db, process_lock })
        });
        match open.await.map_err(unavailable)? {
            Ok(open) => Ok(Self(Arc::new(Mutex::new(Some(open))))),
            Err(error) => Err(StoreError::File {
                path: state_dir.join(schema::FILE),
                why: error.to_string(),
            }),
        }
    }

    pub async fn close(&self) {
        let open = self.0.lock().await.take();
        let _ = spawn_blocking(move || drop(open)).await;
    }

    pub async fn get(
        &self,
        check: &WatermarkCheck,
        kind: &'static str,
        key: &str,
    ) -> BackendResult<Option<StoreEntry<String>>> {
        let key = key.to_owned();
        self.run_with_watermark_check(check, move |db| get(db, kind, &key))
            .await
    }

    pub async fn write(
        &self,
        check: &WatermarkCheck,
        change: StoreWrite,
    ) -> BackendResult<Option<u64>> {
        self.run_with_watermark_check(check, move |db| write(db, &change))
            .await
    }

    pub async fn changes(
        &self,
        check: &WatermarkCheck,
        kind: &'static str,
        since: Option<u64>,
    ) -> BackendResult<StoreChanges<String>> {
        (self.run_with_watermark_check(check, move |db| changes(db, kind, since))).await
    }

    pub async fn check_for_loss(&self, check: &WatermarkCheck) -> Result<LossStatus, StoreError> {
        let seen = check.seen.clone();
        self.run(move |open| check_for_loss(&mut open.db, &seen))
            .await
    }

    pub async fn accept(&self) -> Result<(), StoreError> {
        let clear = StoreWrite::delete(LOSS_FLAG.0, LOSS_FLAG.1, Precondition::Present);
        (self.run(move |open| write(&mut open.db, &clear).map(drop))).await
    }

    async fn run_with_watermark_check<T: Send + 'static>(
        &self,
        check: &WatermarkCheck,
        job: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> BackendResult<T> {
        let (seen, is_strict) = (check.seen.clone(), check.is_strict);
        let done = self.run(move |OpenDatabase { db, .. }| -> rusqlite::Result<_> {
            if check_for_loss(db, &seen)?.loss.is_some() && is_strict {
                return Ok(None);
            }
            Ok(Some((job(db)?, latest(db)?)))
        });
        done.await?.ok_or(StoreError::Lost)
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, StoreError> {
        let owner = owner.to_owned();
        self.run(move |open| open.process_lock.is_running(&owner))
            .await
    }

    async fn run<T: Send + 'static, E: Display>(
        &self,
        job: impl FnOnce(&mut OpenDatabase) -> Result<T, E> + Send + 'static,
    ) -> Result<T, StoreError> {
        let locked = timeout(QUEUE_TIMEOUT, self.0.clone().lock_owned()).await;
        let mut open = locked.map_err(|_| unavailable("it is too busy"))?;
        let done = spawn_blocking(move || match open.as_mut() {
            Some(open) => job(open).map_err(unavailable),
            None => Err(unavailable("it is closed")),
        });
        let done = timeout(DISK_TIMEOUT, done).await;
        (done.map_err(|_| unavailable("its disk does not answer"))?).map_err(unavailable)?
    }
}

fn latest(db: &Connection) -> rusqlite::Result<Watermark> {
    let mut select = db.prepare_cached("SELECT revision FROM history")?;
    let revision = select.query_row([], |row| row.get(0).map(i64::cast_unsigned))?;
    Ok(Watermark {
        revision,
        ..Watermark::default()
    })
}

/// Flags a store that is behind `seen`. Comparing revisions is enough, because all users of the
/// file share one local copy, so none can write to it without noticing the loss.
fn check_for_loss(db: &mut Connection, seen: &Watermark) -> rusqlite::Result<LossStatus> {
    let is_intact = latest(db)?.revision >= seen.revision;
    if !is_intact {
        let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // No revision may be reused.
        let raise = "UPDATE history SET revision = max(revision, ?1) + 1";
        db.execute(raise, [seen.revision.cast_signed()])?;
        let flag = "REPLACE INTO records SELECT ?1, ?2, 'true', revision, NULL FROM history";
        db.execute(flag, LOSS_FLAG)?;
        db.commit()?;
    }
    Ok(LossStatus {
        latest: latest(db)?,
        is_intact,
        loss: get(db, LOSS_FLAG.0, LOSS_FLAG.1)?.map(|flag| flag.revision),
    })
}

fn get(db: &Connection, kind: &str, key: &str) -> rusqlite::Result<Option<StoreEntry<String>>> {
    let mut select = db.prepare_cached(
        "SELECT value, revision, expires FROM records
         WHERE kind = ?1 AND key = ?2 AND value IS NOT NULL AND (expires IS NULL OR expires > ?3)",
    )?;
    let entry = select.query_row(params![kind, key, millis(SystemTime::now())], |row| {
        Ok(StoreEntry {
            key: key.to_owned(),
            value: row.get(0)?,
            revision: row.get::<_, i64>(1)?.cast_unsigned(),
            expires: row.get::<_, Option<i64>>(2)?.map(time),
        })
    });
    entry.optional()
}

fn write(db: &mut Connection, write: &StoreWrite) -> rusqlite::Result<Option<u64>> {
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let present = get(&db, write.kind, &write.key)?.map(|entry| entry.revision);
    let as_expected = match write.expect {
        Precondition::Anything => true,
        Precondition::Absent => present.is_none(),
        Precondition::Present => present.is_some(),
        Precondition::Revision(revision) => present == Some(revision),
    };
    if !as_expected {
        return Ok(None);
    }
    let now = millis(SystemTime::now());
    let forgotten = sweep(&db, now - TOMBSTONE_TTL_MS)?;
    let revision: i64 = db
        .prepare_cached(
            "UPDATE history SET revision = revision + 1, forgotten = max(forgotten, ?1)
             RETURNING revision",
        )?
        .query_row([forgotten], |row| row.get(0))?;
    let expires = match write.value {
        Some(_) => write.expires.map(millis),
        None => Some(now),
    };
    let row = params![write.kind, write.key, write.value, revision, expires];
    (db.prepare_cached("REPLACE INTO records VALUES (?1, ?2, ?3, ?4, ?5)")?).execute(row)?;
    db.commit()?;
    Ok(Some(revision.cast_unsigned()))
}

/// Deletes the records that expired before a time, and returns their latest revision.
fn sweep(db: &Connection, before: i64) -> rusqlite::Result<i64> {
    let mut delete =
        db.prepare_cached("DELETE FROM records WHERE expires < ?1 RETURNING revision")?;
    let mut revisions = delete.query_map([before], |row| row.get::<_, i64>(0))?;
    revisions.try_fold(0, |latest, revision| Ok(revision?.max(latest)))
}

fn changes(
    db: &mut Connection,
    kind: &str,
    since: Option<u64>,
) -> rusqlite::Result<StoreChanges<String>> {
    let db = db.transaction()?;
    let (latest, forgotten): (i64, i64) = db
        .prepare_cached("SELECT revision, forgotten FROM history")?
        .query_row([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let since = since.map(u64::cast_signed);
    let since = since.filter(|since| (forgotten..=latest).contains(since));
    let mut changes = StoreChanges {
        cursor: ChangeCursor {
            epoch: 0,
            revision: latest.cast_unsigned(),
        },
        complete: since.is_none(),
        put: Vec::new(),
        deleted: Vec::new(),
    };
    let mut select = db.prepare_cached(
        "SELECT key, iif(expires <= ?3, NULL, value), revision, expires
         FROM records INDEXED BY records_by_revision WHERE kind = ?1 AND revision > ?2",
    )?;
    let mut rows = select.query(params![kind, since.unwrap_or(0), millis(SystemTime::now())])?;
    while let Some(row) = rows.next()? {
        match row.get(1)? {
            Some(value) => changes.put.push(StoreEntry {
                key: row.get(0)?,
                value,
                revision: row.get::<_, i64>(2)?.cast_unsigned(),
                expires: row.get::<_, Option<i64>>(3)?.map(time),
            }),
            None if changes.complete => {}
            None => changes.deleted.push(row.get(0)?),
        }
    }
    Ok(changes)
}
