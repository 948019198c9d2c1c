//! Operations on the host's files that are safe in folders that a command can write.

pub mod nofollow;
pub mod raw_path;
pub mod resolve;
pub mod stubs;
