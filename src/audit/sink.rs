//! Where the log's bytes go: a file, or standard output.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

#[derive(Clone)]
pub enum Destination {
    File(PathBuf),
    Stdout,
}

pub struct Sink {
    file: File,
    /// A pipe or terminal, whose reader can make a write wait without end.
    pub may_block: bool,
    /// The last line was cut short, so the next must not be glued to it.
    pub torn: bool,
}

impl Sink {
    pub fn open(destination: &Destination) -> io::Result<Self> {
        let (file, torn) = match destination {
            Destination::Stdout => (io::stdout().as_fd().try_clone_to_owned()?.into(), false),
            Destination::File(path) => {
                let file = OpenOptions::new()
                    .append(true)
                    .create(true)
                    .mode(0o640)
                    .open(path)?;
                let mut last = [b'\n'];
                if let Some(offset) = file.metadata()?.len().checked_sub(1) {
                    File::open(path)?.read_exact_at(&mut last, offset)?;
                }
                (file, last != *b"\n")
            }
        };
        let may_block = !file.metadata()?.is_file();
        Ok(Self {
            file,
            may_block,
            torn,
        })
    }

    /// On failure, also says how many bytes were taken.
    pub fn write(&self, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
        let mut done = 0;
        while let Some(rest @ [_, ..]) = bytes.get(done..) {
            match (&self.file).write(rest) {
                Ok(0) => return Err((done, io::ErrorKind::WriteZero.into())),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err((done, error)),
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdout => f.write_str("on standard output"),
        }
    }
}
