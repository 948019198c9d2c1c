//! Keeps the gateway's own files from the command, even inside a folder that it may write.
//!
//! A mount is attached to one directory entry. It moves along when a parent folder is renamed, and
//! is detached when the host replaces the entry. So parent folders are pinned, a secret's folder is
//! rebuilt without it where possible, and a file that still depends on a single mount is watched.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::mounts::{Mount, View};
use crate::sandbox::files::host_fs::resolve::resolve;
use crate::sandbox::files::mount_request::Cover;
use crate::sandbox::shown;

/// Each entry of a rebuilt folder is a mount, and bubblewrap slows down with their number.
const MAX_ENTRIES: usize = 500;

#[derive(Clone, Default)]
pub struct Guarded {
    /// Files and folders that the command must not read.
    pub secret: Vec<PathBuf>,
    /// Files that it must not change.
    pub fixed: Vec<PathBuf>,
    /// Files that it must not change, but that the user may replace during a run.
    pub replaceable: Vec<PathBuf>,
}

impl View {
    pub(super) fn guard(&mut self, guarded: &Guarded) -> anyhow::Result<()> {
        for path in &guarded.secret {
            (self.conceal(path)).with_context(|| format!("cannot hide {}", shown(path)))?;
        }
        let fixed = guarded.fixed.iter().map(|path| (path, true));
        for (path, is_vital) in fixed.chain(guarded.replaceable.iter().map(|path| (path, false))) {
            (self.fix(path, is_vital))
                .with_context(|| format!("cannot protect {}", shown(path)))?;
        }
        Ok(())
    }

    /// The first of these files that the plan does not protect. For checking a reloaded policy.
    pub fn exposed<'a>(&self, guarded: &'a Guarded) -> Option<&'a PathBuf> {
        let is_open = |path: &Path, open: fn(&Self, &Path) -> bool| {
            !resolve(path).is_ok_and(|to| !open(self, &to.real) && self.loose_link(&to).is_none())
        };
        let secret = (guarded.secret.iter()).find(|path| is_open(path, Self::shows));
        secret.or_else(|| {
            (guarded.fixed.iter().chain(&guarded.replaceable))
                .find(|path| is_open(path, Self::lets_write))
        })
    }

    /// A secret file in a writable tree, where only a mount hides it from the command.
    pub fn secret_in_writable_folder(&self) -> Option<&PathBuf> {
        (self.concealed.iter())
            .find(|secret| secret.ancestors().any(|folder| self.lets_write(folder)))
    }

    fn conceal(&mut self, path: &Path) -> anyhow::Result<()> {
        let resolved = resolve(path)?;
        let real = &resolved.real;
        if let Some(granted) = self.granted.keys().find(|path| path.starts_with(real)) {
            bail!("the command is to be given {}", shown(granted));
        }
        // Kubernetes rotates a secret by pointing a symlink at a new folder beside it.
        for link in &resolved.links {
            if self.shows(&link.path) {
                self.freeze_link(&link.path, real)?;
            }
        }
        self.concealed.insert(real.clone());
        self.mounts.retain(|path, _| !path.starts_with(real));
        if !self.shows(real) {
            return Ok(());
        }
        let folder = (real.ancestors().skip(1).find(|folder| folder.is_dir()))
            .context("it is in no folder")?;
        if real.is_dir() {
            self.cover(real, Mount::Sealed);
        } else if !self.must_stay_writable(folder) {
            self.freeze(folder)?;
            self.mounts.remove(real);
        } else {
            ensure!(
                real.exists(),
                "it does not exist yet, and the command could make it or read it later; \
                 create it first, or keep it outside {}",
                shown(folder)
            );
            self.cover(real, Mount::Masked);
            self.warnings.push(format!(
                "{} is hidden, but replacing it from outside uncovers it and ends the run; \
                 a secret is safer in a folder of its own",
                shown(real)
            ));
        }
        Ok(())
    }

    fn fix(&mut self, path: &Path, is_vital: bool) -> anyhow::Result<()> {
        let resolved = resolve(path)?;
        for link in &resolved.links {
            if self.lets_write(&link.path) {
                self.freeze_link(&link.path, &resolved.real)?;
            }
        }
        if self.lets_write(&resolved.real) {
            ensure!(
                resolved.real.exists(),
                "it does not exist yet, and the command could make it"
            );
            if is_vital {
                self.cover(&resolved.real, Mount::Read);
            } else {
                self.pin(&resolved.real);
                self.mounts.insert(resolved.real.clone(), Mount::Read);
                self.watched.insert(resolved.real, Cover::ReadOnly);
            }
        }
        Ok(())
    }

    /// bubblewrap cannot mount on a symlink, so the symlink's whole folder is frozen.
    fn freeze_link(&mut self, link: &Path, real: &Path) -> anyhow::Result<()> {
        let folder = link.parent().context("it is in no folder")?;
        ensure!(
            !self.must_stay_writable(folder),
            "the command could point the link {} elsewhere; name {} instead",
            shown(link),
            shown(real)
        );
        self.freeze(folder)
    }

    /// Rebuilds a folder as a read-only tmpfs with a mount for each entry. Entries keep their
    /// access, but none can be added, removed or renamed, and those that the host adds do not
    /// appear.
    fn freeze(&mut self, folder: &Path) -> anyhow::Result<()> {
        let mount = match self.lets_write(folder) {
            true => Mount::Write,
            false => Mount::Read,
        };
        for (count, entry) in fs::read_dir(folder)?.enumerate() {
            ensure!(
                count < MAX_ENTRIES,
                "{} has more than {MAX_ENTRIES} entries; move it to a folder of its own",
                shown(folder)
            );
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_symlink() {
                let target = fs::read_link(&path)?;
                self.mounts.insert(path, Mount::Link(target));
            } else if kind.is_file() || kind.is_dir() {
                self.mounts.entry(path).or_insert(mount.clone());
            }
        }
        self.cover(folder, Mount::Sealed);
        Ok(())
    }

    fn cover(&mut self, real: &Path, mount: Mount) {
        self.pin(real);
        self.mounts.insert(real.into(), mount);
        for path in real.ancestors() {
            if path.parent().is_some_and(|folder| self.shows(folder)) {
                self.watched.insert(path.into(), Cover::Vital);
            }
        }
    }

    fn must_stay_writable(&self, folder: &Path) -> bool {
        self.granted.get(folder) == Some(&Mount::Write)
    }
}
