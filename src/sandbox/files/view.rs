//! The file system as the command sees it: nothing, but for what is listed here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::git::{Git, Repository};
use super::orders::Cover;
use super::resolve::{Resolved, resolve};
use super::written::Written;
use super::{Grants, Guarded};

/// /var and /run are left out: that is where services keep their sockets and data.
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

/// Under home. They stay hidden when a folder around them is shown, unless they are named.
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
pub(super) enum Mount {
    /// The host's file or folder of the same path.
    Read,
    Write,
    /// An empty, writable folder that ends with the run.
    Scratch,
    /// A read-only folder that holds only the mounts below it.
    Sealed,
    /// A file that cannot be opened.
    Masked,
    Link(PathBuf),
    Device,
}

#[derive(Default)]
pub struct View {
    /// By real path. A folder sorts before what it holds, which is the order to mount them in.
    pub(super) mounts: BTreeMap<PathBuf, Mount>,
    pub working: PathBuf,
    pub home: PathBuf,
    /// The real paths of the grants, with `Read` or `Write`.
    pub(super) granted: BTreeMap<PathBuf, Mount>,
    /// What the user named with `--write`, which no cover closes. Some may be absent.
    pub(super) opened: BTreeSet<PathBuf>,
    /// The gateway's own files that rest on one mount, and what follows if that falls off.
    pub(super) watched: BTreeMap<PathBuf, Cover>,
    /// The real paths of the gateway's secret files.
    pub(super) concealed: BTreeSet<PathBuf>,
    /// Folders that the command must not rename.
    pub(super) pins: BTreeSet<PathBuf>,
    /// Folders of the host's for the mounter alone, each with its name on the stage.
    pub(super) staged: Vec<(&'static str, PathBuf)>,
    pub(super) git: Git,
    pub(super) repository: Option<Repository>,
    pub(super) written: Written,
    pub warnings: Vec<String>,
}

impl View {
    pub fn new(grants: &Grants, guarded: &Guarded) -> anyhow::Result<Self> {
        let mut view = Self::default();
        for path in SYSTEM {
            view.show(Path::new(path));
        }
        view.hide_private(Path::new("/etc"));
        for scratch in ["/tmp", "/var/tmp"] {
            view.mounts.insert(scratch.into(), Mount::Scratch);
        }
        view.written = Written::new(&grants.state_dir);
        view.grant(grants)?;
        view.show_tools(&super::search_path());
        for name in CREDENTIALS {
            view.hide(&resolve(&view.home.join(name))?.real);
        }
        view.guard(guarded)?;
        Ok(view)
    }

    /// Shows `path` read-only and returns its real path, unless it is missing, holds far more than
    /// a tool, or is wherever a command has pointed it.
    pub(super) fn show(&mut self, path: &Path) -> Option<PathBuf> {
        let resolved = resolve(path).ok()?;
        let real = resolved.real.clone();
        let kind = fs::metadata(&real).ok()?;
        let too_wide = is_the_jails_own(&real)
            || (!self.home.as_os_str().is_empty() && self.home.starts_with(&real))
            || self.mounts.get(&real) == Some(&Mount::Scratch);
        if too_wide || self.loose_link(&resolved).is_some() || !(kind.is_dir() || kind.is_file()) {
            return None;
        }
        if matches!(self.mount_at(&real), None | Some(Mount::Scratch)) {
            self.mounts.insert(real.clone(), Mount::Read);
        }
        self.add_links(resolved);
        Some(real)
    }

    pub(super) fn add_links(&mut self, resolved: Resolved) {
        for link in resolved.links {
            if matches!(self.mount_at(&link.path), None | Some(Mount::Scratch)) {
                self.mounts.insert(link.path, Mount::Link(link.target));
            }
        }
    }

    /// Covers what is at `real` now, unless the user named it.
    pub(super) fn hide(&mut self, real: &Path) {
        if let Ok(kind) = fs::symlink_metadata(real)
            && !kind.is_symlink()
            && self.shows(real)
            && !self.granted.contains_key(real)
        {
            let cover = match kind.is_dir() {
                true => Mount::Sealed,
                false => Mount::Masked,
            };
            self.pin(real);
            self.mounts.insert(real.into(), cover);
        }
    }

    /// Hides what this user may read and others may not. For root, that is keys and passwords.
    fn hide_private(&mut self, folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(kind) = entry.metadata() else { continue };
            if kind.mode() & 0o004 == 0 {
                if access(entry.path(), Access::READ_OK).is_ok() {
                    self.hide(&entry.path());
                }
            } else if kind.is_dir() {
                self.hide_private(&entry.path());
            }
        }
    }

    pub(super) fn pin(&mut self, real: &Path) {
        self.pins.extend(self.renamable_above(real));
    }

    pub(super) fn renamable_above(&self, real: &Path) -> Vec<PathBuf> {
        let above = real.ancestors().skip(1);
        let in_writable =
            |path: &&Path| path.parent().is_some_and(|folder| self.lets_write(folder));
        above.filter(in_writable).map(Into::into).collect()
    }

    /// The folders that are searched for what needs protection.
    pub(super) fn surveyed(&self) -> impl Iterator<Item = &Path> {
        let writable = self
            .granted
            .iter()
            .filter(|(_, mount)| **mount == Mount::Write);
        let repository = self
            .repository
            .iter()
            .flat_map(|found| [&found.top, &found.common]);
        (writable
            .map(|(path, _)| path)
            .chain([&self.working])
            .chain(repository))
        .map(|path| &**path)
    }

    /// The outermost of the mounts below home.
    pub(super) fn mounts_in_home(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.keys().filter(|path| {
            let mut above = path.ancestors().skip(1);
            above.find(|folder| self.mounts.contains_key(*folder)) == Some(&self.home)
        })
    }

    pub fn can_keep_home(&self) -> bool {
        self.mounts.get(&self.home) == Some(&Mount::Scratch)
    }

    /// The host's sockets that the user named.
    pub fn given_sockets(&self) -> impl Iterator<Item = &PathBuf> {
        let is_socket =
            |path: &&PathBuf| fs::metadata(path).is_ok_and(|found| found.file_type().is_socket());
        self.granted.keys().filter(is_socket)
    }

    /// The first link on the way that a command could have made or changed.
    pub(super) fn loose_link<'a>(&self, resolved: &'a Resolved) -> Option<&'a Path> {
        let mut links = resolved.links.iter().map(|link| link.path.as_path());
        links.find(|link| self.lets_write(link) || self.written.may_be_a_commands(link))
    }

    /// Whether the command could put a file in `folder`, making the folder first if need be.
    pub fn can_plant_in(&self, folder: &Path) -> bool {
        let mut places = folder
            .ancestors()
            .filter_map(|place| place.canonicalize().ok());
        folder.is_relative() || places.any(|real| self.lets_write(&real))
    }

    pub(super) fn shows(&self, real: &Path) -> bool {
        matches!(self.mount_at(real), Some(Mount::Read | Mount::Write))
    }

    pub fn lets_write(&self, real: &Path) -> bool {
        self.mount_at(real) == Some(&Mount::Write)
    }

    pub(super) fn mount_at(&self, real: &Path) -> Option<&Mount> {
        real.ancestors().find_map(|path| self.mounts.get(path))
    }
}

/// The host's version of these would undo the walls.
pub(super) fn is_the_jails_own(real: &Path) -> bool {
    Path::new(super::OWN_FOLDER).starts_with(real)
        || real.starts_with("/proc")
        || real == Path::new("/dev")
        || real == Path::new("/sys")
}
