//! The sandbox's own pseudo-terminal, which its init process sets up.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Pid, ioctl_tiocsctty};
use rustix::pty::{ptsname, unlockpt};
use rustix::termios::tcsetpgrp;

use crate::sandbox::fd_passing::send_descriptor;

pub struct Pty {
    pub slave: OwnedFd,
    /// The foreground process group, for the command to join.
    pub group: Pid,
}

impl Pty {
    /// Opens a pty as the controlling terminal, and sends `run` the master and a second slave.
    pub fn open(socket: &UnixStream) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = open("/dev/ptmx", flags | OFlags::NONBLOCK, Mode::empty())?;
        unlockpt(&master)?;
        let name = ptsname(&master, Vec::new())?;
        let slave = open(&name, flags, Mode::empty())?;
        ioctl_tiocsctty(&slave)?;
        let group = new_group()?;
        tcsetpgrp(&slave, group)?;
        send_descriptor(socket, master.as_fd())?;
        let second = open(&name, flags | OFlags::NONBLOCK, Mode::empty())?;
        send_descriptor(socket, second.as_fd())?;
        Ok(Self { slave, group })
    }
}

/// Creates a process group that holds one zombie. The command's group must be in the foreground
/// before the command starts. Init's own group is orphaned, so the kernel would drop its SIGTSTP.
fn new_group() -> io::Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command.arg("--version").process_group(0);
    let mut leader = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    leader.kill()?;
    Ok(Pid::from_child(&leader))
}
