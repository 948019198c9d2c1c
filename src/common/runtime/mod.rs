//! Async helpers: supervised tasks, timeouts, capacity counters and rate limiting.

pub mod capacity;
pub mod idle;
pub mod inline_io;
pub mod tasks;
pub mod timeout;
pub mod token_bucket;

use futures_util::future::BoxFuture;

/// Boxes `step` and keeps its code out of line. Awaited directly, it would enlarge every request's
/// future and be inlined into the hot path.
#[cold]
#[inline(never)]
pub fn boxed_cold<'a, T>(step: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    Box::pin(step)
}
