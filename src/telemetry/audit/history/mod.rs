//! Searches the gateway's own audit log and its rotated files, newest first.
//!
//! The log is the truth. An index of its blocks, which is built from the files and never on a
//! request's path, only says which parts a search can skip.

mod block;
mod index;
mod search;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;

pub use search::Position;

use super::LogDestination;
use index::LogIndex;

const INDEX_FOLDER: &str = "history-index";
const INDEX_INTERVAL: Duration = Duration::from_secs(10);
const MAX_FIRST_LINE: u64 = 64 * 1024;

pub struct History {
    /// `None` for standard output.
    log: Option<PathBuf>,
    folder: PathBuf,
    /// By file id. The lock also lets only one search use the disk at a time.
    indexes: Mutex<HashMap<String, LogIndex>>,
}

struct LogFile {
    /// The hash of its first line, which a rename does not change.
    id: String,
    path: PathBuf,
    /// The time of its first record.
    began: Vec<u8>,
}

impl History {
    pub fn new(log: &LogDestination, state_dir: &Path) -> Arc<Self> {
        let log = match log {
            LogDestination::File(path) if path.is_file() => std::path::absolute(path).ok(),
            _ => None,
        };
        // Several gateways may share a state folder, each with a log of its own.
        let name = short_hash(
            log.as_deref()
                .unwrap_or(state_dir)
                .as_os_str()
                .as_encoded_bytes(),
        );
        let folder = state_dir.join(INDEX_FOLDER).join(name);
        Arc::new(Self {
            log,
            folder,
            indexes: Mutex::default(),
        })
    }

    /// Keeps the index current, so that no search has much to index first. It has its own thread,
    /// for which nothing waits if the disk hangs.
    pub fn index_in_background(self: &Arc<Self>) -> io::Result<()> {
        let history = Arc::downgrade(self);
        let run = move || {
            loop {
                std::thread::sleep(INDEX_INTERVAL);
                let Some(history) = history.upgrade() else {
                    return;
                };
                // A search reports what cannot be read.
                let _ = history.update(&mut history.indexes.lock(), &mut Vec::new());
            }
        };
        match self.log {
            Some(_) => std::thread::Builder::new()
                .name("history index".into())
                .spawn(run)
                .map(drop),
            None => Ok(()),
        }
    }

    /// Returns the files, oldest first. `gaps` gets a sentence for each that cannot be searched.
    fn update(
        &self,
        indexes: &mut HashMap<String, LogIndex>,
        gaps: &mut Vec<String>,
    ) -> io::Result<Vec<LogFile>> {
        let mut files = self.list(gaps)?;
        let _ = fs::create_dir_all(&self.folder);
        files.retain(|file| {
            let open = || LogIndex::open(&self.folder.join(&file.id));
            let index = indexes.entry(file.id.clone()).or_insert_with(open);
            let updated = file.open().and_then(|log| index.update(&log));
            updated
                .map_err(|error| gaps.push(unreadable(&file.path, &error)))
                .is_ok()
        });
        let ids = HashSet::<&str>::from_iter(files.iter().map(|file| &*file.id));
        indexes.retain(|id, _| ids.contains(&**id));
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if !ids.contains(&*entry.file_name().to_string_lossy()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(files)
    }

    fn list(&self, gaps: &mut Vec<String>) -> io::Result<Vec<LogFile>> {
        let Some(log) = &self.log else {
            gaps.push(
                "The audit log is not a file, so there is no history. Pass --audit-log FILE."
                    .into(),
            );
            return Ok(Vec::new());
        };
        let own = log.file_name().unwrap_or_default().to_string_lossy();
        let (mut files, mut compressed) = (Vec::new(), 0);
        for entry in fs::read_dir(log.with_file_name(""))? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // Rotation leaves a number or a date after a separator.
            let is_rotation = |rest: &str| {
                rest.is_empty() || rest.chars().nth(1).is_some_and(|c| c.is_ascii_digit())
            };
            if !name.strip_prefix(&*own).is_some_and(is_rotation) || !path.is_file() {
                continue;
            }
            if name.ends_with(".gz") {
                compressed += 1;
                continue;
            }
            match LogFile::identify(&path) {
                Ok(file) => files.extend(file),
                Err(error) => gaps.push(unreadable(&path, &error)),
            }
        }
        if compressed > 0 {
            gaps.push(format!(
                "{compressed} compressed logs are not searched; `keystile audit show` reads them."
            ));
        }
        files.sort_by(|a, b| {
            (&a.began, a.path == *log, &a.path).cmp(&(&b.began, b.path == *log, &b.path))
        });
        files.dedup_by(|a, b| a.id == b.id);
        Ok(files)
    }
}

impl LogFile {
    /// `None` while it has no whole line.
    fn identify(path: &Path) -> io::Result<Option<Self>> {
        let line = first_line(&File::open(path)?)?;
        let time = block::text_fields(&line).find(|(name, _)| *name == b"time");
        Ok(line.ends_with(b"\n").then(|| Self {
            id: short_hash(&line),
            path: path.into(),
            began: time.map(|(_, time)| time.to_vec()).unwrap_or_default(),
        }))
    }

    fn open(&self) -> io::Result<File> {
        let file = File::open(&self.path)?;
        match short_hash(&first_line(&file)?) == self.id {
            true => Ok(file),
            false => Err(io::Error::other("it was rotated just now; search again")),
        }
    }
}

fn first_line(file: &File) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    BufReader::new(file.take(MAX_FIRST_LINE)).read_until(b'\n', &mut line)?;
    Ok(line)
}

fn short_hash(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes).as_ref().get(..8).unwrap_or_default())
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    format!("{name} is not searched: {error}.")
}
