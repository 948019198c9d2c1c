//! Runs a command's asynchronous part.

use std::num::NonZeroUsize;

use tokio::runtime::Builder;

use crate::stream::pace;

pub fn block_on<T>(
    threads: NonZeroUsize,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut builder = match threads.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let builder = builder.worker_threads(threads.get()).enable_all();
    let runtime = builder.on_thread_park(pace::before_sleep).build()?;
    let done = runtime.block_on(work);
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_background();
    done
}
