//! Keeps the steps that most requests skip out of their way.

use futures_util::future::BoxFuture;

/// Gives `step` its own allocation and its own code. Awaited in place, it would enlarge every
/// request's state, and be compiled into the middle of the usual path.
#[cold]
#[inline(never)]
pub fn rare<'a, T>(step: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    Box::pin(step)
}
