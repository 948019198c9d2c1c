//! Shares out the process's limit on open files, so that no use of them can starve another.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For files, and for turning clients away.
const RESERVED: usize = 64;

/// Raises the limit as far as is allowed.
pub fn raise() {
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

/// For connections to origins that wait to be used again.
pub fn for_spare_links() -> usize {
    (limit() / 16).min(8192)
}

/// For connections from clients, and as many again for their requests in flight.
pub fn for_clients() -> usize {
    let left = limit().saturating_sub(RESERVED + for_admin() + for_spare_links());
    (left / 2).max(1)
}
