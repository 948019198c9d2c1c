//! The user's terminal, the sandbox's pseudo-terminal, and the relay between the two.

mod modes;
pub mod pty;
pub mod relay;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{SigSet, Signal::SIGTTOU};
use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::Errno;
use rustix::process::{getpgrp, test_kill_process_group};
use rustix::stdio;
use rustix::termios::{
    OptionalActions, Termios, isatty, tcgetpgrp, tcgetsid, tcsetattr, tcsetpgrp,
};

/// The user's terminal. Under isolation no descriptor of it enters the sandbox.
pub struct Terminal {
    device: OwnedFd,
    pub is_controlling: bool,
}

impl Terminal {
    pub fn controlling() -> Option<Self> {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Some(Self {
            device: open("/dev/tty", flags, Mode::empty()).ok()?,
            is_controlling: true,
        })
    }

    /// The controlling terminal, or else the first standard stream that is a terminal.
    pub fn find() -> Option<Self> {
        Self::controlling().or_else(|| {
            let streams = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
            let stream = streams.into_iter().find(|stream| isatty(stream))?;
            Some(Self {
                device: stream.try_clone_to_owned().ok()?,
                is_controlling: false,
            })
        })
    }

    pub fn is_same_device(&self, stream: BorrowedFd<'_>) -> bool {
        let number = |fd| fstat(fd).map(|stat| stat.st_rdev);
        match self.is_controlling {
            true => tcgetsid(stream).is_ok_and(|session| tcgetsid(self) == Ok(session)),
            false => isatty(stream) && number(stream) == number(self.as_fd()),
        }
    }

    /// Job control applies only to a controlling terminal.
    pub fn in_foreground(&self) -> bool {
        !self.is_controlling || tcgetpgrp(self) == Ok(getpgrp())
    }

    pub fn set_modes(&self, modes: &Termios) {
        if self.in_foreground() {
            let _ = tcsetattr(self, OptionalActions::Now, modes);
        }
    }

    /// Takes the foreground back from a group that has ended.
    pub fn reclaim(&self) -> io::Result<()> {
        if test_kill_process_group(tcgetpgrp(self)?) == Err(Errno::SRCH) {
            SigSet::from(SIGTTOU).thread_block()?;
            tcsetpgrp(self, getpgrp())?;
        }
        Ok(())
    }
}

impl AsFd for Terminal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl std::os::fd::AsRawFd for Terminal {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.device.as_raw_fd()
    }
}
