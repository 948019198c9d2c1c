//! Disarms the hooks, settings and commits that the command left in repositories.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::Disarmer;
use crate::sandbox::files::git::commits::RefScope;
use crate::sandbox::files::git::{self, Checkout, GitSetting};
use crate::sandbox::files::host_fs::{nofollow, resolve};
use crate::sandbox::files::journal::{self, ReferencedBy};
use crate::sandbox::files::names;
use crate::sandbox::files::scan::ScannedEntry;

impl Disarmer<'_> {
    pub(super) fn check_git_folder(&mut self, folder: &Path, git_folders: &BTreeSet<&Path>) {
        for hook in journal::hooks(folder) {
            if self.is_new(&hook) {
                self.disarm(&hook);
            }
        }
        for name in journal::GIT_FILES {
            let path = folder.join(name);
            if !name.starts_with("config") {
                if self.is_new(&path) && !is_harmless(folder, name, git_folders) {
                    self.disarm(&path);
                }
            } else if self.is_new(&path) || (path.is_file() && self.was_rewritten_since(folder)) {
                let (journal, state_dir) = (self.journal, self.state_dir);
                self.disarm_settings(&path, |setting| {
                    journal.had_setting(folder, setting)
                        || is_submodules_tree(folder, setting)
                        || (setting.is_harmless() && !may_lead_into(state_dir, folder, setting))
                });
            }
        }
    }

    /// After a killed run, the user's git may have rewritten the config of a repository that the
    /// command created. The file then looks like the user's, but still has the command's settings.
    fn was_rewritten_since(&self, folder: &Path) -> bool {
        let mut known = self.journal.checkouts.iter();
        self.ended.is_some()
            && self.was_writable(folder)
            && !known.any(|top| folder == &**top || folder == top.join(".git"))
            && nofollow::metadata(folder).is_ok_and(|found| !self.is_after_the_end(&found))
    }

    /// A hooks path is relative to each working tree, so the user's own setting applies in a new
    /// one.
    pub(super) fn check_new_checkouts(&mut self, found: &[ScannedEntry]) {
        let journal = self.journal;
        let checkouts = found.iter().filter_map(Checkout::of);
        for checkout in checkouts.filter(|checkout| !journal.checkouts.contains(&*checkout.top)) {
            let outer = journal.git.global_settings(&checkout.top);
            for (file, setting) in checkout.settings(&outer, &journal.git) {
                for named in setting.referenced_paths(&file, &checkout.top) {
                    if named.path().exists() && !checkout.top.starts_with(named.path()) {
                        self.check_path(named.path());
                    }
                }
            }
        }
    }

    pub(super) fn check_commits(&mut self) {
        let journal = self.journal;
        let Some(history) = &journal.history else {
            return;
        };
        let is_unprotected =
            |path: &Path| journal.opened.contains(path) && !journal.working.starts_with(path);
        let is_protected = |path: &Path| !path.ancestors().any(is_unprotected);
        let triggers = journal.triggers.iter().filter(|it| is_protected(&it.0));
        let triggers = triggers.filter_map(|it| Some((history.pathspec(&it.0)?, it)));
        let (obeyed, triggers): (Vec<_>, Vec<_>) = triggers.unzip();
        if !obeyed.is_empty() {
            let changed = history.changes(&obeyed, RefScope::All, &journal.git);
            let is_under = |file: &PathBuf, path: &Path| {
                Path::new(&file.as_os_str().to_ascii_lowercase())
                    .starts_with(path.as_os_str().to_ascii_lowercase())
            };
            for (path, referenced_by) in triggers {
                let is_affected = |files: &BTreeSet<_>| files.iter().any(|it| is_under(it, path));
                if changed.as_ref().is_none_or(is_affected) {
                    self.disarm_reference(referenced_by);
                }
            }
            self.report.committed.extend(changed.into_iter().flatten());
        }

        let anywhere = names::executable_config_names().flat_map(|name| {
            ["", "/**"].map(|inner| OsString::from(format!(":(glob,icase)**/{name}{inner}")))
        });
        let named = journal.named.iter().filter_map(|it| history.pathspec(it));
        match history.changes(&anywhere.chain(named).collect::<Vec<_>>(), RefScope::Local, &journal.git) {
            Some(changed) => (self.report.committed).extend(changed.into_iter().filter(|file| is_protected(file))),
            None => (self.report.notes).push(
                "git cannot tell what the command committed; look at `git replace` and `git fsck` before you check out or merge".into(),
            ),
        }
    }

    fn disarm_reference(&mut self, referenced_by: &ReferencedBy) {
        match referenced_by {
            ReferencedBy::Hook(hook) if hook.is_symlink() => self.disarm(hook),
            ReferencedBy::Hook(_) => {}
            ReferencedBy::Setting(file, key) => {
                self.disarm_settings(file, |setting| setting.key != *key)
            }
        }
    }

    /// Keeps only the settings that `stays` accepts, and saves the original file beside it.
    fn disarm_settings(&mut self, file: &Path, stays: impl Fn(&GitSetting) -> bool) {
        let Some(settings) = self.journal.git.read(file) else {
            return self.disarm(file);
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = settings.into_iter().partition(stays);
        if dropped.is_empty() {
            return;
        }
        // The subsection is left out of the report, since it may be a URL with a credential.
        let keys = dropped.iter().map(|setting| match setting.parts() {
            (section, Some(_), name) => format!("{section}.*.{name}"),
            (_, None, _) => setting.key.clone(),
        });
        let keys = Vec::from_iter(BTreeSet::from_iter(keys));
        let outcome = nofollow::rename_aside(file, names::DISARMED).and_then(|aside| {
            nofollow::replace(file, git::render(&kept).as_bytes())?;
            Ok(aside)
        });
        self.report.report_disarmed(file, keys.join(", "), outcome);
    }
}

fn is_harmless(folder: &Path, name: &str, git_folders: &BTreeSet<&Path>) -> bool {
    let Ok(content) = nofollow::read(&folder.join(name), git::MAX_CONFIG) else {
        return false;
    };
    match name {
        "commondir" if content == b"../..\n" => {
            (folder.ancestors().nth(2)).is_some_and(|common| git_folders.contains(common))
        }
        "commondir" => content == git::OWN_COMMONDIR.as_bytes(),
        // Grafts would hide commits from `check_commits`.
        "info/grafts" => content.is_empty(),
        "rebase-merge/git-rebase-todo" => {
            let lines = content.split(|&byte| byte == b'\n');
            let mut commands = lines.map(<[u8]>::trim_ascii_start);
            !commands.any(|command| command.starts_with(b"x") || command.starts_with(b"exec"))
        }
        // A merge strategy with a slash in its name is a program in the working tree.
        _ => !content.contains(&b'/'),
    }
}

/// A push to a folder runs that repository's hooks, and the state folder is never scanned.
fn may_lead_into(state_dir: &Path, git_folder: &Path, setting: &GitSetting) -> bool {
    let Some(path) = setting.local_remote() else {
        return false;
    };
    let top = git_folder.parent().filter(|_| git_folder.ends_with(".git"));
    let leads_there = |suffix: &&str| {
        let whole = top.unwrap_or(git_folder).join(format!("{path}{suffix}"));
        resolve(&whole).ok().is_none_or(|to| {
            to.real.starts_with(state_dir)
                || to.links.iter().any(|link| link.path.starts_with("/proc"))
        })
    };
    let mut names = Path::new(path).iter();
    // git expands `~` and decodes `%`, and a relative path differs from worktree to worktree.
    path.starts_with('~')
        || path.contains('%')
        || ["", ".git", "/.git"].iter().any(leads_there)
        || (state_dir.file_name())
            .is_some_and(|name| !path.starts_with('/') && names.any(|part| part == name))
}

/// Any other `core.worktree` would let a checkout overwrite an arbitrary folder of the user's.
fn is_submodules_tree(git_folder: &Path, setting: &GitSetting) -> bool {
    let names_it_back =
        |top: PathBuf| git::read_gitfile(&top.join(".git")).is_some_and(|to| to.real == git_folder);
    setting.key == "core.worktree"
        && resolve(&git_folder.join(&setting.value)).is_ok_and(|top| names_it_back(top.real))
}
