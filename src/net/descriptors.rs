//! Divides the process's open-file limit, so that no kind of connection can starve another.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Kept free for files, and for accepting clients in order to refuse them.
const RESERVED: usize = 64;

/// Raises the soft limit to the hard limit.
pub fn raise_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub fn limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit.try_into().unwrap_or(usize::MAX))
}

pub fn for_admin() -> usize {
    (limit() / 32).clamp(32, 512)
}

pub fn for_idle_connections() -> usize {
    (limit() / 16).min(8192)
}

/// The cap on client connections. As many descriptors again are left for their origin connections.
pub fn for_clients() -> usize {
    let left = limit().saturating_sub(RESERVED + for_admin() + for_idle_connections());
    (left / 2).max(1)
}
