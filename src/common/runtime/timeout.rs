//! A timeout for deciding that a store or a resolver is silent. It leaves out the time that we
//! spend in the runtime's queue, or one busy sandbox could have them declared dead for everyone.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

/// More turns than any such call needs.
const STEPS: u32 = 16;
/// However busy the runtime is, the wait ends at this multiple of the limit.
const MAX_STRETCH: u32 = 10;

#[derive(Debug, PartialEq)]
pub struct Elapsed;

pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    let steps = async {
        for _ in 0..STEPS {
            sleep(limit / STEPS).await;
            // A wake from another thread, as the answer's may be, joins the slowest queue.
            let _ = spawn_blocking(|| ()).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        _ = tokio::time::timeout(limit.saturating_mul(MAX_STRETCH), steps) => Err(Elapsed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn silence_times_out_and_a_runtime_that_was_busy_does_not() {
        let limit = Duration::from_millis(400);
        assert_eq!(
            timeout(limit, std::future::pending::<()>()).await,
            Err(Elapsed)
        );

        tokio::spawn(async move { std::thread::sleep(limit + limit / 4) });
        let answered = async {
            for _ in 0..3 {
                sleep(Duration::from_millis(1)).await;
            }
        };
        assert_eq!(timeout(limit, answered).await, Ok(()));
    }
}
