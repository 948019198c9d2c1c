//! Bind mounts between open descriptors, so that no symlink in a path is ever followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use rustix::fs::{FileType, OFlags, StatVfsMountFlags, fstatvfs, readlinkat, symlinkat};
use rustix::mount::{MountFlags, mount, mount_bind_recursive, mount_remount};

use crate::sandbox::Placement;
use crate::sandbox::files::host_fs::nofollow::{self, Folder};
use crate::sandbox::files::host_fs::{RawPath, stubs};
use crate::sandbox::files::mount_request::{
    GeneratedMount, KEPT_HOME, KeptHomeMount, MASK_FILE, MASK_FOLDER, Overmount, RUN, STAGING_DIR,
};
use crate::sandbox::files::plan::bwrap_args::DEVICES;

pub struct Mounter {
    staging: Folder,
    /// Folders that `seal` remounts read-only once all mount points are made.
    unsealed: Vec<File>,
}

impl Mounter {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            staging: Folder::open(Path::new(STAGING_DIR))?,
            unsealed: vec![File::open("/")?],
        })
    }

    pub fn devices(&self) -> io::Result<()> {
        let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
        let options = c"newinstance,ptmxmode=0666,mode=620";
        mount("devpts", "/dev/pts", "devpts", flags, options)?;
        // A command that runs as root owns the device nodes, and could change their modes on the
        // host.
        let dev = Folder::open(Path::new("/dev"))?;
        (DEVICES.iter()).try_for_each(|name| remount(dev.open_path(name.as_ref())?, true))
    }

    /// Keeps folders from being renamed, by making each a mount point. The mounts are in a hidden
    /// copy of the tree, so that files can still be renamed into and out of the folders.
    pub fn pin(&self, folders: &[RawPath]) -> io::Result<()> {
        if folders.is_empty() {
            return Ok(());
        }
        let copy = Path::new(STAGING_DIR).join("pins");
        self.staging.create_folder("pins".as_ref())?;
        mount_bind_recursive("/", &copy)?;
        let empty = self.mask_source(true)?;
        for folder in folders.iter().rev() {
            let path = copy.join(folder.strip_prefix("/").unwrap_or(folder));
            match Folder::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                point => mount_bind_recursive(fd_path(&empty), fd_path(&point?.0))?,
            }
        }
        Ok(())
    }

    pub fn mount_kept_home(&mut self, home: &KeptHomeMount) -> io::Result<()> {
        let inner = home.mounts.iter().map(|path| nofollow::open_path(path));
        let inner = inner.collect::<io::Result<Vec<_>>>()?;
        let (folder, name) = Folder::open_parent(&home.path)?;
        bind(&self.source(Path::new(KEPT_HOME))?, &folder, name)?;
        for (folder, name) in home.outdated.iter().flat_map(|it| Folder::open_parent(it)) {
            if is_unchanged(&folder, name) {
                folder.remove(name)?;
            }
        }
        for (path, source) in home.mounts.iter().zip(inner) {
            let (folder, name) = self.mount_point(path, source.metadata()?.is_dir())?;
            bind(&source, &folder, name)?;
        }
        Ok(())
    }

    pub fn mount_generated(&mut self, generated: &GeneratedMount) -> io::Result<()> {
        let source = self.source(&generated.source)?;
        if generated.placement == Placement::Default {
            let (folder, name) = self.parent(&generated.path)?;
            return copy_default(&source, &folder, name);
        }
        let (folder, name) = self.mount_point(&generated.path, source.metadata()?.is_dir())?;
        let mounted = bind(&source, &folder, name)?;
        remount(mounted, generated.placement == Placement::ReadOnly)
    }

    pub fn mount_over(&self, folder: &Folder, name: &OsStr, with: &Overmount) -> io::Result<()> {
        let present = folder.open_path(name)?;
        let is_folder = present.metadata()?.is_dir();
        let source = match with {
            Overmount::Layered { source, except } if is_folder => {
                return self.layer(folder, name, source, except);
            }
            Overmount::Replaced(source) if !is_folder => self.source(source)?,
            Overmount::Hidden | Overmount::Vital => self.mask_source(is_folder)?,
            _ => present,
        };
        let mounted = bind(&source, folder, name)?;
        remount(mounted, !matches!(with, Overmount::Writable))
    }

    pub fn seal(&mut self) -> io::Result<()> {
        let (folder, name) = Folder::open_parent(Path::new(STAGING_DIR))?;
        self.mount_over(&folder, name, &Overmount::Hidden)?;
        (self.unsealed.drain(..)).try_for_each(|folder| remount(folder, true))
    }

    pub fn source(&self, path: &Path) -> io::Result<File> {
        let mut folder = Folder(self.staging.0.try_clone()?);
        for name in nofollow::names(path.parent().unwrap_or(path)) {
            folder = folder.child(name?)?;
        }
        folder.open_path(path.file_name().unwrap_or_default())
    }

    fn mask_source(&self, is_folder: bool) -> io::Result<File> {
        let name = if is_folder { MASK_FOLDER } else { MASK_FILE };
        self.source(&Path::new(RUN).join(name))
    }

    fn layer(
        &self,
        folder: &Folder,
        name: &OsStr,
        source: &Path,
        except: &[OsString],
    ) -> io::Result<()> {
        let host = folder.child(name)?;
        let mut entries = host.entries()?;
        let own = Folder(bind(&self.source(source)?, folder, name)?.into());
        for old in own.entries()? {
            let is_stub = stubs::is_marked(&own.metadata(&old.name)?);
            if is_stub && entries.iter().all(|entry| entry.name != old.name) {
                let _ = own.remove(&old.name);
            }
        }
        entries.retain(|entry| !except.contains(&entry.name));
        for entry in entries {
            make_mount_point(&own, &entry.name, entry.kind == FileType::Directory)?;
            let mounted = bind(&host.open_path(&entry.name)?, &own, &entry.name)?;
            remount(mounted, true)?;
        }
        Ok(())
    }

    fn mount_point<'a>(
        &mut self,
        path: &'a Path,
        is_folder: bool,
    ) -> io::Result<(Folder, &'a OsStr)> {
        let (mut folder, name) = self.parent(path)?;
        match make_mount_point(&folder, name, is_folder) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                folder = self.rebuild(path.parent().unwrap_or(path))?;
                make_mount_point(&folder, name, is_folder)?;
            }
            other => other?,
        }
        Ok((folder, name))
    }

    /// Opens the parent of `path`, and creates it if need be.
    fn parent<'a>(&mut self, path: &'a Path) -> io::Result<(Folder, &'a OsStr)> {
        Folder::open_parent(path).or_else(|error| {
            self.mount_point(path.parent().ok_or(error)?, true)?;
            Folder::open_parent(path)
        })
    }

    /// Mounts a tmpfs with the same entries over a read-only folder, to make room for a mount
    /// point.
    fn rebuild(&mut self, path: &Path) -> io::Result<Folder> {
        let old = Folder::open(path)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        mount("tmpfs", fd_path(&old.0), "tmpfs", flags, c"mode=755")?;
        let new = Folder::open(path)?;
        for entry in old.entries()? {
            let name = &entry.name;
            let point = match entry.kind {
                FileType::Symlink => {
                    symlinkat(readlinkat(&old.0, name, [])?, &new.0, name)?;
                    continue;
                }
                FileType::Directory => new.create_folder(name)?,
                _ => new.create(name)?,
            };
            mount_bind_recursive(fd_path(&old.open_path(name)?), fd_path(&point))?;
        }
        self.unsealed.push(new.0.try_clone()?.into());
        Ok(new)
    }
}

/// An entry of the wrong type that a command left under that name is renamed.
fn make_mount_point(folder: &Folder, name: &OsStr, is_folder: bool) -> io::Result<()> {
    match folder.open_path(name) {
        Ok(present) if present.metadata()?.is_dir() == is_folder => return Ok(()),
        Ok(_) => drop(folder.rename_aside(name, "moved")?),
        Err(_) => {}
    }
    let made = match is_folder {
        true => folder.create_folder(name),
        false => folder.create(name),
    };
    match made {
        // Another run has created it at the same time.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => stubs::mark(&made?),
    }
}

/// The copy carries the stub mark, and is rewritten at each start, until the command changes it.
fn copy_default(source: &File, folder: &Folder, name: &OsStr) -> io::Result<()> {
    let content = std::fs::read(fd_path(source))?;
    let mut copy = match folder.create(name) {
        Err(_) if is_unchanged(folder, name) => folder.file(name, OFlags::WRONLY)?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        made => made?,
    };
    copy.write_all(&content)?;
    copy.set_len(content.len() as u64)?;
    stubs::mark(&copy)
}

fn is_unchanged(folder: &Folder, name: &OsStr) -> bool {
    (folder.metadata(name)).is_ok_and(|present| present.is_file() && stubs::is_marked(&present))
}

/// Returns the new mount.
fn bind(source: &File, folder: &Folder, name: &OsStr) -> io::Result<File> {
    mount_bind_recursive(fd_path(source), fd_path(&folder.open_path(name)?))?;
    folder.open_path(name)
}

fn remount(mounted: File, read_only: bool) -> io::Result<()> {
    // The kernel refuses to clear these flags in a user namespace.
    let kept = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept = fstatvfs(&mounted)?.f_flag & kept;
    let mut flags = MountFlags::BIND | MountFlags::from_bits_retain(kept.bits() as _);
    flags.set(MountFlags::RDONLY, read_only);
    Ok(mount_remount(fd_path(&mounted), flags, "")?)
}

/// The descriptor as a path, since the working folder is /proc/self/fd.
pub fn fd_path(descriptor: &impl AsFd) -> String {
    descriptor.as_fd().as_raw_fd().to_string()
}
