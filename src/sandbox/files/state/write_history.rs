//! Records which folders commands could write, and when. A symlink that one command left on PATH
//! must not expose new files to a later command, even in another working folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{private_folder, project_name};

/// A file's times lag the clock by up to a tick.
const SLACK: i64 = 1;
/// How far ahead the end is recorded while a run is in progress.
const OPEN_END: Duration = Duration::from_secs(365 * 86_400);

/// One file per folder. Its content is the start of the first run, and its mtime the end of the
/// last.
#[derive(Default)]
pub struct WriteHistory(Option<PathBuf>);

impl WriteHistory {
    pub fn new(state_dir: &Path) -> Self {
        Self(Some(state_dir.join("written")))
    }

    pub fn begin(&self, folder: &Path) -> io::Result<()> {
        self.record(folder, SystemTime::now() + OPEN_END)
    }

    pub fn end(&self, folder: &Path) -> io::Result<()> {
        self.record(folder, SystemTime::now())
    }

    pub fn may_be_from_command(&self, link: &Path) -> bool {
        let changed = fs::symlink_metadata(link).map(|found| found.ctime());
        let was_writable = |folder: &Path| {
            let record = self.0.as_ref()?.join(project_name(folder));
            let last = fs::metadata(&record).ok()?.mtime();
            let first = fs::read_to_string(record).ok()?.parse().unwrap_or(0);
            Some((first - SLACK..=last).contains(changed.as_ref().ok()?))
        };
        link.ancestors()
            .skip(1)
            .any(|folder| was_writable(folder) == Some(true))
    }

    fn record(&self, folder: &Path, until: SystemTime) -> io::Result<()> {
        let Some(records) = &self.0 else {
            return Ok(());
        };
        private_folder(records)?;
        let record = records.join(project_name(folder));
        if !record.exists() {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            fs::write(&record, now.as_secs().to_string())?;
        }
        File::open(record)?.set_modified(until)
    }
}
