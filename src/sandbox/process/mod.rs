//! The sandbox's processes: how they start, what they may ask of the kernel, and how they end.
//!
//! bubblewrap makes the namespaces. The first process inside is this program again (`init`). It
//! binds the proxy's port there and hands the listener out, so no path or relay joins the two
//! sides; then it starts the command and watches over it.

mod apparmor;
mod bubblewrap;
mod cgroup;
pub(super) mod channel;
mod descriptors;
#[cfg_attr(
    not(all(
        target_os = "linux",
        any(target_arch = "x86_64", target_arch = "aarch64")
    )),
    path = "no_execs.rs"
)]
mod execs;
mod freeze;
pub(super) mod init;
mod job;
#[cfg_attr(not(target_os = "linux"), path = "no_kernel.rs")]
mod kernel;
mod modes;
mod pty;
mod relay;
mod signals;
mod streams;
mod supervisor;
mod terminal;
mod unconfined;

use std::time::Duration;

pub use bubblewrap::Jail;
pub use cgroup::Cgroup;
pub use job::{Confinement, Ending, Job};
pub use unconfined::run as run_unconfined;

/// From SIGTERM to SIGKILL, once the time is up.
const GRACE: Duration = Duration::from_secs(2);
