//! Protects git's hooks and settings, and the files that those settings refer to.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::overmounts::Covers;
use crate::sandbox::files::git::checkout::Checkout;
use crate::sandbox::files::git::private_config::{PrivateConfig, Seed};
use crate::sandbox::files::git::{self, Named, Setting, Sourced};
use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::host_fs::stubs::Stub;
use crate::sandbox::files::journal::{Journal, Trigger};
use crate::sandbox::files::mount_request::{Cover, Place};
use crate::sandbox::files::names;
use crate::sandbox::files::redact::Redactor;
use crate::sandbox::files::scan::{Finding, Kind};
use crate::sandbox::files::state::run_folder::RunFolder;

const MAX_REFLOG: u64 = 256 << 20;

pub struct Repositories<'a, 'v> {
    pub covers: &'a mut Covers<'v>,
    pub journal: &'a mut Journal,
    pub places: &'a mut Vec<Place>,
    pub redactor: &'a Redactor,
    pub run: &'a RunFolder,
    pub outer: &'a [Sourced],
    /// Collects the config files that git may read.
    pub config_files: BTreeSet<PathBuf>,
}

impl Repositories<'_, '_> {
    /// Returns the settings of the working folder's repository. Its copy inside also gets `extra`.
    pub fn protect(
        &mut self,
        found: &[Finding],
        extra: &[Setting],
    ) -> anyhow::Result<Vec<Setting>> {
        let view = self.covers.view;
        let own_folder = view.repository.as_ref().map(|own| &own.common);
        let mut own = Vec::new();
        for (file, _) in self.outer {
            self.covers.protect(file, None)?;
        }
        for finding in found {
            let path = &finding.path;
            if finding.kind == Kind::GitFolder {
                for entry in nofollow::entries(path).unwrap_or_default() {
                    if names::is_among(&["config*"], &entry.name) {
                        self.config_files.insert(path.join(entry.name));
                    }
                }
            }
            if finding.in_dependency {
                continue;
            }
            if finding.kind == Kind::GitLink && path.ends_with(".git") {
                // The scan finds the symlink's target separately, if the command can write there.
                self.covers.keep_link(path);
            }
            let Some(checkout) = Checkout::of(finding) else {
                continue;
            };
            if finding.kind == Kind::GitFolder
                && git::common_folder(path) != *path
                && !self.is_checked_out_here(path)?
            {
                continue;
            }
            let settings = checkout.settings(self.outer, &view.git);
            (self.config_files).extend(settings.iter().map(|(file, _)| file.clone()));
            self.protect_named(&checkout, &settings)?;
            if finding.kind == Kind::GitFile {
                self.covers.protect(path, None)?;
                continue;
            }
            self.protect_folder(path, &settings)?;
            let config = path.join("config");
            let local = settings.iter().filter(|(file, _)| *file == config);
            let mut local: Vec<_> = local.map(|(_, setting)| setting.clone()).collect();
            let in_folder = |(file, _): &&Sourced| file.parent() == Some(path);
            self.journal.allow(path, settings.iter().filter(in_folder));
            if own_folder == Some(path) {
                own = local.clone();
                local.extend_from_slice(extra);
            }
            self.copy_config(&config, local)?;
        }
        Ok(own)
    }

    /// `folder` is a linked worktree's git directory. A worktree that is not mounted looks
    /// abandoned from inside, so it is locked there against `git worktree prune`.
    fn is_checked_out_here(&mut self, folder: &Path) -> anyhow::Result<bool> {
        let Some(dot_git) = git::pointer(&folder.join("gitdir"), "").map(|to| to.real) else {
            return Ok(true);
        };
        let repository = self.covers.view.repository.as_ref();
        let is_reachable = |top: &Path| {
            repository.is_some_and(|ours| ours.top == top) || self.covers.is_writable(top)
        };
        if dot_git.parent().is_some_and(is_reachable) {
            return Ok(dot_git.exists());
        }
        if dot_git.exists() && self.covers.is_exposed(folder) {
            let layer = self.run.folder()?;
            fs::write(layer.on_host.join("locked"), "it is outside the sandbox\n")?;
            // `git gc` rewrites every worktree's reflog, and keeps the commits in it.
            fs::create_dir(layer.on_host.join("logs"))?;
            if let Ok(reflog) = nofollow::read(&folder.join("logs/HEAD"), MAX_REFLOG) {
                fs::write(layer.on_host.join("logs/HEAD"), reflog)?;
            }
            let cover = Cover::Layered {
                source: layer.source.into(),
                except: vec!["logs".into()],
            };
            self.covers.pin_above(folder);
            self.covers.cover(folder, cover)?;
        }
        Ok(false)
    }

    fn protect_folder(&mut self, folder: &Path, settings: &[Sourced]) -> anyhow::Result<()> {
        // A bare repository among a project's files is test data, which a stub would change.
        let stub = |stub| Some(stub).filter(|_| is_in_use(folder, self.covers));
        let is_linked = git::common_folder(folder) != folder;
        let per_worktree = settings
            .iter()
            .any(|(_, setting)| setting.key == "extensions.worktreeconfig");
        let entries = [
            // Where this file names another folder, git takes that one's hooks and settings.
            ("commondir", stub(Stub::File(git::OWN_COMMONDIR))),
            ("hooks", stub(Stub::Folder).filter(|_| !is_linked)),
            ("config", stub(Stub::File("")).filter(|_| !is_linked)),
            (
                "config.worktree",
                stub(Stub::File("")).filter(|_| per_worktree),
            ),
            ("gitdir", None),
        ];
        for (name, stub) in entries {
            let path = folder.join(name);
            if stub.is_some() || path.symlink_metadata().is_ok() {
                self.covers.protect(&path, stub)?;
                // The cleanup checks these files separately.
                if !path.is_symlink() {
                    self.covers.named.remove(&*path);
                }
            }
        }
        let hooks = folder.join("hooks");
        for hook in nofollow::entries(&hooks).unwrap_or_default() {
            let hook = hooks.join(hook.name);
            if hook.is_symlink()
                && let Ok(script) = hook.canonicalize()
            {
                let hook = Trigger::Hook(hook.into());
                self.journal.triggers.push((script.into(), hook));
            }
        }
        Ok(())
    }

    fn protect_named(&mut self, checkout: &Checkout, settings: &[Sourced]) -> anyhow::Result<()> {
        let has_tree = checkout.top != checkout.folder;
        for (file, setting) in settings {
            for named in setting.named(file, &checkout.top) {
                let stub = match named {
                    Named::Hooks(_) => Some(Stub::Folder).filter(|_| has_tree),
                    Named::Include(_) => Some(Stub::File("")),
                    // An empty file in its place would change what git does.
                    Named::Program(_) => None,
                };
                let is_husky =
                    named.whole() != named.path() && self.covers.is_exposed(named.whole());
                if is_husky && named.whole().is_dir() && !named.whole().is_symlink() {
                    self.lend_copy(named.path())?;
                }
                self.covers.protect(named.whole(), stub)?;
                if checkout.config_files().contains(file)
                    && let Ok(real) = named.whole().canonicalize()
                {
                    let trigger = Trigger::Setting(file.into(), setting.key.clone());
                    self.journal.triggers.push((real.into(), trigger));
                }
            }
        }
        Ok(())
    }

    /// Mounts a writable copy, since husky rewrites its hooks at each `npm install` or else fails.
    fn lend_copy(&mut self, hooks: &Path) -> anyhow::Result<()> {
        self.covers.stub(hooks, Stub::Folder)?;
        let Ok(entries) = nofollow::entries(hooks) else {
            return Ok(());
        };
        let (copy, mut except) = (self.run.folder()?, Vec::new());
        for entry in entries {
            let (from, to) = (hooks.join(&entry.name), copy.on_host.join(&entry.name));
            if let Ok(content) = nofollow::read(&from, git::MAX_CONFIG) {
                fs::write(&to, content)?;
                fs::set_permissions(to, nofollow::metadata(&from)?.permissions())?;
                except.push(entry.name);
            }
        }
        let source = copy.source.into();
        self.covers.cover(hooks, Cover::Layered { source, except })
    }

    fn copy_config(&mut self, real: &Path, settings: Vec<Setting>) -> anyhow::Result<()> {
        let view = self.covers.view;
        let is_file = nofollow::metadata(real).is_ok_and(|found| found.is_file());
        let is_data = !real
            .parent()
            .is_some_and(|folder| is_in_use(folder, self.covers));
        if !is_file || is_data || view.granted.contains_key(real) {
            return Ok(());
        }
        let seed = Seed {
            real,
            is_writable: view.lets_write(real),
            settings,
            project: &self.journal.project,
        };
        let (config, place, link) = PrivateConfig::create(seed, self.redactor, self.run)?;
        let cover = Cover::Replaced(link.into());
        self.covers.all.insert(real.into(), cover);
        self.places.push(place);
        self.journal.configs.push(config);
        Ok(())
    }
}

fn is_in_use(folder: &Path, covers: &Covers) -> bool {
    folder.iter().any(|part| part == ".git") || covers.view.surveyed().any(|root| root == folder)
}
