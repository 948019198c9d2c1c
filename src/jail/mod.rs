//! Runs a command whose only way out is the gateway.
//!
//! bubblewrap makes the namespaces and mounts what [`View`] lists. The first process inside is this
//! program again (`init`). It binds the proxy's port there and hands the listener out, so no path
//! or relay joins the two sides; then it starts the command and watches over it.

mod additions;
mod bubblewrap;
mod channel;
mod descriptors;
mod environment;
mod guard;
mod init;
#[cfg(target_os = "linux")]
mod kernel;
#[cfg(not(target_os = "linux"))]
#[path = "no_kernel.rs"]
mod kernel;
mod resolve;
mod signals;
mod terminal;
#[cfg(test)]
mod tests;
mod tools;
mod unconfined;
mod view;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use additions::{Additions, GeneratedFile, Placement};
pub use bubblewrap::Jail;
pub use environment::environment;
pub use guard::Guarded;
pub use terminal::Terminal;
pub use unconfined::run as run_unconfined;
pub use view::{Grants, View};

/// Inside the jail: the CA bundle, and this program in `bin`.
pub const OWN_FOLDER: &str = "/run/keystile";
/// From SIGTERM to SIGKILL, once the time is up.
const GRACE: Duration = Duration::from_secs(2);

/// What to run.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// The whole environment.
    pub env: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
    pub cpu_time: Option<Duration>,
    pub memory: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    NotFound,
    NotStarted(String),
    /// A wall no longer stood, so the command was killed. Says which.
    Breached(String),
}

/// The steps for which this program runs itself.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Stage {
    Init,
    Foreground,
}

impl Stage {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Init => init::run(),
            Self::Foreground => terminal::take_foreground(),
        }
    }
}

impl Job {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        (command.args(&self.args).env_clear()).envs(self.env.iter().cloned());
        command
    }

    async fn time_is_up(&self) {
        match self.timeout {
            Some(timeout) => tokio::time::sleep(timeout).await,
            None => std::future::pending().await,
        }
    }
}

impl Ending {
    /// As shells and `timeout` have it.
    pub fn status(&self) -> i32 {
        match self {
            Self::Exited(status) => *status,
            Self::Signalled(signal) => 128 + signal,
            Self::TimedOut => 124,
            Self::NotFound => 127,
            Self::NotStarted(_) => 126,
            Self::Breached(_) => 2,
        }
    }

    fn of_status(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) => Self::Signalled(signal),
            None => Self::Exited(status.code().unwrap_or(1)),
        }
    }

    fn of_failed_start(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NotFound,
            _ => Self::NotStarted(error.to_string()),
        }
    }
}

/// The folders on PATH, less those that depend on the working folder.
fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| environment::DEFAULT_PATH.into());
    let folders = std::env::split_paths(&path);
    folders.filter(|folder| folder.is_absolute()).collect()
}

fn shown(path: &std::path::Path) -> String {
    crate::text::printable(&path.to_string_lossy())
}
