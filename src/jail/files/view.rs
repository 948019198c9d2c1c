//! The file system as the command sees it: nothing, but for what is listed here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, access};

use super::resolve::{Resolved, resolve};
use super::{Guarded, shown};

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

/// For a user whose HOME is unset or the root folder.
const SPARE_HOME: &str = "/home/sandbox";

/// What the user lets the command have.
pub struct Grants {
    pub working: PathBuf,
    pub home: Option<PathBuf>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}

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
}

#[derive(Default)]
pub struct View {
    /// By real path. A folder sorts before what it holds, which is the order to mount them in.
    pub(super) mounts: BTreeMap<PathBuf, Mount>,
    pub(super) working: PathBuf,
    pub home: PathBuf,
    /// The real paths of the grants, with `Read` or `Write`.
    pub(super) granted: BTreeMap<PathBuf, Mount>,
    /// Mounts that protect something, and that fall off if the host replaces what they cover.
    pub(super) watched: BTreeSet<PathBuf>,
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
        view.grant(grants)?;
        view.show_tools(&super::search_path());
        for name in CREDENTIALS {
            view.hide(&resolve(&view.home.join(name))?.real);
        }
        view.guard(guarded)?;
        view.hide_sockets()?;
        Ok(view)
    }

    fn grant(&mut self, grants: &Grants) -> anyhow::Result<()> {
        let home = (grants.home.as_deref())
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .unwrap_or(Path::new(SPARE_HOME));
        let home = resolve(home)?;
        self.home = home.real.clone();
        self.working = resolve(&grants.working)?.real;

        let read = grants.read.iter().map(|path| (path, Mount::Read));
        let write = grants.write.iter().map(|path| (path, Mount::Write));
        let mut named = Vec::new();
        for (path, mount) in read.chain(write) {
            let resolved = (fs::metadata(path).and_then(|_| resolve(path)))
                .with_context(|| format!("cannot give the command {}", shown(path)))?;
            self.granted.insert(resolved.real.clone(), mount);
            named.push(resolved);
        }
        if !self.granted.contains_key(&self.working) {
            ensure!(
                self.working != self.home && self.working != Path::new("/home"),
                "the working folder is {}, so the command could read and change a whole home \
                 folder; run it in a project's folder, or pass `--write .` if you mean that",
                shown(&self.working)
            );
            self.granted.insert(self.working.clone(), Mount::Write);
        }
        if let Some(path) = self.granted.keys().find(|path| is_the_jails_own(path)) {
            bail!(
                "the command cannot be given {}, as the working folder or otherwise; \
                 choose a project's folder",
                shown(path)
            );
        }
        self.mounts.extend(self.granted.clone());

        for resolved in named {
            if let Some(link) = self.loose_link(&resolved) {
                bail!(
                    "{} is a link that an earlier command could have made; if you mean {}, name that",
                    shown(link),
                    shown(&resolved.real)
                );
            }
            self.add_links(resolved);
        }
        let has_place = self.home.is_dir() || !self.shows(&self.home);
        if has_place && !self.granted.contains_key(&self.home) {
            self.pin(&home.real);
            self.mounts.insert(home.real.clone(), Mount::Scratch);
        }
        self.add_links(home);
        Ok(())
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

    fn add_links(&mut self, resolved: Resolved) {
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

    /// A read-only mount does not stop a connection. The kernel lists each socket under the name
    /// that it was bound to, which may have been relative or have changed since, so the folders of
    /// those names and the granted ones are searched.
    fn hide_sockets(&mut self) -> anyhow::Result<()> {
        let table = fs::read("/proc/net/unix").context("cannot list the host's sockets")?;
        let table = String::from_utf8_lossy(&table);
        let names = (table.lines()).filter_map(|line| line.get(line.find(" /")? + 1..));
        let folders: BTreeSet<_> = names.filter_map(|name| Path::new(name).parent()).collect();
        let folders: BTreeSet<_> = (folders.into_iter())
            .filter_map(|folder| folder.canonicalize().ok())
            .chain(self.granted.keys().cloned())
            .filter(|folder| self.shows(folder))
            .collect();
        for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
                self.hide(&entry.path());
            }
        }
        Ok(())
    }

    /// Makes a mount point of each writable folder above `real`, since those cannot be renamed.
    pub(super) fn pin(&mut self, real: &Path) {
        for folder in real.ancestors().skip(1) {
            if self.lets_write(folder) {
                self.mounts.insert(folder.into(), Mount::Write);
            }
        }
    }

    /// The first link on the way that a command could have made or changed.
    pub(super) fn loose_link<'a>(&self, resolved: &'a Resolved) -> Option<&'a Path> {
        let mut links = resolved.links.iter().map(|link| link.path.as_path());
        links.find(|link| self.lets_write(link))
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

    pub(super) fn lets_write(&self, real: &Path) -> bool {
        self.mount_at(real) == Some(&Mount::Write)
    }

    pub(super) fn mount_at(&self, real: &Path) -> Option<&Mount> {
        real.ancestors().find_map(|path| self.mounts.get(path))
    }
}

/// The host's version of these would undo the walls.
fn is_the_jails_own(real: &Path) -> bool {
    Path::new(super::OWN_FOLDER).starts_with(real)
        || real.starts_with("/proc")
        || real == Path::new("/dev")
        || real == Path::new("/sys")
}
