//! Where the log's bytes go: a file, or standard output.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use super::disk_quota::DiskSpace;
use super::rotation::{self, Rotation};
use crate::telemetry::audit::chain::{ChainHead, ChainedLine};

/// How far from the end of a file to search for its last record.
const MAX_TAIL: u64 = 256 * 1024;
const LOCK_PAUSE: std::time::Duration = std::time::Duration::from_millis(10);

#[derive(Clone)]
pub enum LogDestination {
    File(PathBuf),
    Stdout,
}

pub struct LogSink {
    file: File,
    /// None for a stream.
    path: Option<PathBuf>,
    /// Not a pipe or terminal.
    pub is_file: bool,
    /// The file may be new, and its folder has not been synced.
    is_new: AtomicBool,
    /// The last line is incomplete, so the next write must begin with a newline.
    pub torn: bool,
}

impl LogSink {
    /// Also returns the head of the chain that this process is to continue, if there is one.
    pub fn open(destination: &LogDestination) -> io::Result<(Self, Option<ChainHead>)> {
        match destination {
            LogDestination::File(path) => Self::open_file(path),
            LogDestination::Stdout => {
                let file = io::stdout().as_fd().try_clone_to_owned()?.into();
                Ok((Self::stream(file)?, None))
            }
        }
    }

    fn stream(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            is_file: metadata.is_file(),
            is_new: AtomicBool::new(true),
            file,
            path: None,
            // Standard output may be appended to a file that we cannot read. A blank line is harmless.
            torn: metadata.is_file() && metadata.len() > 0,
        })
    }

    fn open_file(path: &Path) -> io::Result<(Self, Option<ChainHead>)> {
        let file = (OpenOptions::new().append(true).create(true).mode(0o640)).open(path)?;
        let mut sink = Self::stream(file)?;
        if !sink.is_file {
            return Ok((sink, None));
        }
        // Every writer holds a shared lock. While another lives, the last chain may be its own.
        let alone = sink.file.try_lock().is_ok();
        let length = sink.file.metadata()?.len();
        let mut tail = vec![0; length.min(MAX_TAIL) as usize];
        File::open(path)?.read_exact_at(&mut tail, length.saturating_sub(MAX_TAIL))?;
        for _ in 0..100 {
            match sink.file.try_lock_shared() {
                Err(fs::TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                _ => break,
            }
        }
        sink.path = Some(path.into());
        sink.torn = tail.last().is_some_and(|&byte| byte != b'\n');
        let mut lines = tail.rsplit(|&byte| byte == b'\n');
        let last = lines.find_map(|line| ChainedLine::parse(line.trim_ascii_end()));
        Ok((sink, last.filter(|_| alone).map(|link| link.head)))
    }

    /// Opens the next file, if this one is full or was moved away.
    pub fn next_file(&self, rotation: &Rotation) -> io::Result<Option<Self>> {
        let Some(path) = &self.path else {
            return Ok(None);
        };
        let ours = self.file.metadata()?;
        let is_ours = |named: fs::Metadata| (named.dev(), named.ino()) == (ours.dev(), ours.ino());
        if fs::metadata(path).is_ok_and(is_ours) {
            // A link, such as /dev/stdout, is not ours to rename.
            if rotation.max_size.is_none_or(|max| ours.len() < max) || path.is_symlink() {
                return Ok(None);
            }
            rotation.rotate(path)?;
        }
        Ok(Some(Self::open_file(path)?.0))
    }

    pub fn is_deleted(&self) -> bool {
        (self.file.metadata()).is_ok_and(|metadata| metadata.nlink() == 0)
    }

    /// `None` if the log cannot fill a disk. `written` is roughly the number of bytes logged.
    pub fn space(&self, rotation: &Rotation, written: u64) -> Option<DiskSpace> {
        let disk = rustix::fs::fstatvfs(&self.file).ok();
        // A file system without a size says that it has no blocks.
        let disk = disk.filter(|disk| self.is_file && disk.f_blocks > 0)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if written <= free / 2 {
            return Some(DiskSpace { free, stored: None });
        }
        let rotated = self.path.as_deref().map_or(0, rotation::size_of_rotated);
        let stored = self.file.metadata().ok()?.len() + rotated;
        let max_total = rotation.max_total_size();
        let fits = self.path.is_some() && max_total.is_some_and(|most| most < free + stored);
        let stored = Some(stored);
        (!fits).then_some(DiskSpace { free, stored })
    }

    pub fn sync(&self) -> io::Result<()> {
        match self.file.sync_data() {
            // The file system does not support syncing.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(()),
            other => other?,
        }
        if let Some(path) = &self.path
            && self.is_new.swap(false, Ordering::Relaxed)
        {
            // We may be allowed to write the file, and not to open its folder.
            let folder = std::path::absolute(path)?.with_file_name("");
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        Ok(())
    }

    /// On failure, also returns how many bytes were written.
    pub fn write(&self, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
        let mut done = 0;
        while let Some(rest @ [_, ..]) = bytes.get(done..) {
            match (&self.file).write(rest) {
                Ok(0) => return Err((done, io::ErrorKind::WriteZero.into())),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err((done, error)),
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for LogDestination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdout => f.write_str("on standard output"),
        }
    }
}
