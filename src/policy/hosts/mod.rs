//! The patterns of `hosts` and `block`, and their index.

mod map;
mod pattern;

pub use map::HostMap;
pub use pattern::{HostPattern, LabelPattern, NamePattern};
