//! The sandbox's files.
//!
//! [`View`] lists what bubblewrap mounts. [`Protection`] then surveys the command's folders, has the
//! mounter cover what is secret or obeyed outside, and sweeps the folders when the command has ended.

mod arguments;
mod clean_up;
mod covers;
mod generated;
mod git;
mod grants;
mod guard;
mod hidden;
mod homes;
mod journal;
#[cfg(target_os = "linux")]
pub(super) mod mounter;
mod names;
mod nofollow;
mod orders;
mod protection;
mod redact;
mod report;
mod repositories;
mod resolve;
mod run_folder;
mod secret_files;
mod settings;
mod stubs;
mod survey;
mod sweep;
#[cfg(test)]
mod tests;
mod tools;
mod view;
mod written;

pub use git::user_settings::GitHosts;
pub use grants::Grants;
pub use guard::Guarded;
pub use homes::{Home, project_name};
pub use protection::{Inputs, Protection};
pub use redact::Redactor;
pub use run_folder::private_folder;
pub use view::View;

use super::{OWN_FOLDER, search_path, shown};
