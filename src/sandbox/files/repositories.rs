//! Protects git's hooks and settings, by whatever route git comes to them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::covers::Covers;
use super::git::private_config::{PrivateConfig, Seed};
use super::git::{self, Git, Named, Setting, Sourced};
use super::journal::{Journal, Trigger};
use super::names;
use super::nofollow::{self, Folder};
use super::orders::{Cover, Place};
use super::redact::Redactor;
use super::run_folder::RunFolder;
use super::stubs::Stub;
use super::survey::{Finding, Kind};

const MAX_REFLOG: u64 = 256 << 20;

pub struct Repositories<'a, 'v> {
    pub covers: &'a mut Covers<'v>,
    pub journal: &'a mut Journal,
    pub places: &'a mut Vec<Place>,
    pub redactor: &'a Redactor,
    pub run: &'a RunFolder,
    pub outer: &'a [Sourced],
    /// Gathers the files of settings that git may read.
    pub config_files: BTreeSet<PathBuf>,
}

/// A working tree, or a bare repository, and the folder that git keeps for it.
pub struct Checkout {
    pub top: PathBuf,
    pub folder: PathBuf,
}

impl Checkout {
    pub fn of(finding: &Finding) -> Option<Self> {
        let (path, parent) = (&finding.path, finding.path.parent()?);
        let (top, folder) = match finding.kind {
            Kind::GitFile => (parent, git::folder_named_by(path)?.real),
            Kind::GitFolder if path.ends_with(".git") => (parent, path.clone()),
            Kind::GitFolder => (&**path, path.clone()),
            _ => return None,
        };
        Some(Self {
            top: top.into(),
            folder,
        })
    }

    fn config_files(&self) -> [PathBuf; 2] {
        [
            git::common_folder(&self.folder).join("config"),
            self.folder.join("config.worktree"),
        ]
    }

    /// Every setting that git may obey here.
    pub fn settings(&self, outer: &[Sourced], git: &Git) -> Vec<Sourced> {
        let mut all = outer.to_vec();
        for file in self.config_files() {
            let settings = file.canonicalize().ok().and_then(|real| git.read(&real));
            all.extend(git::sourced(&file, settings.unwrap_or_default()));
        }
        git.with_includes(all)
    }
}

impl Repositories<'_, '_> {
    /// Returns the settings of the working folder's own repository, which get `extra` in the sandbox.
    pub fn protect(
        &mut self,
        found: &[Finding],
        extra: &[Setting],
    ) -> anyhow::Result<Vec<Setting>> {
        let view = self.covers.view;
        let mut own = Vec::new();
        for (file, _) in self.outer {
            self.covers.protect(file, None)?;
        }
        for finding in found {
            let path = &finding.path;
            if finding.kind == Kind::GitFolder {
                let entries = Folder::open(path).and_then(|folder| folder.entries());
                let names = entries
                    .unwrap_or_default()
                    .into_iter()
                    .map(|entry| entry.name);
                let configs = names.filter(|name| names::is_among(&["config*"], name));
                self.config_files
                    .extend(configs.map(|name| path.join(name)));
            }
            if finding.in_dependency {
                continue;
            }
            if finding.kind == Kind::GitLink && path.ends_with(".git") {
                // The survey finds the folder that it leads to, if the command can write there.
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
            let is_own = view
                .repository
                .as_ref()
                .is_some_and(|repository| repository.common == *path);
            let config = path.join("config");
            let local = settings.iter().filter(|(file, _)| *file == config);
            let mut local: Vec<_> = local.map(|(_, setting)| setting.clone()).collect();
            self.journal.allow(
                path,
                settings
                    .iter()
                    .filter(|(file, _)| file.parent() == Some(path)),
            );
            if is_own {
                own = local.clone();
                local.extend_from_slice(extra);
            }
            self.copy_config(&config, local)?;
        }
        Ok(own)
    }

    /// For a linked worktree's folder in the repository. One whose files are out of the command's
    /// sight looks abandoned from inside, so it is locked there against `git worktree prune`.
    fn is_checked_out_here(&mut self, folder: &Path) -> anyhow::Result<bool> {
        let Some(dot_git) = git::pointer(&folder.join("gitdir"), "").map(|to| to.real) else {
            return Ok(true);
        };
        let view = self.covers.view;
        let is_ours = view
            .repository
            .as_ref()
            .is_some_and(|ours| dot_git.parent() == Some(&ours.top));
        if is_ours
            || dot_git
                .parent()
                .is_some_and(|top| self.covers.is_writable(top))
        {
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
                // The sweep has its own way with each of these.
                if !path.is_symlink() {
                    self.covers.named.remove(&*path);
                }
            }
        }
        let hooks = folder.join("hooks");
        for hook in Folder::open(&hooks)
            .and_then(|hooks| hooks.entries())
            .unwrap_or_default()
        {
            let hook = hooks.join(hook.name);
            if hook.is_symlink()
                && let Ok(script) = hook.canonicalize()
            {
                self.journal
                    .triggers
                    .push((script.into(), Trigger::Hook(hook.into())));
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

    /// husky writes its hooks anew at each `npm install`, which fails if it cannot.
    fn lend_copy(&mut self, hooks: &Path) -> anyhow::Result<()> {
        self.covers.stub(hooks, Stub::Folder)?;
        let Ok(entries) = Folder::open(hooks).and_then(|folder| folder.entries()) else {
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
        self.covers
            .all
            .insert(real.into(), Cover::Replaced(link.into()));
        self.places.push(place);
        self.journal.configs.push(config);
        Ok(())
    }
}

fn is_in_use(folder: &Path, covers: &Covers) -> bool {
    folder.iter().any(|part| part == ".git") || covers.view.surveyed().any(|root| root == folder)
}
