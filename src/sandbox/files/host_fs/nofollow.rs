//! File operations that follow no symlink in any part of a path. They are for folders that a
//! sandbox can write, where another run's command may be making changes concurrently.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, mkdirat, openat, renameat, renameat_with,
    unlinkat,
};
use rustix::io::Errno;

#[cfg(target_os = "linux")]
const PATH_ONLY: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const PATH_ONLY: OFlags = OFlags::RDONLY;

/// A walk holds a descriptor for each level.
pub const MAX_DEPTH: usize = 256;

pub struct Folder(pub OwnedFd);

pub struct FolderEntry {
    pub name: OsString,
    pub kind: FileType,
    pub inode: u64,
}

impl Folder {
    /// `path` is absolute and has no `..`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = Self(File::open("/")?.into());
        names(path).try_fold(root, |folder, name| folder.child(name?))
    }

    /// Opens the parent of `path`, and returns it with the last component.
    pub fn open_parent(path: &Path) -> io::Result<(Self, &OsStr)> {
        let (parent, name) = (path.parent().zip(path.file_name())).ok_or(Errno::INVAL)?;
        Ok((Self::open(parent)?, name))
    }

    pub fn child(&self, name: &OsStr) -> io::Result<Self> {
        let file = self.file(name, PATH_ONLY | OFlags::DIRECTORY)?;
        Ok(Self(file.into()))
    }

    /// Opens the entry itself with `O_PATH`, whatever its type.
    pub fn open_path(&self, name: &OsStr) -> io::Result<File> {
        self.file(name, PATH_ONLY)
    }

    pub fn metadata(&self, name: &OsStr) -> io::Result<Metadata> {
        self.open_path(name)?.metadata()
    }

    pub fn file(&self, name: &OsStr, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.0, name, flags, Mode::from(0o644))?.into())
    }

    pub fn create(&self, name: &OsStr) -> io::Result<File> {
        self.file(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
    }

    pub fn create_folder(&self, name: &OsStr) -> io::Result<File> {
        mkdirat(&self.0, name, Mode::from(0o755))?;
        self.file(name, OFlags::DIRECTORY)
    }

    /// Fails unless the folder can be both read and searched.
    pub fn entries(&self) -> io::Result<Vec<FolderEntry>> {
        let folder = self.file(".".as_ref(), OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        // `Dir` starts with so small a buffer that a usual folder takes several calls.
        #[cfg(target_os = "linux")]
        let mut buffer = [std::mem::MaybeUninit::uninit(); 32 * 1024];
        #[cfg(target_os = "linux")]
        let mut reader = rustix::fs::RawDir::new(folder, &mut buffer);
        #[cfg(not(target_os = "linux"))]
        let mut reader = rustix::fs::Dir::new(folder)?;
        while let Some(entry) = reader.next() {
            let entry = match entry {
                Err(Errno::INTR) => continue,
                // The folder has been removed.
                Err(Errno::NOENT) => break,
                entry => entry?,
            };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::Unknown => FileType::from_raw_mode(self.metadata(name)?.mode() as _),
                kind => kind,
            };
            entries.push(FolderEntry {
                name: name.into(),
                kind,
                inode: entry.ino(),
            });
        }
        Ok(entries)
    }

    /// Restores the owner's permission to read and change this folder.
    pub fn restore_access(&self) -> io::Result<()> {
        match File::from(self.0.try_clone()?).metadata()?.mode() {
            mode if mode & 0o700 == 0o700 => Ok(()),
            mode => self.set_mode(mode | 0o700),
        }
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    }

    /// Renames an entry to `NAME.SUFFIX`, with a random tag if that is taken. Returns the new name.
    pub fn rename_aside(&self, name: &OsStr, suffix: &str) -> io::Result<OsString> {
        // Truncated, so that the suffix fits within the limit on a name's length.
        let stem = OsStr::from_bytes(name.as_bytes().get(..200).unwrap_or(name.as_bytes()));
        let mut tag = String::new();
        loop {
            let mut aside = stem.to_owned();
            aside.push(format!("{tag}.{suffix}"));
            match renameat_with(&self.0, name, &self.0, &aside, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => tag = format!(".{:08x}", fastrand::u32(..)),
                // The file system lacks the flag, and the name is free.
                Err(Errno::INVAL) => {
                    break Ok(renameat(&self.0, name, &self.0, &aside).map(|()| aside)?);
                }
                other => break Ok(other.map(|()| aside)?),
            }
        }
    }

    /// Removes a file, a symlink or an empty folder.
    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        match unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(unlinkat(&self.0, name, AtFlags::REMOVEDIR)?),
            other => Ok(other?),
        }
    }

    fn remove_entries(&self, depth: usize) -> io::Result<()> {
        self.restore_access()?;
        for entry in self.entries()? {
            if entry.kind == FileType::Directory && depth < MAX_DEPTH {
                self.child(&entry.name)?.remove_entries(depth + 1)?;
            }
            self.remove(&entry.name)?;
        }
        Ok(())
    }
}

pub fn names(path: &Path) -> impl Iterator<Item = io::Result<&OsStr>> {
    path.components().filter_map(|part| match part {
        Component::RootDir => None,
        Component::Normal(name) => Some(Ok(name)),
        _ => Some(Err(Errno::INVAL.into())),
    })
}

/// Opens `path` with `O_PATH`, whatever its type.
pub fn open_path(path: &Path) -> io::Result<File> {
    let (folder, name) = Folder::open_parent(path)?;
    folder.open_path(name)
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    open_path(path)?.metadata()
}

pub fn entries(folder: &Path) -> io::Result<Vec<FolderEntry>> {
    Folder::open(folder)?.entries()
}

/// Reads a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (folder, name) = Folder::open_parent(path)?;
    let file = folder.file(name, OFlags::RDONLY)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 > limit {
        true => Err(io::ErrorKind::FileTooLarge.into()),
        false => Ok(bytes),
    }
}

/// Replaces the file atomically.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let (folder, name) = Folder::open_parent(path)?;
    let temporary = OsString::from(format!(".keystile-{:016x}", fastrand::u64(..)));
    let written = folder.create(&temporary).and_then(|mut file| {
        if let Ok(old) = folder.metadata(name) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(content)?;
        Ok(renameat(&folder.0, &temporary, &folder.0, name)?)
    });
    written.inspect_err(|_| drop(folder.remove(&temporary)))
}

/// Like `Folder::rename_aside`, but works even if the folder was made read-only.
pub fn rename_aside(path: &Path, suffix: &str) -> io::Result<PathBuf> {
    let (folder, name) = Folder::open_parent(path)?;
    // This fails for another user's folder, in which renaming may still be allowed.
    let _ = folder.restore_access();
    Ok(path.with_file_name(folder.rename_aside(name, suffix)?))
}

/// Unlike `fs::remove_dir_all`, this removes read-only folders, as in Go's module cache.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let (folder, name) = Folder::open_parent(path)?;
    folder.child(name)?.remove_entries(0)?;
    folder.remove(name)
}
