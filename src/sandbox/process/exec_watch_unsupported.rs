//! Replaces `exec_watch` on targets without seccomp's user notification.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

pub fn intercept() -> anyhow::Result<OwnedFd> {
    anyhow::bail!("it needs Linux on x86-64 or arm64")
}

pub fn watch(_: &OwnedFd, _: &tokio::sync::mpsc::Sender<Option<PathBuf>>) {}
