//! The command's standard input, output and error.
//!
//! A descriptor gives more than its access mode says: through /proc/self/fd a file or a pipe can be
//! reopened in the other direction, and its owner can change its permissions. So the command gets
//! substitutes for the caller's descriptors.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::fs::{Access, access};
use rustix::stdio;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::pipes::{copy_input, copy_output};
use super::tty::pty::Pty;
use super::tty::terminal::Terminal;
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
