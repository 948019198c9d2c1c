//! Stops the whole sandbox along with the command, since a stopped `run` cannot supervise it.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tokio::time::{sleep, timeout};

/// How long the command's process group gets to restore the screen and stop by itself.
const SETTLE: Duration = Duration::from_secs(1);

/// Holds the processes that were stopped before the freeze, and that `thaw` leaves stopped.
pub struct FrozenSandbox(Vec<Pid>);

impl FrozenSandbox {
    /// Freezes the sandbox once the rest of the stopped command's group has stopped too.
    pub async fn after_stop(command: Pid) -> Self {
        let group = getpgid(Some(command));
        let in_group = |pid: &Pid| getpgid(Some(*pid)) == group;
        let settled = async {
            while processes().iter().filter(|it| in_group(it)).any(is_running) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(SETTLE, settled).await;
        Self::now(command)
    }

    pub fn now(command: Pid) -> Self {
        let group = getpgid(Some(command));
        let in_group = |pid: &Pid| getpgid(Some(*pid)) == group;
        let mut stopped = processes();
        stopped.retain(|pid| !in_group(pid) && !is_running(pid));
        let _ = kill_process_group(Pid::INIT, Signal::STOP);
        Self(stopped)
    }

    /// Children first, so that no shell sees its job stopped.
    pub fn thaw(self) {
        for pid in processes().into_iter().rev() {
            if !self.0.contains(&pid) {
                let _ = kill_process(pid, Signal::CONT);
            }
        }
    }
}

/// Continues the stopped members of a process group, so that they can act on a signal.
pub fn continue_group(group: Pid) {
    for pid in processes().into_iter().rev() {
        if getpgid(Some(pid)) == Ok(group) && !is_running(&pid) {
            let _ = kill_process(pid, Signal::CONT);
        }
    }
}

/// Every process but this one, in ascending order of id.
fn processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(|pid| !pid.is_init()).collect()
}

fn is_running(pid: &Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    (stat.rsplit_once(") ")).is_some_and(|(_, fields)| !fields.starts_with(['T', 'Z']))
}
