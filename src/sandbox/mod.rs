//! The isolation of `keystile run`: runs a command whose only way out is the gateway.

mod environment;
mod fd_passing;
pub mod files;
mod namespace_helper;
pub mod network;
pub mod process;

use std::path::{Path, PathBuf};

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

/// What a preset or a toolchain needs in the sandbox beyond the user's own files.
#[derive(Default)]
pub struct Additions {
    /// The user's `--env` overrides these.
    pub variables: Vec<(String, String)>,
    pub files: Vec<GeneratedFile>,
}

pub struct GeneratedFile {
    /// Absolute, or relative to the sandbox's home. It need not exist on the host.
    pub path: PathBuf,
    pub content: Vec<u8>,
    pub placement: Placement,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum Placement {
    /// Mounted read-only for this run.
    ReadOnly,
    /// In a writable folder that is discarded after the run, even in a kept home.
    Temporary,
    /// Written into home unless the file exists already. The program may then change it.
    Default,
}

impl Additions {
    pub fn extend(&mut self, other: Self) {
        self.variables.extend(other.variables);
        self.files.extend(other.files);
    }
}
