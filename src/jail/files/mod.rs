//! The sandbox's files.

mod arguments;
mod guard;
mod resolve;
#[cfg(test)]
mod tests;
mod tools;
mod view;

pub use guard::Guarded;
pub use view::{Grants, View};

use super::{OWN_FOLDER, search_path, shown};
