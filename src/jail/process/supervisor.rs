//! `run` while the command runs: passes signals in, relays the terminal, and stops with the command.

use std::future::pending;
use std::path::{Path, PathBuf};

use rustix::process::{Signal, kill_current_process_group};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;
use tokio::time::timeout;

use super::channel::{Channel, Report, Request};
use super::relay::Relay;
use super::signals::{self, Signals};
use super::streams::Streams;
use super::{Ending, GRACE};

pub struct Supervisor {
    pub channel: Channel,
    pub signals: Signals,
    pub relay: Option<Relay>,
    pub in_job: bool,
    pub programs: Receiver<Option<PathBuf>>,
}

/// How far a Ctrl-Z has got.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    None,
    /// The command has been sent SIGTSTP.
    Asked,
    /// The job was continued before the command had stopped.
    Cancelled,
    /// The command has stopped, and SIGTSTP is on its way to the job.
    Spreading,
}

impl Supervisor {
    /// `None` if the sandbox's first process has died.
    pub async fn wait(
        &mut self,
        on_program: impl Fn(Option<&Path>),
        breach: impl Future<Output = String>,
    ) -> Option<Ending> {
        let mut breach = std::pin::pin!(breach);
        let mut breached = None;
        let mut stop = Stop::None;
        let ending = loop {
            tokio::select! {
                report = self.channel.receive() => match report {
                    Ok(Report::Ended(ending)) => break Some(ending),
                    Ok(Report::Stopped) if stop == Stop::Cancelled => {
                        stop = Stop::None;
                        self.ask(Request::Continue).await;
                    }
                    Ok(Report::Stopped) => stop = self.follow_stop().await,
                    Err(_) => break None,
                },
                signal = self.signals.next() => match signal {
                    Signal::CONT if stop == Stop::Asked => stop = Stop::Cancelled,
                    Signal::CONT => self.relay.iter().for_each(Relay::resume),
                    Signal::TSTP if stop == Stop::Spreading => stop = self.suspend().await,
                    Signal::TSTP => {
                        stop = Stop::Asked;
                        self.ask(Request::SignalForeground(signal.as_raw())).await;
                    }
                    Signal::INT | Signal::QUIT if self.in_job => {
                        self.ask(Request::SignalForeground(signal.as_raw())).await;
                    }
                    _ => self.ask(Request::SignalCommand(signal.as_raw())).await,
                },
                Some(path) = self.programs.recv() => on_program(path.as_deref()),
                // Closing the master passes the hangup on.
                () = until_hangup(self.relay.as_mut()) => self.relay = None,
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

    /// Writes out the last output and gives the terminal back. A signal ends the wait for a reader.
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
        // The terminal was raw, so a script around `run` has not heard of the Ctrl-C.
        if self.in_job && interrupted && ending.status() == 128 + Signal::INT.as_raw() {
            let _ = kill_current_process_group(Signal::INT);
        }
        written
    }

    /// The rest of the job stops only if the user asked.
    async fn follow_stop(&mut self) -> Stop {
        if let Some(relay) = &mut self.relay {
            let _ = timeout(GRACE, relay.drain()).await;
            relay.release();
            if relay.follows_key() && kill_current_process_group(Signal::TSTP).is_ok() {
                return Stop::Spreading;
            }
        }
        self.suspend().await
    }

    async fn suspend(&mut self) -> Stop {
        self.relay.iter_mut().for_each(Relay::release);
        signals::suspend();
        self.ask(Request::Continue).await;
        Stop::None
    }

    /// It fails only if the sandbox has ended, which `wait` is about to learn.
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
