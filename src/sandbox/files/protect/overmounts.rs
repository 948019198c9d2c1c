//! Collects the overmounts that keep the command from changing files that programs outside obey.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::FileType;

use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::host_fs::raw_path::RawPath;
use crate::sandbox::files::host_fs::resolve::resolve;
use crate::sandbox::files::host_fs::stubs::{Stub, Stubs};
use crate::sandbox::files::mount_request::Cover;
use crate::sandbox::files::names::{DEPENDENCY_FOLDERS, is_among};
use crate::sandbox::files::plan::View;
use crate::sandbox::shown;

/// How deep a protected folder is searched for links. Settings folders keep theirs near the top.
const LINK_DEPTH: usize = 2;

pub struct Covers<'a> {
    pub view: &'a View,
    pub all: BTreeMap<PathBuf, Cover>,
    pub pins: BTreeSet<PathBuf>,
    pub stubs: Stubs,
    /// Paths that are obeyed outside, to be checked at exit even if no list has their names.
    pub named: BTreeSet<RawPath>,
    /// `git clone` and scaffolders refuse a folder that is not empty, so an empty one gets no stub.
    starts_empty: bool,
}

impl<'a> Covers<'a> {
    pub fn new(view: &'a View) -> Self {
        Self {
            view,
            all: view.watched.clone(),
            pins: view.pins.clone(),
            stubs: Stubs::default(),
            named: BTreeSet::new(),
            starts_empty: fs::read_dir(&view.working).is_ok_and(|mut all| all.next().is_none()),
        }
    }

    /// Whether the command could change `real` although the user did not name it with `--write`.
    pub fn is_exposed(&self, real: &Path) -> bool {
        self.is_writable(real) && !self.view.opened.contains(real)
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.view.lets_write(real) && !self.is_covered(real)
    }

    fn is_covered(&self, real: &Path) -> bool {
        real.ancestors()
            .take_while(|path| !self.view.opened.contains(*path))
            .any(|path| self.all.contains_key(path))
    }

    /// Makes the target of `path` read-only, and fixes the symlinks and folders on the way. If the
    /// target is absent and gets no stub, anything created there is disarmed at exit.
    pub fn protect(&mut self, path: &Path, stub: Option<Stub>) -> anyhow::Result<()> {
        let Ok(resolved) = resolve(path) else {
            return Ok(());
        };
        if self.view.opened.contains(path) {
            return Ok(());
        }
        for link in &resolved.links {
            if self.is_exposed(&link.path) {
                self.named.insert(path.into());
                self.keep_link(&link.path);
            }
        }
        let real = &resolved.real;
        let holds_working = self.view.working.starts_with(real);
        if !self.is_exposed(real) || holds_working {
            return Ok(());
        }
        self.named.insert(path.into());
        let first_absent = real
            .ancestors()
            .take_while(|path| fs::symlink_metadata(path).is_err())
            .last();
        let covered = match (first_absent, stub) {
            (Some(_), None) => return Ok(()),
            (Some(first_absent), Some(_)) if first_absent != real => {
                self.stub(first_absent, Stub::Folder)?;
                first_absent
            }
            (_, stub) => {
                stub.map(|stub| self.stub(real, stub)).transpose()?;
                real
            }
        };
        if covered.symlink_metadata().is_err() {
            return Ok(());
        }
        self.pin_above(covered);
        self.cover(covered, Cover::ReadOnly)
    }

    /// Adds an overmount. For a folder, also protects the targets of the symlinks in it.
    pub fn cover(&mut self, real: &Path, cover: Cover) -> anyhow::Result<()> {
        self.all.insert(real.into(), cover);
        for (member, kind) in members(real, LINK_DEPTH) {
            if kind == FileType::Symlink {
                self.protect(&member, None)?;
            }
        }
        Ok(())
    }

    /// Skips a folder that this user cannot write. The command cannot create anything there either,
    /// unless it first changes the folder's mode, and what it then creates is disarmed at exit.
    pub fn stub(&mut self, real: &Path, stub: Stub) -> anyhow::Result<()> {
        use io::ErrorKind::{NotADirectory, PermissionDenied, ReadOnlyFilesystem};
        if self.starts_empty && real.parent() == Some(&self.view.working) {
            return Ok(());
        }
        let unwritable = [PermissionDenied, ReadOnlyFilesystem, NotADirectory];
        match self.stubs.ensure(real, stub) {
            Err(error) if unwritable.contains(&error.kind()) => Ok(()),
            made => made.with_context(|| format!("cannot protect {}", shown(real))),
        }
    }

    pub fn keep_link(&mut self, link: &Path) {
        if self.is_exposed(link) {
            self.pin_above(link);
            self.all.insert(link.into(), Cover::ReadOnly);
        }
    }

    pub fn pin_above(&mut self, real: &Path) {
        self.pins.extend(self.view.renamable_above(real));
    }

    /// Keeps the paths named with `--write` writable inside a protected folder.
    pub fn open_named(&mut self) -> anyhow::Result<()> {
        for path in &self.view.opened {
            if path.parent().is_some_and(|folder| self.is_covered(folder))
                && !self.all.contains_key(path)
            {
                anyhow::ensure!(
                    nofollow::metadata(path).is_ok(),
                    "{} does not exist, and its folder is protected; create it first, or pass the folder to --write",
                    shown(path)
                );
                self.all.insert(path.clone(), Cover::Writable);
            }
        }
        Ok(())
    }

    /// The protected files that have other hard links, by inode, with the overmount for those
    /// links.
    pub fn hard_linked(&self) -> BTreeMap<u64, Cover> {
        use std::os::unix::fs::MetadataExt;
        let inner = self.all.keys().flat_map(|path| members(path, LINK_DEPTH));
        let inner: Vec<_> = inner.map(|(path, _)| (path, Cover::ReadOnly)).collect();
        let concealed = (self.view.concealed.iter()).map(|path| (path.clone(), Cover::Hidden));
        let own = self.all.iter().map(|(path, cover)| match cover {
            Cover::Replaced(_) | Cover::Hidden => (path.clone(), Cover::Hidden),
            _ => (path.clone(), Cover::ReadOnly),
        });
        let linked = (inner.into_iter().chain(own).chain(concealed)).filter_map(|(path, cover)| {
            let found = nofollow::metadata(&path).ok()?;
            (found.is_file() && found.nlink() > 1).then_some((found.ino(), cover))
        });
        linked.collect()
    }
}

fn members(folder: &Path, depth: usize) -> Vec<(PathBuf, FileType)> {
    let mut all = Vec::new();
    for entry in nofollow::entries(folder).unwrap_or_default() {
        let path = folder.join(&entry.name);
        let is_dependency = is_among(DEPENDENCY_FOLDERS, &entry.name);
        if entry.kind == FileType::Directory && depth > 1 && !is_dependency {
            all.extend(members(&path, depth - 1));
        }
        all.push((path, entry.kind));
    }
    all
}
