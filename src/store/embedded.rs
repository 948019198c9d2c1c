//! The default backend: SQLite in the state folder, used by one blocking thread at a time.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::presence::{Door, Presence};
use super::schema::{self, Fault};
use super::{Changes, Cursor, Entry, Error, Expect, MEMORY_MS, Write, millis, unavailable};

/// How long a call waits for those before it.
const QUEUE_TIME: Duration = Duration::from_secs(5);

/// Empty once closed.
pub struct Embedded(Arc<Mutex<Option<Open>>>);

struct Open {
    db: Connection,
    presence: Presence,
}

impl Embedded {
    pub async fn open(state_dir: &Path, owner: &str) -> Result<Self, Error> {
        let (dir, owner) = (state_dir.to_owned(), owner.to_owned());
        let open = spawn_blocking(move || -> Result<Open, Fault> {
            let door = Door::wait(&dir)?;
            let db = schema::open(&dir)?;
            let presence = door.enter(&owner)?;
            Ok(Open { db, presence })
        });
        match open.await.map_err(unavailable)? {
            Ok(open) => Ok(Self(Arc::new(Mutex::new(Some(open))))),
            Err(fault) => Err(Error::File {
                path: state_dir.join(schema::FILE),
                why: fault.to_string(),
            }),
        }
    }

    pub async fn close(&self) {
        let open = self.0.lock().await.take();
        let _ = spawn_blocking(move || drop(open)).await;
    }

    pub async fn get(&self, kind: &'static str, key: &str) -> Result<Option<Entry<String>>, Error> {
        let key = key.to_owned();
        self.run(move |open| get(&open.db, kind, &key)).await
    }

    pub async fn write(&self, change: Write) -> Result<Option<u64>, Error> {
        self.run(move |open| write(&mut open.db, &change)).await
    }

    pub async fn changes(
        &self,
        kind: &'static str,
        since: Option<Cursor>,
    ) -> Result<Changes<String>, Error> {
        self.run(move |open| changes(&mut open.db, kind, since))
            .await
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, Error> {
        let owner = owner.to_owned();
        self.run(move |open| open.presence.is_running(&owner)).await
    }

    async fn run<T: Send + 'static, E: Display>(
        &self,
        job: impl FnOnce(&mut Open) -> Result<T, E> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = timeout(QUEUE_TIME, self.0.clone().lock_owned()).await;
        let mut open = turn.map_err(|_| unavailable("it is too busy"))?;
        let done = spawn_blocking(move || match open.as_mut() {
            Some(open) => job(open).map_err(unavailable),
            None => Err(unavailable("it is closed")),
        });
        done.await.map_err(unavailable)?
    }
}

fn get(db: &Connection, kind: &str, key: &str) -> rusqlite::Result<Option<Entry<String>>> {
    let mut select = db.prepare_cached(
        "SELECT value, revision FROM records
         WHERE kind = ?1 AND key = ?2 AND value IS NOT NULL AND (expires IS NULL OR expires > ?3)",
    )?;
    let entry = select.query_row(params![kind, key, millis(SystemTime::now())], |row| {
        Ok(Entry {
            key: key.to_owned(),
            value: row.get(0)?,
            revision: row.get::<_, i64>(1)?.cast_unsigned(),
        })
    });
    entry.optional()
}

fn write(db: &mut Connection, write: &Write) -> rusqlite::Result<Option<u64>> {
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let present = get(&db, write.kind, &write.key)?.map(|entry| entry.revision);
    let as_expected = match write.expect {
        Expect::Anything => true,
        Expect::Absent => present.is_none(),
        Expect::Present => present.is_some(),
        Expect::Revision(revision) => present == Some(revision),
    };
    if !as_expected {
        return Ok(None);
    }
    let now = millis(SystemTime::now());
    let forgotten = sweep(&db, now - MEMORY_MS)?;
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

/// Drops what expired before a time, and gives the latest revision that went with it.
fn sweep(db: &Connection, before: i64) -> rusqlite::Result<i64> {
    let mut delete =
        db.prepare_cached("DELETE FROM records WHERE expires < ?1 RETURNING revision")?;
    let mut revisions = delete.query_map([before], |row| row.get::<_, i64>(0))?;
    revisions.try_fold(0, |latest, revision| Ok(revision?.max(latest)))
}

fn changes(
    db: &mut Connection,
    kind: &str,
    since: Option<Cursor>,
) -> rusqlite::Result<Changes<String>> {
    let db = db.transaction()?;
    let (latest, forgotten): (i64, i64) = db
        .prepare_cached("SELECT revision, forgotten FROM history")?
        .query_row([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let since = since.map(|cursor| cursor.revision.cast_signed());
    let since = since.filter(|since| (forgotten..=latest).contains(since));
    let mut changes = Changes {
        cursor: Cursor {
            epoch: 0,
            revision: latest.cast_unsigned(),
        },
        complete: since.is_none(),
        put: Vec::new(),
        deleted: Vec::new(),
    };
    let mut select = db.prepare_cached(
        "SELECT key, iif(expires <= ?3, NULL, value), revision
         FROM records INDEXED BY records_by_revision WHERE kind = ?1 AND revision > ?2",
    )?;
    let mut rows = select.query(params![kind, since.unwrap_or(0), millis(SystemTime::now())])?;
    while let Some(row) = rows.next()? {
        match row.get(1)? {
            Some(value) => changes.put.push(Entry {
                key: row.get(0)?,
                value,
                revision: row.get::<_, i64>(2)?.cast_unsigned(),
            }),
            None if changes.complete => {}
            None => changes.deleted.push(row.get(0)?),
        }
    }
    Ok(changes)
}
