//! Plans what bubblewrap mounts: the system's folders, the user's grants, and the tools on PATH.

pub mod bwrap_args;
mod gateway_files;
mod grants;
mod mounts;
#[cfg(test)]
mod tests;
mod tools;

use std::path::Path;

pub use gateway_files::GatewayFiles;
pub use grants::Grants;
pub use mounts::{Mount, MountPlan};

use super::host_fs::resolve::resolve;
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
}
