//! Off Linux there is no jail: `Jail::check_system` says so before this is reached.

use std::io;
use std::os::fd::BorrowedFd;

pub fn confine(_nested: bool) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}

pub fn refuse_host_sockets(_: &[std::ffi::OsString]) -> anyhow::Result<()> {
    anyhow::bail!("isolation needs Linux")
}

pub fn shrink_pipe(_: BorrowedFd<'_>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn tee(_: BorrowedFd<'_>, _: BorrowedFd<'_>) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
