//! Supervises background tasks. Tokio swallows a task's panic, but a gateway whose timeout,
//! revocation or reload task has died must stop.

use std::panic::AssertUnwindSafe;
use std::sync::{LazyLock, OnceLock};

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

static PROCESS: LazyLock<TaskSupervisor> = LazyLock::new(TaskSupervisor::default);

#[derive(Clone, Debug, thiserror::Error)]
#[error("the background task `{task}` {how}; this is a bug in Keystile")]
pub struct TaskFailure {
    task: &'static str,
    how: &'static str,
}

#[derive(Default)]
struct TaskSupervisor {
    first: OnceLock<TaskFailure>,
    failed: CancellationToken,
}

/// Starts a task that may end, but whose panic fails the process.
pub fn spawn(
    name: &'static str,
    work: impl Future<Output = ()> + Send + 'static,
) -> JoinHandle<()> {
    tokio::spawn(supervised(name, work))
}

/// Like [`spawn`], for a caller that spawns the future itself.
pub fn supervised(name: &'static str, work: impl Future<Output = ()>) -> impl Future<Output = ()> {
    PROCESS.watch(name, work, true)
}

/// Supervises a task that must never end: its return fails the process too.
pub fn supervised_forever(
    name: &'static str,
    work: impl Future<Output = ()>,
) -> impl Future<Output = ()> {
    PROCESS.watch(name, work, false)
}

pub fn failure() -> Option<&'static TaskFailure> {
    PROCESS.first.get()
}

pub async fn failed() {
    PROCESS.failed.cancelled().await;
}

impl TaskSupervisor {
    fn watch(
        &self,
        task: &'static str,
        work: impl Future<Output = ()>,
        may_end: bool,
    ) -> impl Future<Output = ()> {
        AssertUnwindSafe(work).catch_unwind().map(move |ended| {
            let how = match ended {
                Ok(()) if may_end => return,
                Ok(()) => "ended",
                Err(_) => "panicked",
            };
            let failure = TaskFailure { task, how };
            tracing::error!("stopping, since {failure}");
            let _ = self.first.set(failure);
            self.failed.cancel();
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failure_of(work: impl Future<Output = ()>, may_end: bool) -> Option<&'static str> {
        let supervisor = TaskSupervisor::default();
        supervisor.watch("reload", work, may_end).await;
        let how = supervisor.first.get().map(|failure| failure.how);
        assert_eq!(supervisor.failed.is_cancelled(), how.is_some());
        how
    }

    #[tokio::test]
    async fn a_panic_is_a_failure_and_so_is_the_end_of_an_endless_task() {
        assert_eq!(failure_of(async { panic!() }, true).await, Some("panicked"));
        assert_eq!(failure_of(async {}, false).await, Some("ended"));
        assert_eq!(failure_of(async {}, true).await, None);
    }
}
