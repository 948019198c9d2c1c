//! Copies between the caller's standard streams and the pipes that the command gets for them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Consumes from `outer` only what the command has read, and leaves the rest for the next program.
#[cfg(target_os = "linux")]
pub fn copy_input(outer: File, inner: io::PipeWriter) -> io::Result<()> {
    use rustix::io::{Errno, ioctl_fionread};
    use rustix::pipe::{self, SpliceFlags};

    // Shrinks the pipe to one buffer.
    pipe::fcntl_setpipe_size(&inner, 1)?;
    while wait_to_read(&outer, &inner)? {
        let offered = match pipe::tee(&outer, &inner, 1 << 16, SpliceFlags::NONBLOCK) {
            Ok(0) => break,
            Ok(count) => count as u64,
            Err(Errno::AGAIN) => 0,
            Err(Errno::PIPE) => break,
            Err(error) => return Err(error.into()),
        };
        // With room for one buffer, it is writable only when empty.
        wait_to_write(&inner)?;
        let taken = offered.saturating_sub(ioctl_fionread(&inner)?);
        let taken = taken.min(ioctl_fionread(&outer)?);
        io::copy(&mut (&outer).take(taken), &mut io::sink())?;
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub fn copy_input(_: File, _: io::PipeWriter) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Closes `inner` when the reader of `outer` has left, so that the command gets SIGPIPE.
pub fn copy_output(mut inner: io::PipeReader, mut outer: File) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while wait_to_read(&inner, &outer)? {
        let count = inner.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        let mut rest = buffer.get(..count).unwrap_or_default();
        while !rest.is_empty() {
            match outer.write(rest) {
                Ok(count) => rest = rest.get(count..).unwrap_or_default(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => wait_to_write(&outer)?,
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// Waits until `from` is readable. Returns false if the reader of `to` is gone.
fn wait_to_read(from: &impl AsFd, to: &impl AsFd) -> io::Result<bool> {
    let mut fds = [
        PollFd::new(from, PollFlags::IN),
        PollFd::new(to, PollFlags::empty()),
    ];
    retry_on_intr(|| poll(&mut fds, None))?;
    let [_, to] = fds;
    Ok(to.revents().is_empty())
}

fn wait_to_write(fd: &impl AsFd) -> io::Result<()> {
    retry_on_intr(|| poll(&mut [PollFd::new(fd, PollFlags::OUT)], None))?;
    Ok(())
}
