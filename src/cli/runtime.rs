//! Runs a command's asynchronous part.

use std::num::NonZeroUsize;

use tokio::runtime::Builder;

pub fn block_on<T>(
    threads: NonZeroUsize,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let runtime = match threads.get() {
        1 => Builder::new_current_thread().enable_all().build(),
        count => Builder::new_multi_thread()
            .worker_threads(count)
            .enable_all()
            .build(),
    }?;
    let done = runtime.block_on(work);
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_background();
    done
}
