//! The controlling terminal, which the command shares and may leave in disorder.

use std::fs::File;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{getpgrp, test_kill_process_group};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use super::Ending;

const DEVICE: &str = "/dev/tty";

pub struct Terminal {
    device: File,
    /// Only if this process began in the foreground.
    modes: Option<Termios>,
}

impl Terminal {
    pub fn controlling() -> Option<Self> {
        let device = File::open(DEVICE).ok()?;
        let modes = (tcgetattr(&device).ok()).filter(|_| tcgetpgrp(&device) == Ok(getpgrp()));
        Some(Self { device, modes })
    }

    pub fn restore(self, ending: &Ending) {
        // A shell in the jail takes the foreground, and cannot name the group to give it back to.
        let holder = tcgetpgrp(&self.device);
        if holder.is_ok_and(|group| test_kill_process_group(group) == Err(Errno::SRCH))
            && let Ok(program) = std::env::current_exe()
        {
            // Taking it needs SIGTTOU ignored, which safe Rust cannot arrange.
            let script = "trap '' TTOU; exec \"$0\" run --stage foreground";
            let mut shell = Command::new("/bin/sh");
            let _ = shell.args(["-c", script]).arg(program).env_clear().status();
        }
        if !matches!(ending, Ending::Exited(_))
            && tcgetpgrp(&self.device) == Ok(getpgrp())
            && let Some(modes) = &self.modes
        {
            let _ = tcsetattr(&self.device, OptionalActions::Now, modes);
        }
    }
}

pub fn take_foreground() -> anyhow::Result<()> {
    Ok(tcsetpgrp(File::open(DEVICE)?, getpgrp())?)
}
