//! Relays between the user's terminal and the sandbox's pseudo-terminal.
//!
//! While the command leaves its terminal's modes alone, the user's terminal keeps its modes too: it
//! edits lines and sends signals, and a pager or a script in the same job works as usual. Once the
//! command changes the modes or the foreground group, the user's terminal is made raw and every
//! byte is relayed.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, write};
use rustix::process::{Pid, Signal, kill_current_process_group};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex as Code, Termios, Winsize, tcgetattr, tcgetpgrp,
    tcgetwinsize, tcsetattr, tcsetwinsize,
};
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{self, SignalKind};

use super::{Terminal, modes};

/// The polling interval: the kernel signals neither a new foreground group nor a blocked reader.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a typed line is left for other readers before it goes to a command that is not reading.
const INPUT_DELAY: Duration = Duration::from_millis(250);
/// An echo, a stop or an exit this soon after a key counts as caused by that key.
const KEY_WINDOW: Duration = Duration::from_secs(2);
const CHUNK: usize = 4096;

pub struct TerminalRelay {
    user: AsyncFd<Terminal>,
    master: AsyncFd<OwnedFd>,
    /// Polled because a change of modes wakes it.
    slave: AsyncFd<OwnedFd>,
    resized: unix::Signal,
    on_stdin: bool,
    /// The terminal is both standard input and output, so no other part of a pipeline needs it.
    interactive: bool,
    first_group: Option<Pid>,
    first_modes: Termios,
    /// The command's modes when this process was last in the foreground.
    accepted_modes: Termios,
    size: Option<Winsize>,
    raw: Option<RawMode>,
    output: Vec<u8>,
    input: Vec<u8>,
    /// Echoes expected from the pty, to be dropped since the user's terminal has echoed those
    /// lines.
    duplicate_echoes: Vec<(Instant, Vec<u8>)>,
    line_since: Option<Instant>,
    last_key: Option<Instant>,
    last_interrupt: Option<Instant>,
    last_suspend: Option<Instant>,
    /// The earliest time to stop the job. `None` if it has not been continued since the last try.
    next_stop: Option<Instant>,
    last_stop: Instant,
}

pub enum RecentKey {
    /// Ctrl-Z.
    Suspend,
    Other,
}

struct RawMode {
    saved: Termios,
    set: Termios,
}

impl TerminalRelay {
    #[allow(
        deprecated,
        reason = "each descriptor is owned, and the successor is unsafe"
    )]
    pub fn new(user: Terminal, master: OwnedFd, slave: OwnedFd) -> io::Result<Self> {
        let on_stdin = user.is_same_device(stdin());
        let interactive = on_stdin && user.is_same_device(stdout());
        // Otherwise the modes are those of a shell's line editor, or of a pager.
        let theirs = tcgetattr(&user)?;
        if user.in_foreground() && (interactive || modes::is_canonical(&theirs)) {
            tcsetattr(&slave, OptionalActions::Now, &theirs)?;
        }
        let mut relay = Self {
            on_stdin,
            interactive,
            first_group: tcgetpgrp(&master).ok(),
            first_modes: tcgetattr(&slave)?,
            accepted_modes: tcgetattr(&slave)?,
            user: AsyncFd::new(user)?,
            master: AsyncFd::new(master)?,
            slave: AsyncFd::new(slave)?,
            resized: unix::signal(SignalKind::window_change())?,
            size: None,
            raw: None,
            output: Vec::new(),
            input: Vec::new(),
            duplicate_echoes: Vec::new(),
            line_since: None,
            last_key: None,
            last_interrupt: None,
            last_suspend: None,
            next_stop: Some(Instant::now()),
            last_stop: Instant::now(),
        };
        relay.copy_size()?;
        Ok(relay)
    }

    /// Returns only if the user's terminal hangs up. Cancel safe.
    pub async fn run(&mut self) -> io::Result<()> {
        loop {
            if self.step()? {
                tokio::task::yield_now().await;
                continue;
            }
            // Each step tries everything, so any edge will do.
            tokio::select! {
                ready = self.user.readable() => ready?.clear_ready(),
                ready = self.user.writable() => ready?.clear_ready(),
                ready = self.master.readable() => ready?.clear_ready(),
                ready = self.master.writable() => ready?.clear_ready(),
                ready = self.slave.writable() => ready?.clear_ready(),
                _ = self.resized.recv() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Writes out all that the command has written.
    pub async fn drain(&mut self) -> io::Result<()> {
        while self.read_output()? || !self.output.is_empty() {
            if !write_ready(&mut self.output, &self.user)? && !self.output.is_empty() {
                self.user.writable().await?.clear_ready();
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Restores the modes of the user's terminal, unless another program has changed them since.
    pub fn restore_modes(&mut self) {
        if let Some(raw) = self.raw.take()
            && tcgetattr(&self.user).is_ok_and(|now| modes::same(&now, &raw.set))
        {
            self.user.get_ref().set_modes(&raw.saved);
        }
    }

    /// Restores raw mode after a stop, during which the shell set its own modes. The next stop is
    /// delayed so that `kill %1` can take effect.
    pub fn resume(&mut self) {
        self.next_stop = Some(Instant::now() + INPUT_DELAY);
        if let Some(raw) = &self.raw {
            self.user.get_ref().set_modes(&raw.set);
        }
    }

    pub fn in_foreground(&self) -> bool {
        self.user.get_ref().in_foreground()
    }

    /// A recent key that the user's terminal, being raw, did not turn into a signal. Each key
    /// accounts for one stop of the command, and Ctrl-C for none.
    pub fn take_key(&mut self) -> Option<RecentKey> {
        let (suspend, any) = (self.last_suspend.take(), self.last_key.take());
        if is_recent(suspend) {
            return Some(RecentKey::Suspend);
        }
        (is_recent(any) && !self.follows_interrupt()).then_some(RecentKey::Other)
    }

    /// Whether Ctrl-C was just relayed as a key.
    pub fn follows_interrupt(&self) -> bool {
        is_recent(self.last_interrupt)
    }

    /// Does all that can be done without waiting, and says whether any byte moved.
    fn step(&mut self) -> io::Result<bool> {
        self.copy_size()?;
        let inner = tcgetattr(&self.slave)?;
        if !self.user.get_ref().in_foreground() {
            self.raw = None;
            self.line_since = None;
            if !modes::same(&inner, &self.accepted_modes) {
                self.stop_job(Signal::TTOU);
            } else if self.has_blocked_reader() {
                self.stop_job(Signal::TTIN);
            }
            let moved = self.read_output()?;
            // The kernel does not enforce TOSTOP on a writer that blocks SIGTTOU, so do it here.
            let stops_writers = (tcgetattr(&self.user)?.local_modes).contains(LocalModes::TOSTOP);
            let can_stop = self.next_stop.is_some() || self.last_stop.elapsed() < KEY_WINDOW;
            if stops_writers && can_stop && !self.output.is_empty() {
                self.stop_job(Signal::TTOU);
                return Ok(false);
            }
            return Ok(moved | write_ready(&mut self.output, &self.user)?);
        }
        self.next_stop.get_or_insert_with(Instant::now);
        let reads_input = self.on_stdin || self.user.get_ref().is_controlling;
        let group = tcgetpgrp(&self.master).ok();
        let changed = !modes::same(&inner, &self.first_modes)
            || (group.is_some() && group != self.first_group);
        if (changed && reads_input) || (self.raw.is_some() && self.interactive) {
            self.make_raw(&inner)?;
        } else {
            self.restore_modes();
        }
        let mut moved = write_ready(&mut self.output, &self.user)?;
        moved |= self.read_output()?;
        if reads_input && self.input.is_empty() {
            match self.raw {
                Some(_) => self.read_keys(&inner)?,
                None => self.read_line(&inner)?,
            }
        }
        self.accepted_modes = inner;
        Ok(moved | write_ready(&mut self.input, &self.master)?)
    }

    fn copy_size(&mut self) -> io::Result<()> {
        let size = tcgetwinsize(&self.user)?;
        if self.size.replace(size) != Some(size) {
            tcsetwinsize(&self.master, size)?;
        }
        Ok(())
    }

    /// Stops the job as the kernel stops a background job that uses the terminal. This process
    /// defers the signal until the sandbox is frozen. An orphaned job does not stop, and is
    /// signalled once.
    fn stop_job(&mut self, signal: Signal) {
        if self.next_stop.take_if(|at| *at <= Instant::now()).is_some() {
            let _ = kill_current_process_group(signal);
            self.last_stop = Instant::now();
        }
    }

    /// With SIGTTIN blocked, a read fails if the job has just lost the foreground.
    fn read_user(&self) -> io::Result<Option<Vec<u8>>> {
        match read_ready(&self.user) {
            Err(_) if !self.in_foreground() => Ok(None),
            read => read,
        }
    }

    fn make_raw(&mut self, inner: &Termios) -> io::Result<()> {
        let saved = match &self.raw {
            Some(raw) => raw.saved.clone(),
            None => tcgetattr(&self.user)?,
        };
        let set = modes::raw(&saved, inner);
        if !(self.raw.as_ref()).is_some_and(|raw| modes::same(&raw.set, &set)) {
            self.user.get_ref().set_modes(&set);
            self.raw = Some(RawMode { saved, set });
        }
        Ok(())
    }

    fn read_output(&mut self) -> io::Result<bool> {
        if !self.output.is_empty() {
            return Ok(false);
        }
        let Some(mut bytes) = read_ready(&self.master)? else {
            return Ok(false);
        };
        self.duplicate_echoes.retain(|(since, echo)| {
            since.elapsed() < KEY_WINDOW
                && (memchr::memmem::find(&bytes, echo))
                    .map(|start| drop(bytes.drain(start..start + echo.len())))
                    .is_none()
        });
        let inner = tcgetattr(&self.slave)?;
        if self.raw.is_some() {
            self.make_raw(&inner)?;
        }
        if modes::writes_crlf(&inner) && modes::writes_crlf(&tcgetattr(&self.user)?) {
            bytes = modes::crlf_to_lf(&bytes);
        }
        self.output = bytes;
        Ok(true)
    }

    fn read_keys(&mut self, inner: &Termios) -> io::Result<()> {
        if let Some(keys) = self.read_user()? {
            self.last_key = Some(Instant::now());
            if keys.contains(&inner.special_codes[Code::VINTR]) {
                self.last_interrupt = self.last_key;
            }
            // The suspend key of the user's terminal, since the command can redefine the pty's.
            let suspend = (self.raw.as_ref()).map(|raw| raw.saved.special_codes[Code::VSUSP]);
            if suspend.is_some_and(|key| keys.contains(&key)) {
                self.last_suspend = self.last_key;
            }
            self.input = keys;
        }
        Ok(())
    }

    /// A line that is read cannot be put back, and it may be meant for a pager or for the shell.
    fn read_line(&mut self, inner: &Termios) -> io::Result<()> {
        if !is_readable(&self.user) {
            self.line_since = None;
            return Ok(());
        }
        let outer = tcgetattr(&self.user)?;
        let overdue = self.line_since.get_or_insert_with(Instant::now).elapsed() > INPUT_DELAY
            && self.on_stdin
            && (self.interactive || modes::is_canonical(&outer));
        if !(overdue || self.has_blocked_reader()) || !self.output.is_empty() {
            return Ok(());
        }
        if let Some(mut line) = self.read_user()? {
            if outer.local_modes.contains(LocalModes::ECHO) {
                (self.duplicate_echoes).push((Instant::now(), modes::echo(&line, inner)));
            }
            // Only Ctrl-D ends a line without a newline.
            if modes::is_canonical(&outer) && !line.ends_with(b"\n") {
                line.push(inner.special_codes[Code::VEOF]);
            }
            self.input = line;
        }
        Ok(())
    }

    /// A reader holds the terminal's read lock while it waits, so even an empty read gets EAGAIN.
    fn has_blocked_reader(&self) -> bool {
        !is_readable(&self.slave) && read(&self.slave, &mut [0; 0]) == Err(Errno::AGAIN)
    }
}

impl Drop for TerminalRelay {
    fn drop(&mut self) {
        self.restore_modes();
    }
}

fn is_recent(key: Option<Instant>) -> bool {
    key.is_some_and(|at| at.elapsed() < KEY_WINDOW)
}

fn is_readable(fd: &impl AsFd) -> bool {
    let mut fds = [PollFd::new(fd, PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}

/// Polls first, since a terminal that is not the controlling one is open in blocking mode.
fn read_ready(fd: &impl AsFd) -> io::Result<Option<Vec<u8>>> {
    if !is_readable(fd) {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(CHUNK);
    match read(fd, rustix::buffer::spare_capacity(&mut bytes)) {
        Ok(_) => Ok(Some(bytes)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Writes what fits, and says whether anything did.
fn write_ready(bytes: &mut Vec<u8>, fd: &impl AsFd) -> io::Result<bool> {
    if bytes.is_empty() {
        return Ok(false);
    }
    match write(fd, bytes) {
        Ok(count) => Ok(bytes.drain(..count).count() > 0),
        Err(Errno::AGAIN | Errno::INTR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
