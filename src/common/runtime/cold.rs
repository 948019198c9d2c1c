//! Moves rarely taken async steps off the hot path.

use futures_util::future::BoxFuture;

/// Boxes `step` and keeps its code out of line. Awaited directly, it would enlarge every request's
/// future and be inlined into the hot path.
#[cold]
#[inline(never)]
pub fn boxed_cold<'a, T>(step: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    Box::pin(step)
}
