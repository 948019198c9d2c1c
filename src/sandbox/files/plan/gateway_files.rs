//! Keeps the gateway's own files from the command, even inside a folder that it may write.
//!
//! A mount is attached to one directory entry. It moves along when a parent folder is renamed, and
//! is detached when the host replaces the entry. So parent folders are pinned, a secret's folder is
//! rebuilt without it where possible, and a file that still depends on a single mount is watched.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::{Mount, MountPlan};
use crate::sandbox::display_path;
use crate::sandbox::files::host_fs::resolve;
use crate::sandbox::files::mount_request::Overmount;

/// Each entry of a rebuilt folder is a mount, and bubblewrap slows down with their number.
const MAX_ENTRIES: usize = 500;

#[derive(Clone, Default)]
pub struct GatewayFiles {
    /// Files and folders that the command must not read.
    pub secret: Vec<PathBuf>,
    /// Files that it must not change.
    pub read_only: Vec<PathBuf>,
    /// Files that it must not change, but that the user may replace during a run.
    pub replaceable: Vec<PathBuf>,
}

impl MountPlan {
    pub(super) fn protect_gateway_files(&mut self, files: &GatewayFiles) -> anyhow::Result<()> {
        for path in &files.secret {
            (self.hide_secret(path))
                .with_context(|| format!("cannot hide {}", display_path(path)))?;
        }
        let fixed = files.read_only.iter().map(|path| (path, true));
        let replaceable = files.replaceable.iter().map(|path| (path, false));
        for (path, ends_run_if_replaced) in fixed.chain(replaceable) {
            (self.make_read_only(path, ends_run_if_replaced))
                .with_context(|| format!("cannot protect {}", display_path(path)))?;
        }
        Ok(())
    }

    /// The first of these files that the plan does not protect. For checking a reloaded policy.
    pub fn first_exposed<'a>(&self, files: &'a GatewayFiles) -> Option<&'a PathBuf> {
        let is_open = |path: &Path, open: fn(&Self, &Path) -> bool| {
            !resolve(path)
                .is_ok_and(|to| !open(self, &to.real) && self.untrusted_link(&to).is_none())
        };
        let secret = (files.secret.iter()).find(|path| is_open(path, Self::is_visible));
        secret.or_else(|| {
            (files.read_only.iter().chain(&files.replaceable))
                .find(|path| is_open(path, Self::is_writable))
        })
    }

    /// A secret file in a writable tree, where only a mount hides it from the command.
    pub fn secret_in_writable_folder(&self) -> Option<&PathBuf> {
        (self.secret_paths.iter())
            .find(|secret| secret.ancestors().any(|folder| self.is_writable(folder)))
    }

    fn hide_secret(&mut self, path: &Path) -> anyhow::Result<()> {
        let resolved = resolve(path)?;
        let real = &resolved.real;
        if let Some(granted) = self.granted.keys().find(|path| path.starts_with(real)) {
            bail!("the command is to be given {}", display_path(granted));
        }
        // Kubernetes rotates a secret by pointing a symlink at a new folder beside it.
        for link in &resolved.links {
            if self.is_visible(&link.path) {
                self.freeze_link(&link.path, real)?;
            }
        }
        self.secret_paths.insert(real.clone());
        self.mounts.retain(|path, _| !path.starts_with(real));
        if !self.is_visible(real) {
            return Ok(());
        }
        let folder = (real.ancestors().skip(1).find(|folder| folder.is_dir()))
            .context("it is in no folder")?;
        if real.is_dir() {
            self.mount_and_watch(real, Mount::ReadOnlyTmpfs);
        } else if !self.must_stay_writable(folder) {
            self.freeze(folder)?;
            self.mounts.remove(real);
        } else {
            ensure!(
                real.exists(),
                "it does not exist yet, and the command could make it or read it later; \
                 create it first, or keep it outside {}",
                display_path(folder)
            );
            self.mount_and_watch(real, Mount::Masked);
            self.warnings.push(format!(
                "{} is hidden, but replacing it from outside uncovers it and ends the run; \
                 a secret is safer in a folder of its own",
                display_path(real)
            ));
        }
        Ok(())
    }

    fn make_read_only(&mut self, path: &Path, ends_run_if_replaced: bool) -> anyhow::Result<()> {
        let resolved = resolve(path)?;
        for link in &resolved.links {
            if self.is_writable(&link.path) {
                self.freeze_link(&link.path, &resolved.real)?;
            }
        }
        if self.is_writable(&resolved.real) {
            ensure!(
                resolved.real.exists(),
                "it does not exist yet, and the command could make it"
            );
            if ends_run_if_replaced {
                self.mount_and_watch(&resolved.real, Mount::ReadOnly);
            } else {
                self.pin_parents(&resolved.real);
                self.mounts.insert(resolved.real.clone(), Mount::ReadOnly);
                self.watched.insert(resolved.real, Overmount::ReadOnly);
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
            display_path(link),
            display_path(real)
        );
        self.freeze(folder)
    }

    /// Rebuilds a folder as a read-only tmpfs with a mount for each entry. Entries keep their
    /// access, but none can be added, removed or renamed, and those that the host adds do not
    /// appear.
    fn freeze(&mut self, folder: &Path) -> anyhow::Result<()> {
        let mount = match self.is_writable(folder) {
            true => Mount::ReadWrite,
            false => Mount::ReadOnly,
        };
        for (count, entry) in fs::read_dir(folder)?.enumerate() {
            ensure!(
                count < MAX_ENTRIES,
                "{} has more than {MAX_ENTRIES} entries; move it to a folder of its own",
                display_path(folder)
            );
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_symlink() {
                let target = fs::read_link(&path)?;
                self.mounts.insert(path, Mount::Symlink(target));
            } else if kind.is_file() || kind.is_dir() {
                self.mounts.entry(path).or_insert(mount.clone());
            }
        }
        self.mount_and_watch(folder, Mount::ReadOnlyTmpfs);
        Ok(())
    }

    fn mount_and_watch(&mut self, real: &Path, mount: Mount) {
        self.pin_parents(real);
        self.mounts.insert(real.into(), mount);
        for path in real.ancestors() {
            if path.parent().is_some_and(|folder| self.is_visible(folder)) {
                self.watched.insert(path.into(), Overmount::Vital);
            }
        }
    }

    fn must_stay_writable(&self, folder: &Path) -> bool {
        self.granted.get(folder) == Some(&Mount::ReadWrite)
    }
}
