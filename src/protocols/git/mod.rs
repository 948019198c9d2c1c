//! git over HTTP: the smart protocol, the dumb protocol's reads, and LFS.

mod action;
mod push;
mod refusal;
mod request;
mod rule;
#[cfg(test)]
mod tests;

pub use action::GitAction;
pub use push::Progress;
#[cfg(any(test, fuzzing))]
pub use push::{Change, Push};
pub use refusal::{GitClient, refusal};
pub use request::{Git, Needs, PUSH_SUFFIX, is_push_path, is_smart_fetch, needs, read};
pub use rule::{GitRule, GitSyntax};
