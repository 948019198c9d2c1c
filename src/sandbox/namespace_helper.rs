//! A child of `run` that acts in one of the sandbox's namespaces, with the capabilities of their
//! owner. It stays outside the PID namespace, so the command can neither see nor signal it.
//!
//! It is a process of its own because one with several threads cannot change its user namespace.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use clap::ValueEnum;
use rustix::fs::{Mode, OFlags, openat};

use super::InternalStage;
use super::fd_passing::{receive_descriptor, send_descriptor};

/// The process ends when this is dropped or `run` dies, since the socket closes.
pub struct NamespaceHelper {
    pub socket: UnixStream,
    process: Child,
}

impl NamespaceHelper {
    /// It waits for `attach`, so it can be started before the sandbox exists.
    pub fn spawn(stage: InternalStage) -> anyhow::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let stage = stage.to_possible_value().context("the stage has no name")?;
        let process = Command::new("/proc/self/exe")
            .arg0("keystile")
            .args(["run", "--stage", stage.get_name()])
            .env_clear()
            // Out of reach of the terminal's signals.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context("cannot start a helper process")?;
        Ok(Self { socket, process })
    }

    /// `procfs` is the sandbox's /proc.
    pub fn attach(&self, procfs: BorrowedFd<'_>) -> io::Result<()> {
        send_descriptor(&self.socket, procfs)
    }

    /// Tells the helper to exit.
    pub fn close(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// The same, and waits until it has.
    pub fn finish(mut self) {
        self.close();
        let _ = self.process.wait();
    }
}

impl Drop for NamespaceHelper {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs in the helper: joins the sandbox's user namespace, and then /proc/1/ns/`namespace`. Returns
/// the socket to `run`, or `None` if `run` has closed it first.
pub fn enter(namespace: &str) -> anyhow::Result<Option<UnixStream>> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let procfs = match receive_descriptor(&socket) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        received => received?,
    };
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let open = |name| openat(&procfs, format!("1/ns/{name}"), flags, Mode::empty());
    for namespace in [open("user")?, open(namespace)?] {
        setns(namespace.as_fd()).context("cannot enter the sandbox's namespaces")?;
    }
    Ok(Some(socket))
}

#[cfg(target_os = "linux")]
pub fn setns(namespace: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace, None)?)
}

#[cfg(not(target_os = "linux"))]
pub fn setns(_: BorrowedFd<'_>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
