//! Operations on the host's files that are safe in folders that a command can write.

pub mod nofollow;
pub mod stubs;

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

pub struct ResolvedPath {
    /// Contains no symlink. Its last components need not exist.
    pub real: PathBuf,
    pub links: Vec<Symlink>,
}

pub struct Symlink {
    /// Only the last component is a symlink.
    pub path: PathBuf,
    pub target: PathBuf,
}

/// Resolves a path as the kernel would, and records the symlinks on the way.
pub fn resolve(path: &Path) -> io::Result<ResolvedPath> {
    let mut resolved = ResolvedPath {
        real: PathBuf::new(),
        links: Vec::new(),
    };
    resolved.walk(&std::path::absolute(path)?)?;
    Ok(resolved)
}

impl ResolvedPath {
    fn walk(&mut self, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::RootDir => self.real.push(part),
                Component::ParentDir => drop(self.real.pop()),
                _ => {
                    self.real.push(part);
                    self.follow()?;
                }
            }
        }
        Ok(())
    }

    fn follow(&mut self) -> io::Result<()> {
        let Ok(target) = fs::read_link(&self.real) else {
            return Ok(());
        };
        if self.links.len() == MAX_LINKS {
            return Err(rustix::io::Errno::LOOP.into());
        }
        self.links.push(Symlink {
            path: self.real.clone(),
            target: target.clone(),
        });
        self.real.pop();
        self.walk(&target)
    }
}

/// A path that can be serialized although it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "OsString", into = "OsString")]
pub struct RawPath(PathBuf);

impl<T: AsRef<Path> + ?Sized> From<&T> for RawPath {
    fn from(path: &T) -> Self {
        Self(path.as_ref().into())
    }
}

impl From<PathBuf> for RawPath {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl From<OsString> for RawPath {
    fn from(path: OsString) -> Self {
        Self(path.into())
    }
}

impl From<RawPath> for OsString {
    fn from(path: RawPath) -> Self {
        path.0.into()
    }
}

impl Deref for RawPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl std::borrow::Borrow<Path> for RawPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}
