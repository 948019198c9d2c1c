//! The data that runs keep in the state folder.

pub mod homes;
pub mod write_history;

use std::cell::Cell;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};

use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::mount_request::{MASK_FILE, MASK_FOLDER, RUN};

const RUN_FOLDERS: &str = "active";

/// The name under which the state folder stores data about a working folder.
pub fn project_name(working: &Path) -> String {
    let name = working.file_name().unwrap_or_default().to_string_lossy();
    let plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-' || *c == '_';
    let name: String = name.chars().filter(plain).take(32).collect();
    let name = name.trim_start_matches(['-', '_']);
    let sum = digest(&SHA256, working.as_os_str().as_encoded_bytes());
    let sum = hex::encode(sum.as_ref().get(..8).unwrap_or_default());
    match name {
        "" => sum,
        _ => format!("{name}-{sum}"),
    }
}

pub fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// One run's folder: the files that it mounts into the sandbox, and what a later run needs in order
/// to clean up after it. The run holds a lock on it while it lives.
pub struct RunFolder {
    pub path: PathBuf,
    next: Cell<u32>,
    _lock: File,
}

/// A free name in the run's folder.
pub struct StagedPath {
    pub on_host: PathBuf,
    /// Relative to the mount helper's staging folder.
    pub source: PathBuf,
}

impl RunFolder {
    pub fn create(state_dir: &Path) -> io::Result<Self> {
        let parent = state_dir.join(RUN_FOLDERS);
        private_folder(&parent)?;
        // Until it is locked, its name starts with a dot, which `abandoned` skips.
        let name = format!("{:032x}", fastrand::u128(..));
        let (new, path) = (parent.join(format!(".{name}")), parent.join(name));
        private_folder(&new)?;
        let lock = File::open(&new)?;
        lock.lock()?;
        fs::rename(new, &path)?;
        DirBuilder::new().mode(0o0).create(path.join(MASK_FOLDER))?;
        let mut unreadable = File::options();
        (unreadable.write(true).create(true).mode(0o0)).open(path.join(MASK_FILE))?;
        Ok(Self::new(path.canonicalize()?, lock))
    }

    /// The folders of runs that were killed.
    pub fn list_abandoned(state_dir: &Path) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(state_dir.join(RUN_FOLDERS));
        (entries.into_iter().flatten().flatten())
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .filter_map(|entry| {
                let lock = File::open(entry.path()).ok()?;
                lock.try_lock().ok()?;
                Some(Self::new(entry.path().canonicalize().ok()?, lock))
            })
    }

    fn new(path: PathBuf, lock: File) -> Self {
        Self {
            path,
            next: Cell::new(0),
            _lock: lock,
        }
    }

    pub fn next_path(&self) -> StagedPath {
        let name = self.next.replace(self.next.get() + 1).to_string();
        StagedPath {
            on_host: self.path.join(&name),
            source: Path::new(RUN).join(name),
        }
    }

    pub fn file(&self, content: &[u8]) -> io::Result<StagedPath> {
        let staged = self.next_path();
        fs::write(&staged.on_host, content).map(|()| staged)
    }

    pub fn folder(&self) -> io::Result<StagedPath> {
        let staged = self.next_path();
        private_folder(&staged.on_host).map(|()| staged)
    }

    pub fn remove(self) -> io::Result<()> {
        nofollow::remove_all(&self.path)
    }
}
