//! The signals that are meant for the command rather than for `run`.

use std::future::poll_fn;
use std::io;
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

/// Those that must take effect even on a command that is stopped.
pub const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

pub struct Signals {
    caught: Vec<(Signal, unix::Signal)>,
    suspensions: Option<mpsc::Receiver<Signal>>,
}

/// Keeps job control from stopping this process before the sandbox. Call it before any thread starts.
///
/// Its signals are blocked and not caught, so that `suspend` can still use them: unlike SIGSTOP, they
/// do not stop a process that no shell would continue.
pub fn defer_suspension() -> io::Result<()> {
    Ok(job_control().thread_block()?)
}

/// Stops this process by a deferred signal, and returns when it is continued.
pub fn suspend(signal: Signal) {
    if let Ok(signal) = nix::sys::signal::Signal::try_from(signal.as_raw()) {
        let set = SigSet::from(signal);
        let _ = raise(signal).and(set.thread_unblock());
        let _ = set.thread_block();
    }
}

fn job_control() -> SigSet {
    SIGTSTP | SIGTTIN | SIGTTOU | SIGCONT
}

impl Signals {
    /// A signal that the caller ignores, as `nohup` does, is left so: the command inherits that.
    pub fn catch() -> io::Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = (status.lines().find_map(|line| line.strip_prefix("SigIgn:")))
            .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
            .unwrap_or_default();
        let caught = (FORWARDED.into_iter())
            .filter(|signal| ignored & (1 << (signal.as_raw() - 1)) == 0)
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?)));
        Ok(Self {
            caught: caught.collect::<io::Result<_>>()?,
            suspensions: None,
        })
    }

    /// Also reports job control's signals, after `defer_suspension`. One thread takes all, which keeps
    /// their order.
    pub fn catch_suspension(&mut self) {
        let (sender, receiver) = mpsc::channel(8);
        std::thread::spawn(move || {
            while let Ok(signal) = job_control().wait()
                && let Some(signal) = Signal::from_named_raw(signal as i32)
                && sender.blocking_send(signal).is_ok()
            {}
        });
        self.suspensions = Some(receiver);
    }

    /// Waits for one that asks for more than a pause.
    pub async fn next_to_end(&mut self) {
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
