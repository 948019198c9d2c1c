//! Plans what bubblewrap mounts: the system's folders, the user's grants, and the tools on PATH.
//! Nothing else of the host is visible.

pub mod bwrap_args;
mod gateway_files;
mod grants;
#[cfg(test)]
mod tests;
mod tools;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

pub use gateway_files::GatewayFiles;
pub use grants::Grants;

use super::git::{GitProgram, GitRepository};
use super::host_fs::{ResolvedPath, resolve};
use super::mount_request::Overmount;
use super::state::write_history::WriteHistory;

/// The read-only system folders. /var and /run are left out, since they hold sockets and data.
const SYSTEM: &[&str] = &[
    "/usr",
    "/etc",
    "/opt",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/gnu/store",
    "/sys/devices/system/cpu",
    "/sys/fs/cgroup",
];

/// Relative to home. They are masked when a parent folder is mounted, unless the user names them.
const CREDENTIALS: &[&str] = &[
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".docker",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".local/state/keystile",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh",
    ".vault-token",
];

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
    pub(super) mounts: BTreeMap<PathBuf, Mount>,
    pub working: PathBuf,
    pub home: PathBuf,
    /// The real paths of the user's grants.
    pub(super) granted: BTreeMap<PathBuf, Mount>,
    /// The paths named with `--write`, which no overmount protects. Some may be absent.
    pub(super) unprotected: BTreeSet<PathBuf>,
    /// The gateway's files that depend on a single mount, and what to do if that is detached.
    pub(super) watched: BTreeMap<PathBuf, Overmount>,
    /// The real paths of the gateway's secret files.
    pub(super) secret_paths: BTreeSet<PathBuf>,
    /// Folders that the command must not rename.
    pub(super) pins: BTreeSet<PathBuf>,
    /// The host's folders that only the mount helper sees, by their names in the staging folder.
    pub(super) staged: Vec<(&'static str, PathBuf)>,
    /// The host's files that the command can read in `RUNTIME_DIR`, by their names there.
    pub(super) runtime_files: Vec<(&'static str, PathBuf)>,
    pub(super) git: GitProgram,
    pub(super) repository: Option<GitRepository>,
    pub(super) write_history: WriteHistory,
    pub warnings: Vec<String>,
}

impl MountPlan {
    pub fn new(grants: &Grants, gateway_files: &GatewayFiles) -> anyhow::Result<Self> {
        let mut plan = Self::default();
        for path in SYSTEM {
            plan.mount_read_only(Path::new(path));
        }
        plan.mask_private(Path::new("/etc"));
        for scratch in ["/tmp", "/var/tmp"] {
            plan.mounts.insert(scratch.into(), Mount::Tmpfs);
        }
        plan.write_history = WriteHistory::new(&grants.state_dir);
        plan.add_grants(grants)?;
        plan.mount_tools(&crate::sandbox::search_path());
        for name in CREDENTIALS {
            plan.mask(&resolve(&plan.home.join(name))?.real);
        }
        plan.protect_gateway_files(gateway_files)?;
        Ok(plan)
    }

    /// Mounts `path` read-only and returns its real path. Skips a path that is missing, is too
    /// broad for a tool (such as home), or leads through a symlink that a command could have made.
    fn mount_read_only(&mut self, path: &Path) -> Option<PathBuf> {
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

    fn add_links(&mut self, resolved: ResolvedPath) {
        for link in resolved.links {
            if matches!(self.mount_at(&link.path), None | Some(Mount::Tmpfs)) {
                self.mounts.insert(link.path, Mount::Symlink(link.target));
            }
        }
    }

    /// Masks the file or folder at `real`, unless the user named it.
    fn mask(&mut self, real: &Path) {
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
    fn mask_private(&mut self, folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            // Most of /etc is symlinks, which have no mode of their own.
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                continue;
            }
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

    fn pin_parents(&mut self, real: &Path) {
        self.pins.extend(self.renamable_parents(real));
    }

    pub(super) fn renamable_parents(&self, real: &Path) -> Vec<PathBuf> {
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

    fn writable_grants(&self) -> impl Iterator<Item = &PathBuf> {
        (self.granted.iter())
            .filter_map(|(path, mount)| (*mount == Mount::ReadWrite).then_some(path))
    }

    /// The outermost of the mounts below home.
    pub(super) fn mounts_in_home(&self) -> impl Iterator<Item = &PathBuf> {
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
    fn untrusted_link<'a>(&self, resolved: &'a ResolvedPath) -> Option<&'a Path> {
        let mut links = resolved.links.iter().map(|link| link.path.as_path());
        links.find(|link| self.is_writable(link) || self.write_history.may_be_from_command(link))
    }

    /// Whether the command could put a file in `folder`, making the folder first if need be.
    pub fn can_create_in(&self, folder: &Path) -> bool {
        let mut existing = folder.ancestors().flat_map(Path::canonicalize);
        folder.is_relative() || existing.any(|real| self.is_writable(&real))
    }

    pub(super) fn is_visible(&self, real: &Path) -> bool {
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
fn is_reserved(real: &Path) -> bool {
    Path::new(crate::sandbox::RUNTIME_DIR).starts_with(real)
        || real.starts_with("/proc")
        || real == Path::new("/dev")
        || real == Path::new("/sys")
}
