//! The list of mounts that make up the sandbox's file system. Nothing else of the host is visible.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::sandbox::files::git::{GitProgram, GitRepository};
use crate::sandbox::files::host_fs::resolve::{ResolvedPath, resolve};
use crate::sandbox::files::mount_request::Overmount;
use crate::sandbox::files::state::write_history::WriteHistory;

#[derive(Clone, Debug, PartialEq)]
pub enum Mount {
    /// A bind mount of the host's file or folder at the same path.
    ReadOnly,
    ReadWrite,
    /// An empty, writable tmpfs.
    Tmpfs,
    /// A read-only tmpfs that holds only the mounts below it.
    ReadOnlyTmpfs,
    /// A file that cannot be opened.
    Masked,
    Symlink(PathBuf),
    Device,
}

#[derive(Default)]
pub struct MountPlan {
    /// By real path. A folder sorts before its content, which is the order to mount them in.
    pub(in crate::sandbox::files) mounts: BTreeMap<PathBuf, Mount>,
    pub working: PathBuf,
    pub home: PathBuf,
    /// The real paths of the user's grants.
    pub(in crate::sandbox::files) granted: BTreeMap<PathBuf, Mount>,
    /// The paths named with `--write`, which no overmount protects. Some may be absent.
    pub(in crate::sandbox::files) unprotected: BTreeSet<PathBuf>,
    /// The gateway's files that depend on a single mount, and what to do if that is detached.
    pub(in crate::sandbox::files) watched: BTreeMap<PathBuf, Overmount>,
    /// The real paths of the gateway's secret files.
    pub(in crate::sandbox::files) secret_paths: BTreeSet<PathBuf>,
    /// Folders that the command must not rename.
    pub(in crate::sandbox::files) pins: BTreeSet<PathBuf>,
    /// The host's folders that only the mount helper sees, by their names in the staging folder.
    pub(in crate::sandbox::files) staged: Vec<(&'static str, PathBuf)>,
    pub(in crate::sandbox::files) git: GitProgram,
    pub(in crate::sandbox::files) repository: Option<GitRepository>,
    pub(in crate::sandbox::files) write_history: WriteHistory,
    pub warnings: Vec<String>,
}

impl MountPlan {
    /// Mounts `path` read-only and returns its real path. Skips a path that is missing, is too
    /// broad for a tool (such as home), or leads through a symlink that a command could have made.
    pub(super) fn mount_read_only(&mut self, path: &Path) -> Option<PathBuf> {
        let resolved = resolve(path).ok()?;
        let real = resolved.real.clone();
        let kind = fs::metadata(&real).ok()?;
        let too_wide = is_reserved(&real)
            || (!self.home.as_os_str().is_empty() && self.home.starts_with(&real))
            || self.mounts.get(&real) == Some(&Mount::Tmpfs);
        if too_wide
            || self.untrusted_link(&resolved).is_some()
            || !(kind.is_dir() || kind.is_file())
        {
            return None;
        }
        if matches!(self.mount_at(&real), None | Some(Mount::Tmpfs)) {
            self.mounts.insert(real.clone(), Mount::ReadOnly);
        }
        self.add_links(resolved);
        Some(real)
    }

    pub(super) fn add_links(&mut self, resolved: ResolvedPath) {
        for link in resolved.links {
            if matches!(self.mount_at(&link.path), None | Some(Mount::Tmpfs)) {
                self.mounts.insert(link.path, Mount::Symlink(link.target));
            }
        }
    }

    /// Masks the file or folder at `real`, unless the user named it.
    pub(super) fn mask(&mut self, real: &Path) {
        if let Ok(kind) = fs::symlink_metadata(real)
            && !kind.is_symlink()
            && self.is_visible(real)
            && !self.granted.contains_key(real)
        {
            let overmount = match kind.is_dir() {
                true => Mount::ReadOnlyTmpfs,
                false => Mount::Masked,
            };
            self.pin_parents(real);
            self.mounts.insert(real.into(), overmount);
        }
    }

    /// Masks the files that this user may read and others may not: for root, keys and passwords.
    pub(super) fn mask_private(&mut self, folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(kind) = entry.metadata() else { continue };
            if kind.mode() & 0o004 == 0 {
                if access(entry.path(), Access::READ_OK).is_ok() {
                    self.mask(&entry.path());
                }
            } else if kind.is_dir() {
                self.mask_private(&entry.path());
            }
        }
    }

    pub(super) fn pin_parents(&mut self, real: &Path) {
        self.pins.extend(self.renamable_parents(real));
    }

    pub(in crate::sandbox::files) fn renamable_parents(&self, real: &Path) -> Vec<PathBuf> {
        let above = real.ancestors().skip(1);
        let in_writable =
            |path: &&Path| path.parent().is_some_and(|folder| self.is_writable(folder));
        above.filter(in_writable).map(Into::into).collect()
    }

    /// The folders that are scanned for files to protect.
    pub fn scan_roots(&self) -> impl Iterator<Item = &Path> {
        let repository = (self.repository.iter()).flat_map(|found| [&found.top, &found.common]);
        let roots = self.writable_grants().chain([&self.working]);
        roots.chain(repository).map(|path| &**path)
    }

    pub(super) fn writable_grants(&self) -> impl Iterator<Item = &PathBuf> {
        (self.granted.iter())
            .filter_map(|(path, mount)| (*mount == Mount::ReadWrite).then_some(path))
    }

    /// The outermost of the mounts below home.
    pub(in crate::sandbox::files) fn mounts_in_home(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.keys().filter(|path| {
            let mut above = path.ancestors().skip(1);
            above.find(|folder| self.mounts.contains_key(*folder)) == Some(&self.home)
        })
    }

    pub fn can_keep_home(&self) -> bool {
        self.mounts.get(&self.home) == Some(&Mount::Tmpfs)
    }

    /// The host's sockets that the user named.
    pub fn granted_sockets(&self) -> impl Iterator<Item = &PathBuf> {
        let is_socket =
            |path: &&PathBuf| fs::metadata(path).is_ok_and(|found| found.file_type().is_socket());
        self.granted.keys().filter(is_socket)
    }

    /// The first symlink on the way that a command could have made or changed.
    pub(super) fn untrusted_link<'a>(&self, resolved: &'a ResolvedPath) -> Option<&'a Path> {
        let mut links = resolved.links.iter().map(|link| link.path.as_path());
        links.find(|link| self.is_writable(link) || self.write_history.may_be_from_command(link))
    }

    /// Whether the command could put a file in `folder`, making the folder first if need be.
    pub fn can_create_in(&self, folder: &Path) -> bool {
        let mut places = folder.ancestors().flat_map(Path::canonicalize);
        folder.is_relative() || places.any(|real| self.is_writable(&real))
    }

    pub(in crate::sandbox::files) fn is_visible(&self, real: &Path) -> bool {
        matches!(
            self.mount_at(real),
            Some(Mount::ReadOnly | Mount::ReadWrite)
        )
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.mount_at(real) == Some(&Mount::ReadWrite)
    }

    fn mount_at(&self, real: &Path) -> Option<&Mount> {
        real.ancestors().find_map(|path| self.mounts.get(path))
    }
}

/// Whether the sandbox needs its own version of this path. The host's would undo the isolation.
pub(super) fn is_reserved(real: &Path) -> bool {
    Path::new(crate::sandbox::RUNTIME_DIR).starts_with(real)
        || real.starts_with("/proc")
        || real == Path::new("/dev")
        || real == Path::new("/sys")
}
