//! The sandbox's processes: how they start, what they may ask of the kernel, and how they end.
//!
//! bubblewrap creates the namespaces. The first process inside is this program again (`init`). It
//! binds the proxy's port there and passes the listener out, so no socket file or relay joins the
//! two sides. Then it starts and supervises the command.

mod apparmor;
mod bubblewrap;
mod cgroup;
pub(super) mod channel;
#[cfg_attr(
    not(all(
        target_os = "linux",
        any(target_arch = "x86_64", target_arch = "aarch64")
    )),
    path = "exec_watch_unsupported.rs"
)]
mod exec_watch;
mod freeze;
mod inherited_fds;
pub(super) mod init;
#[cfg_attr(not(target_os = "linux"), path = "restrict_unsupported.rs")]
mod restrict;
mod signals;
mod streams;
mod supervisor;
mod tty;
mod unconfined;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use bubblewrap::SandboxProcess;
pub use cgroup::Cgroup;
pub use channel::PROXY_PORT;
pub use unconfined::run as run_unconfined;

/// The time between SIGTERM and SIGKILL after a timeout.
const KILL_GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct SandboxJob {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// The whole environment.
    pub env: Vec<(OsString, OsString)>,
    pub confinement: Confinement,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Confinement {
    pub timeout: Option<Duration>,
    pub cpu_time: Option<Duration>,
    pub memory: Option<u64>,
    /// Applies `memory` to the whole process tree. Without a cgroup it applies to each process.
    #[serde(skip)]
    pub cgroup: Option<Arc<Cgroup>>,
    /// The command may make user namespaces, from which it can undo the mounts that protect files.
    pub nested: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ExitReason {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    NotFound,
    NotStarted(String),
    /// A protection was lost, so the command was killed. Holds the reason.
    Breached(String),
}

impl SandboxJob {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        (command.args(&self.args).env_clear()).envs(self.env.iter().cloned());
        command
    }

    async fn wait_for_timeout(&self) {
        match self.confinement.timeout {
            Some(timeout) => tokio::time::sleep(timeout).await,
            None => std::future::pending().await,
        }
    }
}

impl ExitReason {
    /// The exit status, by the conventions of shells and timeout(1).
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

    fn from_status(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) => Self::Signalled(signal),
            None => Self::Exited(status.code().unwrap_or(1)),
        }
    }

    fn from_spawn_error(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NotFound,
            _ => Self::NotStarted(error.to_string()),
        }
    }
}
