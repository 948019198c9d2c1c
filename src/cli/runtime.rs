//! Runs a command's asynchronous part.

use std::num::NonZeroUsize;
use std::time::Duration;

use tokio::runtime::Builder;

use crate::common::runtime::tasks;

/// How long a command has to shut down after a background task has failed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub fn block_on<T>(
    threads: NonZeroUsize,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut builder = match threads.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let builder = builder.worker_threads(threads.get()).enable_all();
    let runtime = builder.build()?;
    let done = runtime.block_on(async {
        let shutdown_timeout = async {
            tasks::failed().await;
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
        };
        tokio::select! {
            done = work => done,
            () = shutdown_timeout => Err(anyhow::anyhow!("it did not stop in time")),
        }
    });
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_background();
    tasks::failure().map_or(done, |failure| Err(failure.clone().into()))
}
