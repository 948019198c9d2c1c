//! `--no-isolation`: the command as a plain child.

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::termios::tcgetattr;
use tokio::time::timeout;

use super::signals::{Signals, TERMINATING};
use super::tty::Terminal;
use super::{ExitReason, KILL_GRACE, SandboxJob};

pub async fn run(job: SandboxJob) -> anyhow::Result<ExitReason> {
    let terminal = Terminal::controlling();
    let in_foreground = terminal.as_ref().filter(|it| it.in_foreground());
    let modes = in_foreground.and_then(|terminal| tcgetattr(terminal).ok());
    let exit = supervise(job, terminal.is_some()).await?;
    if let Some(terminal) = terminal {
        let _ = terminal.reclaim();
        if let Some(modes) = modes.filter(|_| !matches!(exit, ExitReason::Exited(_))) {
            terminal.set_modes(&modes);
        }
    }
    Ok(exit)
}

/// On a terminal the command must stay in this process group. Elsewhere it gets its own, so that a
/// timeout reaches its children too.
async fn supervise(job: SandboxJob, on_terminal: bool) -> anyhow::Result<ExitReason> {
    let mut signals = Signals::catch()?;
    let mut command = tokio::process::Command::from(job.command());
    if !on_terminal {
        command.process_group(0);
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(ExitReason::from_spawn_error(&error)),
    };
    let pid = (child.id().and_then(|id| Pid::from_raw(id.cast_signed())))
        .context("the command has no process id")?;
    let mut time_is_up = std::pin::pin!(job.wait_for_timeout());
    loop {
        tokio::select! {
            status = child.wait() => return Ok(ExitReason::from_status(status?)),
            signal = signals.next() => {
                // The terminal has already sent these to the whole process group.
                if !(on_terminal && [Signal::INT, Signal::QUIT].contains(&signal)) {
                    let _ = kill_process(pid, signal);
                }
                // The command may have stopped itself.
                if TERMINATING.contains(&signal) {
                    let _ = kill_process(pid, Signal::CONT);
                }
            }
            () = &mut time_is_up => break,
        }
    }
    let _ = match on_terminal {
        true => kill_process(pid, Signal::TERM),
        false => kill_process_group(pid, Signal::TERM),
    };
    let _ = timeout(KILL_GRACE, child.wait()).await;
    if !on_terminal {
        let _ = kill_process_group(pid, Signal::KILL);
    }
    let _ = child.kill().await;
    Ok(ExitReason::TimedOut)
}
