//! The command's standard input, output and error.
//!
//! A descriptor gives more than its access mode says: through /proc/self/fd a file or a pipe can be
//! reopened in the other direction, and its owner can change its permissions. So the command gets
//! substitutes for the caller's descriptors.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, access};
use rustix::io::retry_on_intr;
use rustix::stdio;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::tty::Terminal;
use super::tty::pty::Pty;
use crate::sandbox::RUNTIME_DIR;
use crate::sandbox::fd_passing::{receive_descriptor, send_descriptor};

/// What the command gets for one standard stream.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum StreamSource {
    Terminal,
    /// The sandbox's own /dev/null.
    Null,
    /// The same file, through a read-only mount.
    Mounted,
    /// A pipe, which `run` copies to or from.
    Pipe,
    /// Standard output's pipe, so that the two keep their order.
    Stdout,
    /// The descriptor itself: a device, or as input a socket or a file with no name.
    Itself,
}

pub struct StdStreams {
    pub sources: [StreamSource; 3],
    files: [File; 3],
    mounted: Option<File>,
    copiers: JoinSet<io::Result<()>>,
}

impl StdStreams {
    /// Adds to `bubblewrap` the mount that standard input may need.
    pub fn plan(terminal: Option<&Terminal>, bubblewrap: &mut Command) -> anyhow::Result<Self> {
        let [input, output, error] = [stdio::stdin(), stdio::stdout(), stdio::stderr()]
            .map(|stream| stream.try_clone_to_owned().map(File::from));
        let files = [input?, output?, error?];
        let [input, output, error] = &files;
        let null = fs::metadata("/dev/null")?.rdev();
        let device = |file: &File| {
            let metadata = file.metadata()?;
            io::Result::Ok(match metadata.file_type().is_char_device() {
                false => None,
                true if terminal.is_some_and(|it| it.is_same_device(file.as_fd())) => {
                    Some(StreamSource::Terminal)
                }
                true if metadata.rdev() == null => Some(StreamSource::Null),
                true => Some(StreamSource::Itself),
            })
        };

        let metadata = input.metadata()?;
        ensure!(
            !metadata.is_dir(),
            "standard input is a folder, through which the command could reach every file"
        );
        let path = fs::read_link("/proc/self/fd/0")?;
        let has_name =
            is_same(fs::metadata(&path), input) && access(&path, Access::READ_OK).is_ok();
        let first = if metadata.is_file() && has_name {
            bubblewrap.arg("--ro-bind").arg(path).arg(mount_point());
            StreamSource::Mounted
        } else if metadata.file_type().is_fifo() {
            StreamSource::Pipe
        } else {
            device(input)?.unwrap_or(StreamSource::Itself)
        };
        let third = match is_same(output.metadata(), error) {
            true => StreamSource::Stdout,
            false => StreamSource::Pipe,
        };
        Ok(Self {
            sources: [
                first,
                device(output)?.unwrap_or(StreamSource::Pipe),
                device(error)?.unwrap_or(third),
            ],
            files,
            mounted: None,
            copiers: JoinSet::new(),
        })
    }

    /// `run`'s side of `receive`.
    pub fn send(&mut self, socket: &UnixStream) -> io::Result<()> {
        for (number, (source, file)) in self.sources.iter().zip(&mut self.files).enumerate() {
            match source {
                StreamSource::Terminal | StreamSource::Null | StreamSource::Stdout => {}
                StreamSource::Itself => send_descriptor(socket, file.as_fd())?,
                StreamSource::Mounted => {
                    let mut mounted = File::from(receive_descriptor(socket)?);
                    mounted.seek(SeekFrom::Start(file.stream_position()?))?;
                    self.mounted = Some(mounted);
                }
                StreamSource::Pipe => {
                    let (reader, writer) = io::pipe()?;
                    let file = file.try_clone()?;
                    if number == 0 {
                        send_descriptor(socket, reader.as_fd())?;
                        self.copiers.spawn_blocking(|| copy_input(file, writer));
                    } else {
                        send_descriptor(socket, writer.as_fd())?;
                        self.copiers.spawn_blocking(|| copy_output(reader, file));
                    }
                }
            }
        }
        Ok(())
    }

    /// After the sandbox has ended: waits until its output is written, and sets the offset of
    /// standard input to where the command stopped reading.
    pub async fn finish(&mut self) -> anyhow::Result<()> {
        if let (Some(mounted), [input, ..]) = (&mut self.mounted, &mut self.files) {
            input.seek(SeekFrom::Start(mounted.stream_position()?))?;
        }
        let mut all = Ok(());
        while let Some(copied) = self.copiers.join_next().await {
            all = all.and(copied?);
        }
        all.context("cannot pass on the command's input or output")
    }
}

/// In the sandbox: gives `command` its three streams.
pub fn receive(
    socket: &UnixStream,
    [input, output, error]: [StreamSource; 3],
    pty: Option<&Pty>,
    command: &mut Command,
) -> anyhow::Result<()> {
    let open = |source, stdout: Option<&OwnedFd>| {
        anyhow::Ok(match source {
            StreamSource::Terminal => pty.context("no terminal")?.slave.try_clone()?,
            StreamSource::Stdout => stdout.context("no standard output")?.try_clone()?,
            StreamSource::Null => {
                (File::options().read(true).write(true).open("/dev/null"))?.into()
            }
            StreamSource::Pipe | StreamSource::Itself => receive_descriptor(socket)?,
            StreamSource::Mounted => {
                let file = File::open(mount_point()).context("cannot open standard input")?;
                send_descriptor(socket, file.as_fd())?;
                file.into()
            }
        })
    };
    command.stdin(open(input, None)?);
    let output = open(output, None)?;
    command.stderr(open(error, Some(&output))?).stdout(output);
    Ok(())
}

fn mount_point() -> PathBuf {
    Path::new(RUNTIME_DIR).join("stdin")
}

fn is_same(metadata: io::Result<fs::Metadata>, file: &File) -> bool {
    let id = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!((metadata.map(id), file.metadata().map(id)), (Ok(a), Ok(b)) if a == b)
}

/// Consumes from `outer` only what the command has read, and leaves the rest for the next program.
#[cfg(target_os = "linux")]
fn copy_input(outer: File, inner: io::PipeWriter) -> io::Result<()> {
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
fn copy_input(_: File, _: io::PipeWriter) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Closes `inner` when the reader of `outer` has left, so that the command gets SIGPIPE.
fn copy_output(mut inner: io::PipeReader, mut outer: File) -> io::Result<()> {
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
