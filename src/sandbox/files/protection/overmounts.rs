//! Collects the overmounts that keep the command from changing files that programs outside obey.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use rustix::fs::FileType;

use crate::sandbox::display_path;
use crate::sandbox::files::host_fs::stubs::{Stub, Stubs};
use crate::sandbox::files::host_fs::{RawPath, nofollow, resolve};
use crate::sandbox::files::mount_request::Overmount;
use crate::sandbox::files::names::{DEPENDENCY_FOLDERS, matches_any};
use crate::sandbox::files::plan::MountPlan;

/// How deep a protected folder is searched for links. Settings folders keep theirs near the top.
const LINK_DEPTH: usize = 2;

pub struct Overmounts<'a> {
    pub plan: &'a MountPlan,
    pub all: BTreeMap<PathBuf, Overmount>,
    pub pins: BTreeSet<PathBuf>,
    pub stubs: Stubs,
    /// Paths that are obeyed outside, to be checked at exit even if no list has their names.
    pub check_at_exit: BTreeSet<RawPath>,
    /// `git clone` and scaffolders refuse a folder that is not empty, so an empty one gets no stub.
    starts_empty: bool,
}

impl<'a> Overmounts<'a> {
    pub fn new(plan: &'a MountPlan) -> Self {
        Self {
            plan,
            all: plan.watched.clone(),
            pins: plan.pins.clone(),
            stubs: Stubs::default(),
            check_at_exit: BTreeSet::new(),
            starts_empty: fs::read_dir(&plan.working).is_ok_and(|mut all| all.next().is_none()),
        }
    }

    /// Whether the command could change `real` although the user did not name it with `--write`.
    pub fn is_exposed(&self, real: &Path) -> bool {
        self.is_writable(real) && !self.plan.unprotected.contains(real)
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.plan.is_writable(real) && !self.is_overmounted(real)
    }

    fn is_overmounted(&self, real: &Path) -> bool {
        real.ancestors()
            .take_while(|path| !self.plan.unprotected.contains(*path))
            .any(|path| self.all.contains_key(path))
    }

    /// Makes the target of `path` read-only, and fixes the symlinks and folders on the way. If the
    /// target is absent and gets no stub, anything created there is disarmed at exit.
    pub fn protect(&mut self, path: &Path, stub: Option<Stub>) -> anyhow::Result<()> {
        let Ok(resolved) = resolve(path) else {
            return Ok(());
        };
        if self.plan.unprotected.contains(path) {
            return Ok(());
        }
        for link in &resolved.links {
            if self.is_exposed(&link.path) {
                self.check_at_exit.insert(path.into());
                self.protect_link(&link.path);
            }
        }
        let real = &resolved.real;
        let holds_working = self.plan.working.starts_with(real);
        if !self.is_exposed(real) || holds_working {
            return Ok(());
        }
        self.check_at_exit.insert(path.into());
        let first_absent = real
            .ancestors()
            .take_while(|path| fs::symlink_metadata(path).is_err())
            .last();
        let target = match (first_absent, stub) {
            (Some(_), None) => return Ok(()),
            (Some(first_absent), Some(_)) if first_absent != real => {
                self.ensure_stub(first_absent, Stub::Folder)?;
                first_absent
            }
            (_, stub) => {
                stub.map(|stub| self.ensure_stub(real, stub)).transpose()?;
                real
            }
        };
        if target.symlink_metadata().is_err() {
            return Ok(());
        }
        self.pin_parents(target);
        self.add(target, Overmount::ReadOnly)
    }

    /// Adds an overmount. For a folder, also protects the targets of the symlinks in it.
    pub fn add(&mut self, real: &Path, overmount: Overmount) -> anyhow::Result<()> {
        self.all.insert(real.into(), overmount);
        for (path, kind) in descendants(real, LINK_DEPTH) {
            if kind == FileType::Symlink {
                self.protect(&path, None)?;
            }
        }
        Ok(())
    }

    /// Skips a folder that this user cannot write. The command cannot create anything there either,
    /// unless it first changes the folder's mode, and what it then creates is disarmed at exit.
    pub fn ensure_stub(&mut self, real: &Path, stub: Stub) -> anyhow::Result<()> {
        use io::ErrorKind::{NotADirectory, PermissionDenied, ReadOnlyFilesystem};
        if self.starts_empty && real.parent() == Some(&self.plan.working) {
            return Ok(());
        }
        let unwritable = [PermissionDenied, ReadOnlyFilesystem, NotADirectory];
        match self.stubs.ensure(real, stub) {
            Err(error) if unwritable.contains(&error.kind()) => Ok(()),
            made => made.with_context(|| format!("cannot protect {}", display_path(real))),
        }
    }

    pub fn protect_link(&mut self, link: &Path) {
        if self.is_exposed(link) {
            self.pin_parents(link);
            self.all.insert(link.into(), Overmount::ReadOnly);
        }
    }

    pub fn pin_parents(&mut self, real: &Path) {
        self.pins.extend(self.plan.renamable_parents(real));
    }

    /// Keeps the paths named with `--write` writable inside a protected folder.
    pub fn keep_named_writable(&mut self) -> anyhow::Result<()> {
        for path in &self.plan.unprotected {
            let in_protected = path.parent().is_some_and(|it| self.is_overmounted(it));
            if in_protected && !self.all.contains_key(path) {
                anyhow::ensure!(
                    nofollow::metadata(path).is_ok(),
                    "{} does not exist, and its folder is protected; create it first, or pass the folder to --write",
                    display_path(path)
                );
                self.all.insert(path.clone(), Overmount::Writable);
            }
        }
        Ok(())
    }

    /// By inode, the overmount for the other hard links of each protected file.
    pub fn hard_linked(&self) -> BTreeMap<u64, Overmount> {
        use std::os::unix::fs::MetadataExt;
        let inner = self.all.keys().flat_map(|it| descendants(it, LINK_DEPTH));
        let inner = inner.map(|(path, _)| (path, Overmount::ReadOnly));
        let secrets = (self.plan.secret_paths.iter()).map(|path| (path.clone(), Overmount::Hidden));
        let own = self.all.iter().map(|(path, overmount)| match overmount {
            Overmount::Replaced(_) | Overmount::Hidden => (path.clone(), Overmount::Hidden),
            _ => (path.clone(), Overmount::ReadOnly),
        });
        let linked = |(path, overmount): (PathBuf, Overmount)| {
            let found = nofollow::metadata(&path).ok()?;
            (found.is_file() && found.nlink() > 1).then_some((found.ino(), overmount))
        };
        inner.chain(own).chain(secrets).filter_map(linked).collect()
    }
}

fn descendants(folder: &Path, depth: usize) -> Vec<(PathBuf, FileType)> {
    let mut all = Vec::new();
    for entry in nofollow::entries(folder).unwrap_or_default() {
        let path = folder.join(&entry.name);
        let is_dependency = matches_any(DEPENDENCY_FOLDERS, &entry.name);
        if entry.kind == FileType::Directory && depth > 1 && !is_dependency {
            all.extend(descendants(&path, depth - 1));
        }
        all.push((path, entry.kind));
    }
    all
}
