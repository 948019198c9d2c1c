//! Protects git's hooks and settings, and the files that those settings refer to.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::overmounts::Overmounts;
use crate::sandbox::files::git::private_config::PrivateConfig;
use crate::sandbox::files::git::{self, Checkout, GitSetting, ReferencedPath, SourcedSetting};
use crate::sandbox::files::host_fs::nofollow;
use crate::sandbox::files::host_fs::stubs::Stub;
use crate::sandbox::files::journal::{Journal, ReferencedBy};
use crate::sandbox::files::mount_request::{GeneratedMount, Overmount};
use crate::sandbox::files::names;
use crate::sandbox::files::redact::Redactor;
use crate::sandbox::files::scan::{EntryKind, ScannedEntry};
use crate::sandbox::files::state::RunFolder;

const MAX_REFLOG: u64 = 256 << 20;

pub struct RepositoryProtector<'a, 'v> {
    pub overmounts: &'a mut Overmounts<'v>,
    pub journal: &'a mut Journal,
    pub generated_mounts: &'a mut Vec<GeneratedMount>,
    pub redactor: &'a Redactor,
    pub run: &'a RunFolder,
    pub global_settings: &'a [SourcedSetting],
    /// Collects the config files that git may read.
    pub config_files: BTreeSet<PathBuf>,
}

impl RepositoryProtector<'_, '_> {
    /// Returns the settings of the working folder's repository. Its copy inside also gets `extra`.
    pub fn protect(
        &mut self,
        found: &[ScannedEntry],
        extra: &[GitSetting],
    ) -> anyhow::Result<Vec<GitSetting>> {
        let plan = self.overmounts.plan;
        let own_folder = plan.repository.as_ref().map(|own| &own.common);
        let mut own = Vec::new();
        for (file, _) in self.global_settings {
            self.overmounts.protect(file, None)?;
        }
        for finding in found {
            let path = &finding.path;
            if finding.kind == EntryKind::GitFolder {
                for entry in nofollow::entries(path).unwrap_or_default() {
                    if names::matches_any(&["config*"], &entry.name) {
                        self.config_files.insert(path.join(entry.name));
                    }
                }
            }
            if finding.in_dependency {
                continue;
            }
            if finding.kind == EntryKind::GitLink && path.ends_with(".git") {
                // The scan finds the symlink's target separately, if the command can write there.
                self.overmounts.protect_link(path);
            }
            let Some(checkout) = Checkout::of(finding) else {
                continue;
            };
            if finding.kind == EntryKind::GitFolder
                && git::common_folder(path) != *path
                && !self.is_checked_out_here(path)?
            {
                continue;
            }
            let settings = checkout.settings(self.global_settings, &plan.git);
            (self.config_files).extend(settings.iter().map(|(file, _)| file.clone()));
            self.protect_referenced(&checkout, &settings)?;
            if finding.kind == EntryKind::GitFile {
                self.overmounts.protect(path, None)?;
                continue;
            }
            self.protect_folder(path, &settings)?;
            let config = path.join("config");
            let local = settings.iter().filter(|(file, _)| *file == config);
            let mut local: Vec<_> = local.map(|(_, setting)| setting.clone()).collect();
            let in_folder = |(file, _): &&SourcedSetting| file.parent() == Some(path);
            self.journal
                .allow_settings(path, settings.iter().filter(in_folder));
            if own_folder == Some(path) {
                own = local.clone();
                local.extend_from_slice(extra);
            }
            self.copy_config(&config, &local)?;
        }
        Ok(own)
    }

    /// `folder` is a linked worktree's git directory. A worktree that is not mounted looks
    /// abandoned from inside, so it is locked there against `git worktree prune`.
    fn is_checked_out_here(&mut self, folder: &Path) -> anyhow::Result<bool> {
        let Some(dot_git) = git::read_path_file(&folder.join("gitdir"), "").map(|to| to.real)
        else {
            return Ok(true);
        };
        let repository = self.overmounts.plan.repository.as_ref();
        let is_reachable = |top: &Path| {
            repository.is_some_and(|ours| ours.top == top) || self.overmounts.is_writable(top)
        };
        if dot_git.parent().is_some_and(is_reachable) {
            return Ok(dot_git.exists());
        }
        if dot_git.exists() && self.overmounts.is_exposed(folder) {
            let layer = self.run.folder()?;
            fs::write(layer.on_host.join("locked"), "it is outside the sandbox\n")?;
            // `git gc` rewrites every worktree's reflog, and keeps the commits in it.
            fs::create_dir(layer.on_host.join("logs"))?;
            if let Ok(reflog) = nofollow::read(&folder.join("logs/HEAD"), MAX_REFLOG) {
                fs::write(layer.on_host.join("logs/HEAD"), reflog)?;
            }
            let overmount = Overmount::Layered {
                source: layer.source.into(),
                except: vec!["logs".into()],
            };
            self.overmounts.pin_parents(folder);
            self.overmounts.add(folder, overmount)?;
        }
        Ok(false)
    }

    fn protect_folder(&mut self, folder: &Path, settings: &[SourcedSetting]) -> anyhow::Result<()> {
        // A bare repository among a project's files is test data, which a stub would change.
        let stub = |stub| Some(stub).filter(|_| is_in_use(folder, self.overmounts));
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
                self.overmounts.protect(&path, stub)?;
                // The cleanup checks these files separately.
                if !path.is_symlink() {
                    self.overmounts.check_at_exit.remove(&*path);
                }
            }
        }
        let hooks = folder.join("hooks");
        for hook in nofollow::entries(&hooks).unwrap_or_default() {
            let hook = hooks.join(hook.name);
            if hook.is_symlink()
                && let Ok(script) = hook.canonicalize()
            {
                let hook = ReferencedBy::Hook(hook.into());
                self.journal.triggers.push((script.into(), hook));
            }
        }
        Ok(())
    }

    fn protect_referenced(
        &mut self,
        checkout: &Checkout,
        settings: &[SourcedSetting],
    ) -> anyhow::Result<()> {
        let has_tree = checkout.top != checkout.folder;
        for (file, setting) in settings {
            for named in setting.referenced_paths(file, &checkout.top) {
                let stub = match named {
                    ReferencedPath::Hooks(_) => Some(Stub::Folder).filter(|_| has_tree),
                    ReferencedPath::Include(_) => Some(Stub::File("")),
                    // An empty file in its place would change what git does.
                    ReferencedPath::Program(_) => None,
                };
                let (path, protected) = (named.path(), named.protected_path());
                let is_husky = protected != path && self.overmounts.is_exposed(protected);
                if is_husky && protected.is_dir() && !protected.is_symlink() {
                    self.mount_hooks_copy(path)?;
                }
                self.overmounts.protect(protected, stub)?;
                if checkout.config_files().contains(file)
                    && let Ok(real) = protected.canonicalize()
                {
                    let trigger = ReferencedBy::Setting(file.into(), setting.key.clone());
                    self.journal.triggers.push((real.into(), trigger));
                }
            }
        }
        Ok(())
    }

    /// Mounts a writable copy, since husky rewrites its hooks at each `npm install` or else fails.
    fn mount_hooks_copy(&mut self, hooks: &Path) -> anyhow::Result<()> {
        self.overmounts.ensure_stub(hooks, Stub::Folder)?;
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
        self.overmounts
            .add(hooks, Overmount::Layered { source, except })
    }

    fn copy_config(&mut self, real: &Path, settings: &[GitSetting]) -> anyhow::Result<()> {
        let plan = self.overmounts.plan;
        let is_file = nofollow::metadata(real).is_ok_and(|found| found.is_file());
        let in_use = |folder| is_in_use(folder, self.overmounts);
        if !is_file || !real.parent().is_some_and(in_use) || plan.granted.contains_key(real) {
            return Ok(());
        }
        let (is_writable, project) = (plan.is_writable(real), &self.journal.project);
        let (config, mount, link) = PrivateConfig::create(
            real,
            is_writable,
            settings,
            project,
            self.redactor,
            self.run,
        )?;
        let overmount = Overmount::Replaced(link.into());
        self.overmounts.all.insert(real.into(), overmount);
        self.generated_mounts.push(mount);
        self.journal.configs.push(config);
        Ok(())
    }
}

fn is_in_use(folder: &Path, overmounts: &Overmounts) -> bool {
    folder.iter().any(|part| part == ".git")
        || overmounts.plan.scan_roots().any(|root| root == folder)
}
