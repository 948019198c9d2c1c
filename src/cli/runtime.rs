//! Runs a command's asynchronous part.

use std::io;
use std::num::NonZeroUsize;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::common::runtime::{inline_io, tasks};

/// How long a command has to shut down after a background task has failed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub fn block_on<T>(
    threads: NonZeroUsize,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let runtime = build(threads)?;
    let done = runtime.block_on(supervise(work));
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_background();
    done
}

/// The same for a gateway. With one thread, it writes the audit log on that thread.
pub fn run_gateway<T>(
    threads: NonZeroUsize,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    match threads.get() {
        1 => inline_io::block_on(build(threads)?, supervise(work))?,
        _ => block_on(threads, work),
    }
}

/// AWS-LC takes about 40 ms to seed its generator from CPU jitter. This has it done beside other
/// work, and not at the first handshake.
pub fn seed_random_in_background() {
    let _ = std::thread::Builder::new().spawn(|| aws_lc_rs::rand::fill(&mut [0]));
}

fn build(threads: NonZeroUsize) -> io::Result<Runtime> {
    let mut builder = match threads.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder.worker_threads(threads.get()).enable_all().build()
}

async fn supervise<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let shutdown_timeout = async {
        tasks::failed().await;
        tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
    };
    let done = tokio::select! {
        done = work => done,
        () = shutdown_timeout => Err(anyhow::anyhow!("it did not stop in time")),
    };
    tasks::failure().map_or(done, |failure| Err(failure.clone().into()))
}
