//! git over HTTP: the smart protocol, the dumb protocol's reads, and LFS.

mod action;
pub mod ancestry;
pub mod fetch;
mod object;
mod pkt_line;
mod push;
mod refusal;
mod request;
mod rule;
#[cfg(test)]
mod tests;

pub use action::GitAction;
pub use object::SignableObject;
#[cfg(any(test, fuzzing))]
pub use push::RefChange;
pub use push::{CommandScanner, Push};
pub use refusal::{GitClient, refusal};
pub use request::{
    GitBodyNeed, GitRequest, PUSH_SUFFIX, body_need, is_push_path, is_smart_fetch, read,
};
pub use rule::{GitRule, GitSyntax};
