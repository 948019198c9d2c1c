//! Which processes use a state folder. Each locks a file of its own, and the kernel drops the lock
//! however the process ends.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub struct ProcessLock {
    dir: PathBuf,
    path: PathBuf,
    _locked: File,
}

/// An exclusive lock on the folder of lock files, which keeps other processes from starting.
pub struct StartupLock {
    dir: PathBuf,
    _locked: File,
}

impl StartupLock {
    pub fn acquire(state_dir: &Path) -> io::Result<Self> {
        let dir = state_dir.join("running");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let file = File::open(&dir)?;
        file.lock()?;
        Ok(Self { dir, _locked: file })
    }

    /// Creates this process's lock file, and removes those that killed processes left.
    pub fn register(self, owner: &str) -> io::Result<ProcessLock> {
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            if !is_locked(&path)? {
                let _ = fs::remove_file(path);
            }
        }
        let path = self.dir.join(owner);
        let file = File::create_new(&path)?;
        file.lock()?;
        Ok(ProcessLock {
            dir: self.dir,
            path,
            _locked: file,
        })
    }
}

impl ProcessLock {
    pub fn is_running(&self, owner: &str) -> io::Result<bool> {
        let is_id = owner.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(is_id && !owner.is_empty() && is_locked(&self.dir.join(owner))?)
    }
}

impl Drop for ProcessLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn is_locked(path: &Path) -> io::Result<bool> {
    match File::open(path).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => Ok(false),
        Ok(Err(TryLockError::WouldBlock)) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) | Ok(Err(TryLockError::Error(error))) => Err(error),
    }
}
