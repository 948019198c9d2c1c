//! The isolation of `keystile run`: runs a command whose only way out is the gateway.

mod additions;
mod environment;
mod fd_passing;
pub mod files;
mod helper;
pub mod network;
pub mod process;

use std::path::{Path, PathBuf};

pub use additions::{Additions, GeneratedFile, Placement};
pub use environment::Environment;

/// The folder inside the sandbox that holds the CA bundles, and this program in `bin`.
pub const RUNTIME_DIR: &str = "/run/keystile";

/// The steps for which this program runs itself.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum InternalStage {
    Init,
    Network,
    Mounts,
}

impl InternalStage {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Init => process::init::run(),
            #[cfg(target_os = "linux")]
            Self::Mounts => files::mount_helper::run(),
            #[cfg(not(target_os = "linux"))]
            Self::Mounts => anyhow::bail!("isolation needs Linux"),
            Self::Network => network::run_helper(),
        }
    }
}

/// The absolute folders on PATH.
fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| environment::DEFAULT_PATH.into());
    let folders = std::env::split_paths(&path);
    folders.filter(|folder| folder.is_absolute()).collect()
}

fn display_path(path: &Path) -> String {
    crate::common::text::printable(&path.to_string_lossy())
}
