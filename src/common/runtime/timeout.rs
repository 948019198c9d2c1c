//! A timeout for deciding that a store or a resolver is unresponsive. It excludes time spent in the
//! runtime's queue; otherwise one busy sandbox could get them marked as down for everyone.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

/// The limit is slept in this many steps: more scheduler turns than any such call needs.
const STEPS: u32 = 16;
/// However busy the runtime is, the wait ends at this multiple of the limit.
const MAX_STRETCH: u32 = 10;

#[derive(Debug, PartialEq)]
pub struct TimedOut;

pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, TimedOut> {
    let steps = async {
        for _ in 0..STEPS {
            sleep(limit / STEPS).await;
            // Waits in the runtime's slowest queue, as a wake-up from another thread does.
            let _ = spawn_blocking(|| ()).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        _ = tokio::time::timeout(limit.saturating_mul(MAX_STRETCH), steps) => Err(TimedOut),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_times_out_and_a_runtime_that_was_busy_does_not() {
        let limit = Duration::from_millis(400);
        let silence = std::future::pending::<()>();
        assert_eq!(timeout(limit, silence).await, Err(TimedOut));

        // The clock jumps past the limit while no task runs, as it does when the runtime is busy.
        tokio::spawn(tokio::time::advance(limit + limit / 4));
        let answered = async {
            for _ in 0..3 {
                sleep(Duration::from_millis(1)).await;
            }
        };
        assert_eq!(timeout(limit, answered).await, Ok(()));
    }
}
