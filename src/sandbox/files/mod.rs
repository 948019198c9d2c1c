//! The sandbox's files. [`Protection`] drives these steps for one run:
//!
//! 1. `plan` lists what bubblewrap mounts, as a [`MountPlan`].
//! 2. `scan` finds the files that hold secrets, or that programs outside obey (run or load).
//! 3. `protection` chooses an overmount for each, and `journal` records the state before the run.
//! 4. `mount_helper` carries out the resulting `mount_request`, and keeps the mounts in place.
//! 5. `cleanup` scans again at exit, and disarms what no mount could prevent.

mod cleanup;
mod git;
mod host_fs;
mod journal;
#[cfg(target_os = "linux")]
pub(super) mod mount_helper;
mod mount_request;
mod names;
mod parallel_walk;
mod plan;
mod protection;
mod redact;
mod scan;
mod state;

pub use git::user_settings::{CommitSigning, GitHosts};
pub use plan::{GatewayFiles, Grants, MountPlan};
pub use protection::{MountPreparation, Protection, RuntimeProtectionInputs};
pub use redact::Redactor;
pub use state::homes::KeptHome;
pub use state::{private_folder, project_name};
