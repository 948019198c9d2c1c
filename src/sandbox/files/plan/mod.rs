//! Plans what bubblewrap mounts: the system's folders, the user's grants, and the tools on PATH.

pub mod bwrap_args;
mod gateway_files;
mod grants;
mod mounts;
#[cfg(test)]
mod tests;
mod tools;

use std::path::Path;

pub use gateway_files::Guarded;
pub use grants::Grants;
pub use mounts::{Mount, View};

use super::host_fs::resolve::resolve;
use super::state::write_history::Written;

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
        view.show_tools(&crate::sandbox::search_path());
        for name in CREDENTIALS {
            view.hide(&resolve(&view.home.join(name))?.real);
        }
        view.guard(guarded)?;
        Ok(view)
    }
}
