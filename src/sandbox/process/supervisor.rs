//! Supervises the command from outside: forwards signals, relays the terminal, and follows job
//! control.

use std::future::pending;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::process::{Signal, kill_current_process_group};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;
use tokio::time::timeout;

use super::channel::{Channel, Report, Request};
use super::signals::{self, Signals};
use super::streams::Streams;
use super::tty::relay::{Key, Relay};
use super::{Ending, GRACE};

const STOPPED_ITSELF: &str =
    "the command has stopped itself; Ctrl-C interrupts it, and Ctrl-Z and then `fg` continue it";

pub struct Supervisor {
    pub channel: Channel,
    pub signals: Signals,
    pub relay: Option<Relay>,
    pub in_job: bool,
    pub has_timeout: bool,
    pub programs: Receiver<Option<PathBuf>>,
}

/// The progress of a Ctrl-Z.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    None,
    /// The command has been sent SIGTSTP.
    Asked,
    /// The job was continued before the command had stopped.
    Cancelled,
    /// The command has stopped, and SIGTSTP is on its way to the job.
    Spreading,
    /// The command stopped itself. `run` keeps running, since there may be no shell to continue it.
    Unasked,
}

impl Stop {
    fn is_frozen(self) -> bool {
        matches!(self, Self::Spreading | Self::Unasked)
    }
}

impl Supervisor {
    /// Returns `None` if the sandbox's init process has died.
    pub async fn wait(
        &mut self,
        on_program: impl Fn(Option<&Path>),
        breach: impl Future<Output = String>,
    ) -> Option<Ending> {
        let mut breach = std::pin::pin!(breach);
        let mut breached = None;
        let mut stop = Stop::None;
        // SIGTTIN or SIGTTOU, while the sandbox is being frozen.
        let mut deferred = None;
        let ending = loop {
            tokio::select! {
                report = self.channel.receive() => match report {
                    Ok(Report::Ended(ending)) => break Some(ending),
                    Ok(Report::Stopped) => {
                        deferred = None;
                        stop = self.follow_stop(stop).await;
                    }
                    Ok(Report::Frozen) => if let Some(signal) = deferred.take() {
                        if !self.relay.as_ref().is_some_and(Relay::in_foreground) {
                            signals::suspend(signal);
                        }
                        stop = self.thaw(stop).await;
                    },
                    Err(_) => break None,
                },
                signal = self.signals.next() => match signal {
                    Signal::CONT => {
                        self.relay.iter_mut().for_each(Relay::resume);
                        if deferred.take().is_some() || stop.is_frozen() {
                            stop = self.thaw(stop).await;
                        }
                        if stop == Stop::Asked {
                            stop = Stop::Cancelled;
                        }
                    }
                    Signal::TSTP if stop.is_frozen() => stop = self.suspend().await,
                    Signal::TSTP => {
                        stop = Stop::Asked;
                        self.ask(Request::SignalForeground(signal.as_raw())).await;
                    }
                    Signal::TTIN | Signal::TTOU => {
                        deferred = Some(signal);
                        self.ask(Request::Freeze).await;
                    }
                    _ => {
                        self.forward(signal).await;
                        if stop == Stop::Unasked && signals::ENDING.contains(&signal) {
                            stop = self.thaw(stop).await;
                        }
                    }
                },
                Some(path) = self.programs.recv() => on_program(path.as_deref()),
                // Dropping the relay closes the master, which passes the hangup on. While the
                // sandbox is frozen, no keys are read.
                () = until_hangup(self.relay.as_mut()), if !stop.is_frozen() => self.relay = None,
                why = &mut breach, if breached.is_none() => {
                    breached = Some(Ending::Breached(why));
                    let _ = self.channel.stream.shutdown().await;
                }
            }
        };
        while let Ok(path) = self.programs.try_recv() {
            on_program(path.as_deref());
        }
        breached.or(ending)
    }

    /// Writes the remaining output and restores the terminal. A signal ends the wait for a reader.
    pub async fn finish(mut self, mut streams: Streams, ending: &Ending) -> anyhow::Result<()> {
        let interrupted = self.relay.as_ref().is_some_and(Relay::follows_interrupt);
        let written = async {
            if let Some(mut relay) = self.relay.take() {
                let _ = relay.drain().await;
            }
            streams.finish().await
        };
        let cut_short = matches!(ending, Ending::TimedOut | Ending::Breached(_));
        let patience = async {
            if !cut_short {
                self.signals.next_to_end().await;
            }
            tokio::time::sleep(GRACE).await;
        };
        let written = tokio::select! {
            written = written => written,
            () = patience => Ok(()),
        };
        // The terminal was raw, so a script around `run` has not received the Ctrl-C as SIGINT.
        if self.in_job && interrupted && ending.status() == 128 + Signal::INT.as_raw() {
            let _ = kill_current_process_group(Signal::INT);
        }
        written
    }

    async fn forward(&mut self, signal: Signal) {
        let number = signal.as_raw();
        let request = match signal {
            Signal::INT | Signal::QUIT if self.in_job => Request::SignalForeground(number),
            _ => Request::SignalCommand(number),
        };
        self.ask(request).await;
    }

    /// `run` stops only if the user asked for it. Any key counts, as with an editor's `:suspend`.
    /// But a command can make the terminal send keys, so with a timeout set only Ctrl-Z counts.
    async fn follow_stop(&mut self, stop: Stop) -> Stop {
        if stop == Stop::Cancelled {
            return self.thaw(Stop::None).await;
        }
        if let Some(relay) = &mut self.relay {
            let by_key = match relay.take_key() {
                Some(Key::Suspend) => true,
                Some(Key::Other) => !self.has_timeout,
                None => false,
            };
            let _ = timeout(GRACE, relay.drain()).await;
            relay.release();
            if by_key && kill_current_process_group(Signal::TSTP).is_ok() {
                return Stop::Spreading;
            }
        }
        if stop == Stop::Asked {
            return self.suspend().await;
        }
        // On a thread, since standard error may be a pipe that the command has filled.
        std::thread::spawn(|| print_notice(STOPPED_ITSELF));
        Stop::Unasked
    }

    async fn suspend(&mut self) -> Stop {
        self.relay.iter_mut().for_each(Relay::release);
        signals::suspend(Signal::TSTP);
        self.thaw(Stop::None).await
    }

    /// Continues the sandbox, and returns the new state.
    async fn thaw(&mut self, stop: Stop) -> Stop {
        self.ask(Request::Continue).await;
        if stop.is_frozen() { Stop::None } else { stop }
    }

    /// Sending fails only if the sandbox has ended, which `wait` is about to learn.
    async fn ask(&mut self, request: Request) {
        let _ = self.channel.send(&request).await;
    }
}

async fn until_hangup(relay: Option<&mut Relay>) {
    match relay {
        Some(relay) => drop(relay.run().await),
        None => pending().await,
    }
}

pub fn print_notice(line: &str) {
    let _ = io::stderr().write_all(format!("keystile: {line}\n").as_bytes());
}
