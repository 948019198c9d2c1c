//! Catches the signals that `run` forwards to the command, and defers those of job control.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use nix::sys::signal::Signal::{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
use nix::sys::signal::{SigSet, raise};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;

const FORWARDED: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// The signals that must take effect even on a stopped command.
pub const TERMINATING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// Whether the last job-control signal received was SIGCONT.
static CONTINUED: AtomicBool = AtomicBool::new(false);

pub struct Signals {
    caught: Vec<(Signal, unix::Signal)>,
    suspensions: Option<mpsc::Receiver<Signal>>,
}

/// Keeps job control from stopping this process before the sandbox. Call it before any thread
/// starts.
///
/// The signals are blocked rather than caught, so that `suspend` can still raise them: unlike
/// SIGSTOP, they do not stop a process that no shell would continue.
pub fn defer_suspension() -> io::Result<()> {
    Ok(job_control().thread_block()?)
}

/// Stops this process by a deferred signal, and returns when it is continued.
pub fn suspend(signal: Signal) {
    // A shell continues a job once, and may have done so as soon as the rest of it had stopped.
    if has(status_mask("ShdPnd:"), Signal::CONT) || CONTINUED.load(Ordering::SeqCst) {
        return;
    }
    if let Ok(signal) = nix::sys::signal::Signal::try_from(signal.as_raw()) {
        let set = SigSet::from(signal);
        let _ = raise(signal).and(set.thread_unblock());
        let _ = set.thread_block();
    }
}

/// A set of signals in /proc/self/status.
fn status_mask(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    (status.lines().find_map(|line| line.strip_prefix(field)))
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or_default()
}

fn has(mask: u64, signal: Signal) -> bool {
    mask & (1 << (signal.as_raw() - 1)) != 0
}

fn job_control() -> SigSet {
    SIGTSTP | SIGTTIN | SIGTTOU | SIGCONT
}

impl Signals {
    /// A signal that the caller ignores, as `nohup` does, stays ignored, which the command
    /// inherits.
    pub fn catch() -> io::Result<Self> {
        let ignored = status_mask("SigIgn:");
        let caught = (FORWARDED.into_iter())
            .filter(|&signal| !has(ignored, signal))
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?)));
        Ok(Self {
            caught: caught.collect::<io::Result<_>>()?,
            suspensions: None,
        })
    }

    /// Also reports job-control signals, after `defer_suspension`. One thread waits for all of
    /// them, which keeps their order.
    pub fn catch_suspension(&mut self) {
        let (sender, receiver) = mpsc::channel(8);
        std::thread::spawn(move || {
            while let Ok(signal) = job_control().wait()
                && let Some(signal) = Signal::from_named_raw(signal as i32)
            {
                CONTINUED.store(signal == Signal::CONT, Ordering::SeqCst);
                if sender.blocking_send(signal).is_err() {
                    break;
                }
            }
        });
        self.suspensions = Some(receiver);
    }

    /// Waits for a signal other than those of job control.
    pub async fn next_terminating(&mut self) {
        loop {
            match self.next().await {
                signal @ (Signal::TSTP | Signal::TTIN | Signal::TTOU) => suspend(signal),
                Signal::CONT => {}
                _ => return,
            }
        }
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            if let Some(suspensions) = &mut self.suspensions
                && let Poll::Ready(Some(signal)) = suspensions.poll_recv(context)
            {
                return Poll::Ready(signal);
            }
            let mut streams = self.caught.iter_mut();
            let arrived = streams.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
