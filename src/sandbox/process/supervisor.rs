//! Supervises the command from outside: forwards signals, relays the terminal, and follows job
//! control.

use std::future::pending;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::process::{Signal, kill_current_process_group};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;
use tokio::time::timeout;

use super::channel::{InitChannel, InitReport, InitRequest};
use super::signals::{self, Signals};
use super::streams::StdStreams;
use super::tty::relay::{RecentKey, TerminalRelay};
use super::{ExitReason, KILL_GRACE};

const STOPPED_ITSELF: &str =
    "the command has stopped itself; Ctrl-C interrupts it, and Ctrl-Z and then `fg` continue it";

pub struct SandboxSupervisor {
    pub channel: InitChannel,
    pub signals: Signals,
    pub relay: Option<TerminalRelay>,
    pub in_job: bool,
    pub has_timeout: bool,
    pub programs: Receiver<Option<PathBuf>>,
}

/// The progress of a Ctrl-Z.
#[derive(Clone, Copy, PartialEq)]
enum StopState {
    None,
    /// The command has been sent SIGTSTP.
    Requested,
    /// The job was continued before the command had stopped.
    Cancelled,
    /// The command has stopped, and SIGTSTP is on its way to the job.
    StoppingJob,
    /// The command stopped itself. `run` keeps running, since there may be no shell to continue it.
    SelfStopped,
}

impl StopState {
    fn is_frozen(self) -> bool {
        matches!(self, Self::StoppingJob | Self::SelfStopped)
    }
}

impl SandboxSupervisor {
    /// Returns `None` if the sandbox's init process has died.
    pub async fn wait(
        &mut self,
        on_program: impl Fn(Option<&Path>),
        breach: impl Future<Output = String>,
    ) -> Option<ExitReason> {
        let mut breach = std::pin::pin!(breach);
        let mut breached = None;
        let mut stop = StopState::None;
        // SIGTTIN or SIGTTOU, while the sandbox is being frozen.
        let mut deferred = None;
        let exit = loop {
            tokio::select! {
                report = self.channel.receive() => match report {
                    Ok(InitReport::Ended(exit)) => break Some(exit),
                    Ok(InitReport::Stopped) => {
                        deferred = None;
                        stop = self.on_stopped(stop).await;
                    }
                    Ok(InitReport::Frozen) => if let Some(signal) = deferred.take() {
                        if !self.relay.as_ref().is_some_and(TerminalRelay::in_foreground) {
                            signals::suspend(signal);
                        }
                        stop = self.thaw(stop).await;
                    },
                    Err(_) => break None,
                },
                signal = self.signals.next() => match signal {
                    Signal::CONT => {
                        self.relay.iter_mut().for_each(TerminalRelay::resume);
                        if deferred.take().is_some() || stop.is_frozen() {
                            stop = self.thaw(stop).await;
                        }
                        if stop == StopState::Requested {
                            stop = StopState::Cancelled;
                        }
                    }
                    Signal::TSTP if stop.is_frozen() => stop = self.suspend().await,
                    Signal::TSTP => {
                        stop = StopState::Requested;
                        self.send(InitRequest::SignalForeground(signal.as_raw())).await;
                    }
                    Signal::TTIN | Signal::TTOU => {
                        deferred = Some(signal);
                        self.send(InitRequest::Freeze).await;
                    }
                    _ => {
                        self.forward(signal).await;
                        if stop == StopState::SelfStopped && signals::TERMINATING.contains(&signal) {
                            stop = self.thaw(stop).await;
                        }
                    }
                },
                Some(path) = self.programs.recv() => on_program(path.as_deref()),
                // Dropping the relay closes the master, which passes the hangup on. While the
                // sandbox is frozen, no keys are read.
                () = until_hangup(self.relay.as_mut()), if !stop.is_frozen() => self.relay = None,
                why = &mut breach, if breached.is_none() => {
                    breached = Some(ExitReason::Breached(why));
                    let _ = self.channel.stream.shutdown().await;
                }
            }
        };
        while let Ok(path) = self.programs.try_recv() {
            on_program(path.as_deref());
        }
        breached.or(exit)
    }

    /// Writes the remaining output and restores the terminal. A signal ends the wait for a reader.
    pub async fn finish(
        mut self,
        mut streams: StdStreams,
        exit: &ExitReason,
    ) -> anyhow::Result<()> {
        let interrupted = matches!(&self.relay, Some(relay) if relay.follows_interrupt());
        let written = async {
            if let Some(mut relay) = self.relay.take() {
                let _ = relay.drain().await;
            }
            streams.finish().await
        };
        let was_killed = matches!(exit, ExitReason::TimedOut | ExitReason::Breached(_));
        let deadline = async {
            if !was_killed {
                self.signals.next_terminating().await;
            }
            tokio::time::sleep(KILL_GRACE).await;
        };
        let written = tokio::select! {
            written = written => written,
            () = deadline => Ok(()),
        };
        // The terminal was raw, so a script around `run` has not received the Ctrl-C as SIGINT.
        if self.in_job && interrupted && exit.status() == 128 + Signal::INT.as_raw() {
            let _ = kill_current_process_group(Signal::INT);
        }
        written
    }

    async fn forward(&mut self, signal: Signal) {
        let number = signal.as_raw();
        let request = match signal {
            Signal::INT | Signal::QUIT if self.in_job => InitRequest::SignalForeground(number),
            _ => InitRequest::SignalCommand(number),
        };
        self.send(request).await;
    }

    /// `run` stops only if the user asked for it. Any key counts, as with an editor's `:suspend`.
    /// But a command can make the terminal send keys, so with a timeout set only Ctrl-Z counts.
    async fn on_stopped(&mut self, stop: StopState) -> StopState {
        if stop == StopState::Cancelled {
            return self.thaw(StopState::None).await;
        }
        if let Some(relay) = &mut self.relay {
            let by_key = match relay.take_key() {
                Some(RecentKey::Suspend) => true,
                Some(RecentKey::Other) => !self.has_timeout,
                None => false,
            };
            let _ = timeout(KILL_GRACE, relay.drain()).await;
            relay.restore_modes();
            if by_key && kill_current_process_group(Signal::TSTP).is_ok() {
                return StopState::StoppingJob;
            }
        }
        if stop == StopState::Requested {
            return self.suspend().await;
        }
        // On a thread, since standard error may be a pipe that the command has filled.
        std::thread::spawn(|| print_notice(STOPPED_ITSELF));
        StopState::SelfStopped
    }

    async fn suspend(&mut self) -> StopState {
        self.relay.iter_mut().for_each(TerminalRelay::restore_modes);
        signals::suspend(Signal::TSTP);
        self.thaw(StopState::None).await
    }

    /// Continues the sandbox, and returns the new state.
    async fn thaw(&mut self, stop: StopState) -> StopState {
        self.send(InitRequest::Continue).await;
        if stop.is_frozen() {
            StopState::None
        } else {
            stop
        }
    }

    /// Sending fails only if the sandbox has ended, which `wait` is about to learn.
    async fn send(&mut self, request: InitRequest) {
        let _ = self.channel.send(&request).await;
    }
}

async fn until_hangup(relay: Option<&mut TerminalRelay>) {
    match relay {
        Some(relay) => drop(relay.run().await),
        None => pending().await,
    }
}

pub fn print_notice(line: &str) {
    let _ = io::stderr().write_all(format!("keystile: {line}\n").as_bytes());
}
