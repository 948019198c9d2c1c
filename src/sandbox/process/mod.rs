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
mod job;
mod pipes;
#[cfg_attr(not(target_os = "linux"), path = "restrict_unsupported.rs")]
mod restrict;
mod signals;
mod streams;
mod supervisor;
mod tty;
mod unconfined;

use std::time::Duration;

pub use bubblewrap::SandboxProcess;
pub use cgroup::Cgroup;
pub use job::{Confinement, ExitReason, SandboxJob};
pub use unconfined::run as run_unconfined;

/// The time between SIGTERM and SIGKILL after a timeout.
const KILL_GRACE: Duration = Duration::from_secs(2);
