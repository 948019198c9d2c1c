//! Mounts the tools on PATH, and what they need in order to run, without the folders around them.
//!
//! Installers keep credentials beside programs (`~/.cargo`, `~/.local/share`), so only entries with
//! known names are mounted.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::MountPlan;
use crate::sandbox::files::host_fs::resolve;

/// The names of folders whose parent is an installation.
const PROGRAM_FOLDERS: &[&str] = &["bin", "sbin", "shims", "condabin"];

/// The entries of an installation that are mounted.
const INSTALLATION_ENTRIES: &[&str] = &[
    "bin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    // Python and conda
    "pyvenv.cfg",
    "conda-meta",
    "ssl",
    // pyenv, rbenv, asdf, mise and Volta
    "version",
    "versions",
    "plugins",
    "pyenv.d",
    "rbenv.d",
    "installs",
    "tools",
    // Homebrew
    "Cellar",
    "opt",
    // Java
    "conf/security",
    "jmods",
    "release",
];

/// Mounted only beside a `go.env`, since elsewhere these names may be the user's source code.
const GO_ENTRIES: &[&str] = &["go.env", "VERSION", "pkg", "src"];

/// Under home: where launchers and virtual environments find the real programs.
const STORES: &[&str] = &[
    ".local/share/uv/python",
    ".pyenv/versions",
    ".rustup/settings.toml",
    ".rustup/toolchains",
    ".tool-versions",
];

/// Not searched: they are large, and their symlinks stay within the system's folders.
const DISTRIBUTION: &[&str] = &["/usr/bin", "/usr/sbin"];

impl MountPlan {
    /// Finds a program on PATH to run outside, skipping any that a command could have planted.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let candidates = crate::sandbox::search_path().into_iter();
        (candidates.map(|folder| folder.join(name)))
            .filter(|path| is_program(path))
            .filter_map(|path| resolve(&path).ok())
            .find(|path| {
                !self.is_writable(&path.real)
                    && !self.write_history.may_be_from_command(&path.real)
                    && self.untrusted_link(path).is_none()
            })
            .map(|path| path.real)
    }

    pub(super) fn mount_tools(&mut self, search_path: &[PathBuf]) {
        for store in STORES {
            self.mount_read_only(&self.home.join(store));
        }
        if let Some(rustup) = std::env::var_os("RUSTUP_HOME").map(PathBuf::from) {
            self.mount_read_only(&rustup.join("settings.toml"));
            self.mount_read_only(&rustup.join("toolchains"));
        }
        let mut seen = DISTRIBUTION.iter().map(PathBuf::from).collect();
        for folder in search_path {
            self.mount_programs(folder, &mut seen);
        }
    }

    fn mount_programs(&mut self, folder: &Path, seen: &mut BTreeSet<PathBuf>) {
        let Some(folder) = self.mount_read_only(folder) else {
            return;
        };
        // A folder that a command can write must not influence what the next command sees.
        if self.is_writable(&folder) || !seen.insert(folder.clone()) {
            return;
        }
        if let Some(root) = folder.parent().filter(|_| holds_programs(&folder)) {
            self.mount_installation(root);
        }
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                self.mount_link_target(&entry.path(), seen);
            } else if (name.starts_with('.') || name.starts_with("credentials"))
                && !is_program(&entry.path())
            {
                self.mask(&entry.path());
            }
        }
    }

    fn mount_installation(&mut self, root: &Path) {
        let parts = if root == self.home {
            &[]
        } else if root == self.home.join(".local") {
            &["lib"][..]
        } else if root.join("go.env").is_file() {
            &[INSTALLATION_ENTRIES, GO_ENTRIES].concat()
        } else {
            INSTALLATION_ENTRIES
        };
        for part in parts {
            self.mount_read_only(&root.join(part));
        }
    }

    /// pipx, uv and npm put a symlink on PATH and the program elsewhere.
    fn mount_link_target(&mut self, link: &Path, seen: &mut BTreeSet<PathBuf>) {
        let Ok(resolved) = resolve(link) else { return };
        if !is_program(&resolved.real) || self.untrusted_link(&resolved).is_some() {
            return;
        }
        let program = &resolved.real;
        let packages = (program.ancestors()).filter(|folder| folder.ends_with("node_modules"));
        if let Some(packages) = packages.last() {
            self.mount_read_only(packages);
        } else if let Some(folder) = program.parent().filter(|folder| holds_programs(folder)) {
            self.mount_programs(folder, seen);
        }
        self.mount_read_only(link);
    }
}

fn holds_programs(folder: &Path) -> bool {
    PROGRAM_FOLDERS.iter().any(|name| folder.ends_with(name))
}

pub fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|kind| kind.is_file() && kind.permissions().mode() & 0o111 != 0)
}
