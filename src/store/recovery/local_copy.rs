//! The state folder's copy of the records that must not be lost, with the latest write seen.
//!
//! Processes that share the folder share the copy, so each change applies only if it is newer.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use crate::store::embedded::schema;
use crate::store::process_lock::StartupLock;
use crate::store::record::{StoreChanges, Watermark, millis, time};

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;
    -- One row. The copy holds every change up to the revision `listed`.
    CREATE TABLE IF NOT EXISTS seen (
        id INTEGER PRIMARY KEY, first INTEGER NOT NULL, writer TEXT NOT NULL,
        revision INTEGER NOT NULL, listed INTEGER NOT NULL
    ) STRICT;
    -- One row, from a loss of data until the store is in use again.
    CREATE TABLE IF NOT EXISTS loss (id INTEGER PRIMARY KEY) STRICT;
    -- A record that was deleted after `listed` has no value.
    CREATE TABLE IF NOT EXISTS records (
        kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT, revision INTEGER NOT NULL,
        expires INTEGER, PRIMARY KEY (kind, key)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_expiry ON records (expires) WHERE expires IS NOT NULL;
    CREATE INDEX IF NOT EXISTS deleted ON records (revision) WHERE value IS NULL;
";

pub struct LocalCopy {
    pub path: PathBuf,
    /// Opened at the first use, and created at the first write.
    db: Option<Connection>,
}

#[derive(Clone)]
pub struct CopyRow {
    pub value: Option<String>,
    pub revision: u64,
    pub expires: Option<SystemTime>,
}

pub type CopyRows = HashMap<(&'static str, String), CopyRow>;

pub struct CopyUpdate {
    pub seen: Watermark,
    /// `changes` is complete up to this revision.
    pub listed: u64,
    pub changes: Vec<(&'static str, StoreChanges<String>)>,
    /// This process's writes, which may be newer.
    pub written: CopyRows,
    /// The writes may have gone to a store that is about to be replaced.
    pub is_lost: bool,
}

impl LocalCopy {
    pub fn new(path: PathBuf) -> Self {
        Self { path, db: None }
    }

    /// Returns the latest write seen, and the revision up to which the copy is complete.
    pub fn seen(&mut self) -> anyhow::Result<Option<(Watermark, u64)>> {
        let Some(db) = self.existing()? else {
            return Ok(None);
        };
        let query = "SELECT first, writer, revision, listed FROM seen";
        let seen = db.query_row(query, [], |row| {
            let number = |column| row.get(column).map(i64::cast_unsigned);
            let seen = Watermark {
                first: number(0)?,
                writer: row.get(1)?,
                revision: number(2)?,
            };
            Ok((seen, number(3)?))
        });
        Ok(seen.optional()?)
    }

    pub fn has_outstanding_loss(&mut self) -> anyhow::Result<bool> {
        let Some(db) = self.existing()? else {
            return Ok(false);
        };
        Ok(db.prepare("SELECT 1 FROM loss")?.exists([])?)
    }

    /// Records that the copy was merged into a store that is now at the revision `latest`.
    pub fn end_loss(&mut self, latest: u64) -> anyhow::Result<()> {
        let Some(db) = self.existing()? else {
            return Ok(());
        };
        let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // A restored store will use the revisions of the one that it replaced again.
        let lower = "UPDATE records SET revision = ?1 WHERE revision > ?1";
        db.execute(lower, [latest.cast_signed()])?;
        db.execute("DELETE FROM loss", [])?;
        Ok(db.commit()?)
    }

    pub fn rows(&mut self, kind: &str) -> anyhow::Result<HashMap<String, CopyRow>> {
        let Some(db) = self.existing()? else {
            return Ok(HashMap::new());
        };
        let mut select =
            db.prepare("SELECT key, value, revision, expires FROM records WHERE kind = ?1")?;
        let rows = select.query_map([kind], |row| {
            let found = CopyRow {
                value: row.get(1)?,
                revision: row.get::<_, i64>(2)?.cast_unsigned(),
                expires: row.get::<_, Option<i64>>(3)?.map(time),
            };
            Ok((row.get(0)?, found))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub fn update(&mut self, update: &CopyUpdate) -> anyhow::Result<()> {
        let db = (self.open()?).transaction_with_behavior(TransactionBehavior::Immediate)?;
        let before = db.query_row("SELECT listed FROM seen", [], |row| row.get(0));
        let before: i64 = before.optional()?.unwrap_or(0);
        let listed = update.listed.cast_signed();
        let put =
            |kind, key, value: Option<&String>, revision: u64, expires: Option<SystemTime>| {
                let mut upsert = db.prepare_cached(
                    "INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
                 SET value = ?3, revision = ?4, expires = ?5 WHERE revision < ?4",
                )?;
                let (revision, expires) = (revision.cast_signed(), expires.map(millis));
                upsert.execute(params![kind, key, value, revision, expires])
            };
        for (kind, changes) in update.changes.iter().filter(|_| listed >= before) {
            let at = changes.cursor.revision;
            if changes.complete {
                let delete = "DELETE FROM records WHERE kind = ?1 AND revision <= ?2";
                db.execute(delete, params![kind, at.cast_signed()])?;
            }
            for key in &changes.deleted {
                let delete = "DELETE FROM records WHERE kind = ?1 AND key = ?2 AND revision <= ?3";
                (db.prepare_cached(delete)?).execute(params![kind, key, at.cast_signed()])?;
            }
            for entry in &changes.put {
                let value = Some(&entry.value);
                put(kind, &entry.key, value, entry.revision, entry.expires)?;
            }
        }
        let listed = listed.max(before);
        for ((kind, key), row) in &update.written {
            if row.revision.cast_signed() > listed {
                put(kind, key, row.value.as_ref(), row.revision, row.expires)?;
            }
        }
        let seen = &update.seen;
        let (first, revision) = (seen.first.cast_signed(), seen.revision.cast_signed());
        db.execute(
            "INSERT INTO seen VALUES (0, ?1, ?2, ?3, 0) ON CONFLICT DO UPDATE
             SET first = ?1, writer = ?2, revision = ?3 WHERE revision < ?3",
            params![first, seen.writer, revision],
        )?;
        db.execute("UPDATE seen SET listed = ?1", [listed])?;
        if update.is_lost {
            db.execute("REPLACE INTO loss VALUES (0)", [])?;
        }
        let deleted = "DELETE FROM records WHERE value IS NULL AND revision <= ?1";
        db.execute(deleted, [listed])?;
        let expired = "DELETE FROM records WHERE expires < ?1 AND revision <= ?2";
        let a_while_ago = millis(SystemTime::now() - Duration::from_secs(60));
        db.execute(expired, [a_while_ago, listed])?;
        Ok(db.commit()?)
    }

    pub fn close(&mut self) {
        self.db = None;
    }

    fn existing(&mut self) -> anyhow::Result<Option<&mut Connection>> {
        match self.db.is_some() || self.path.try_exists()? {
            true => self.open().map(Some),
            false => Ok(None),
        }
    }

    fn open(&mut self) -> anyhow::Result<&mut Connection> {
        let db = match self.db.take() {
            Some(db) => db,
            None => {
                // SQLite does not wait for another process that is changing the journal mode.
                let _startup_lock =
                    StartupLock::acquire(self.path.parent().unwrap_or(Path::new(".")))?;
                if !self.path.try_exists()? {
                    (OpenOptions::new().append(true).create(true).mode(0o600)).open(&self.path)?;
                }
                let db = schema::connect(&self.path)?;
                db.execute_batch(SCHEMA)?;
                db
            }
        };
        Ok(self.db.insert(db))
    }
}
