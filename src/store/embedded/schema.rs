//! The embedded store's file: created atomically, and validated before any write.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use tempfile::NamedTempFile;

pub const FILE: &str = "store.db";
/// "Keys", in the header field that SQLite keeps for telling applications' files apart.
const APPLICATION: i64 = 0x4b65_7973;

/// A file at version N has had the first N migrations. A released migration never changes.
const MIGRATIONS: &[&str] = &["
    -- `revision` counts writes. Changes up to `forgotten` can no longer be listed.
    CREATE TABLE history (revision INTEGER NOT NULL, forgotten INTEGER NOT NULL) STRICT;
    INSERT INTO history VALUES (0, 0);
    -- A deleted record stays a while, without a value, so that others can learn of it.
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT, revision INTEGER NOT NULL,
        expires INTEGER, PRIMARY KEY (kind, key)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX records_by_revision ON records (kind, revision);
    CREATE INDEX records_by_expiry ON records (expires) WHERE expires IS NOT NULL;
"];

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "is damaged ({0}) and was left as it is. Restore it from a backup, or move it away, and \
         then run `keystile store accept`"
    )]
    Damaged(String),
    #[error(
        "was written by a newer Keystile (format {0}; this one reads up to {known}) and was left \
         as it is. Upgrade Keystile, or use another --state-dir",
        known = MIGRATIONS.len()
    )]
    Newer(u32),
    #[error("cannot be opened: {0}")]
    Io(#[from] io::Error),
}

impl From<rusqlite::Error> for OpenError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Damaged(error.to_string())
            }
            _ => Self::Io(io::Error::other(error)),
        }
    }
}

/// The caller keeps other processes from starting meanwhile.
pub fn open(dir: &Path) -> Result<Connection, OpenError> {
    let path = dir.join(FILE);
    match fs::metadata(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => create(dir)?,
        // SQLite would treat it as a new database, which would reset every budget.
        Ok(file) if file.len() == 0 => return Err(OpenError::Damaged("it is empty".into())),
        Err(error) => return Err(error.into()),
        Ok(_) => {}
    }
    let mut db = connect(&path)?;
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let version = check(&db)?;
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST;
         PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;",
    )?;
    migrate(&mut db, version)?;
    reserve(dir);
    Ok(db)
}

/// Sets disk space aside for the write-ahead log, so that a hundred or more writes still succeed
/// once something else has filled the disk. SQLite holds no lock on this file that closing it drops.
fn reserve(dir: &Path) {
    #[cfg(target_os = "linux")]
    if let Ok(log) = (fs::OpenOptions::new().write(true)).open(dir.join(format!("{FILE}-wal"))) {
        let _ = rustix::fs::fallocate(log, rustix::fs::FallocateFlags::KEEP_SIZE, 0, 2 << 20);
    }
}

fn create(dir: &Path) -> Result<(), OpenError> {
    // A temporary file has mode 0600, and SQLite gives its side files the same.
    let draft = NamedTempFile::new_in(dir)?;
    let mut db = connect(draft.path())?;
    db.execute_batch("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY;")?;
    db.pragma_update(None, "application_id", APPLICATION)?;
    migrate(&mut db, 0)?;
    db.execute_batch("PRAGMA journal_mode = WAL")?;
    db.close().map_err(|(_, error)| error)?;
    draft.as_file().sync_all()?;
    // The log of a store that was moved away must not be played into this one.
    for side in ["wal", "shm"] {
        let _ = fs::remove_file(dir.join(format!("{FILE}-{side}")));
    }
    (draft.persist(dir.join(FILE))).map_err(io::Error::from)?;
    Ok(File::open(dir)?.sync_all()?)
}

pub fn connect(path: &Path) -> Result<Connection, OpenError> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // An absolute path cannot be mistaken for a `file:` URI.
    let db = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    db.busy_timeout(Duration::from_secs(3))?;
    db.execute_batch("PRAGMA cache_size = -256")?;
    Ok(db)
}

fn check(db: &Connection) -> Result<usize, OpenError> {
    let application: i64 = db.query_row("PRAGMA application_id", [], |row| row.get(0))?;
    if application != APPLICATION {
        return Err(OpenError::Damaged("it is not a Keystile store".into()));
    }
    let version: u32 = db.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    if version as usize > MIGRATIONS.len() {
        return Err(OpenError::Newer(version));
    }
    let finding: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    match finding.as_str() {
        "ok" => Ok(version as usize),
        _ => Err(OpenError::Damaged(finding.replace('\n', " "))),
    }
}

fn migrate(db: &mut Connection, from: usize) -> rusqlite::Result<()> {
    for (version, step) in (1_u32..).zip(MIGRATIONS).skip(from) {
        let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        change.execute_batch(step)?;
        change.pragma_update(None, "user_version", version)?;
        change.commit()?;
    }
    Ok(())
}
