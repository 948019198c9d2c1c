//! Resolves a path as the kernel would, and records the symlinks on the way.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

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
