//! Stubs are placeholder mount points. A mount needs an existing entry, so a protected name that is
//! absent gets a harmless file or folder on the host for as long as a run needs it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::OFlags;

use super::nofollow::{self, Folder};

/// The mtime that marks a stub. Any change to the stub removes the mark.
const MARK: Duration = Duration::from_secs(1_000_000_007);
const LOCK_TRIES: u32 = 200;

#[derive(Clone, Copy)]
pub enum Stub {
    Folder,
    File(&'static str),
}

/// Each run holds a shared lock on the folders of its stubs, and the last one removes them.
#[derive(Default)]
pub struct Stubs {
    locks: BTreeMap<PathBuf, File>,
    pub paths: Vec<PathBuf>,
}

impl Stubs {
    /// Creates the stub, unless the path exists, which may be another run's stub.
    pub fn ensure(&mut self, path: &Path, stub: Stub) -> io::Result<()> {
        let (folder, name) = Folder::open_parent(path)?;
        self.lock_shared(path.parent().unwrap_or(path), &folder)?;
        let made = match stub {
            Stub::Folder => folder.create_folder(name),
            Stub::File(content) => (folder.create(name))
                .and_then(|mut file| file.write_all(content.as_bytes()).map(|()| file)),
        };
        match made {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => mark(&made?)?,
        }
        let is_stub = is_marked(&folder.metadata(name)?);
        self.paths.extend(is_stub.then(|| path.to_owned()));
        Ok(())
    }

    /// Waits only briefly: an exclusive lock is held by a run that is removing its stubs, or else
    /// by an unrelated program.
    fn lock_shared(&mut self, path: &Path, folder: &Folder) -> io::Result<()> {
        if !self.locks.contains_key(path) {
            let lock = folder.file(".".as_ref(), OFlags::DIRECTORY)?;
            for _ in 0..LOCK_TRIES {
                match lock.try_lock_shared() {
                    Err(std::fs::TryLockError::WouldBlock) => {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                    _ => break,
                }
            }
            self.locks.insert(path.into(), lock);
        }
        Ok(())
    }
}

/// Removes the stub, unless it was changed. Returns false if another run still needs it.
pub fn release(path: &Path) -> bool {
    let Ok((folder, name)) = Folder::open_parent(path) else {
        return true;
    };
    let lock = folder.file(".".as_ref(), OFlags::DIRECTORY);
    if let Ok(Err(std::fs::TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
        return false;
    }
    if nofollow::metadata(path).is_ok_and(|found| is_marked(&found)) {
        let _ = folder.remove(name);
    }
    true
}

pub fn mark(file: &File) -> io::Result<()> {
    file.set_modified(SystemTime::UNIX_EPOCH + MARK)
}

/// Any process can set that mtime, so the mark proves nothing about the content.
pub fn is_marked(found: &Metadata) -> bool {
    (found.modified()).is_ok_and(|time| time == SystemTime::UNIX_EPOCH + MARK)
}
