//! The sweep's checks of repositories.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::super::git::commits::Refs;
use super::super::git::{self, Setting};
use super::super::journal::{self, Trigger};
use super::super::repositories::Checkout;
use super::super::resolve::resolve;
use super::super::survey::Finding;
use super::super::{names, nofollow};
use super::Sweep;

impl Sweep<'_> {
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
                    journal.had(folder, setting)
                        || is_submodules_tree(folder, setting)
                        || (setting.is_inert() && !may_lead_into(state_dir, folder, setting))
                });
            }
        }
    }

    /// After a killed run, the user's git may have saved the settings of a repository that the
    /// command made, with all that it put in them.
    fn was_rewritten_since(&self, folder: &Path) -> bool {
        let mut known = self.journal.checkouts.iter();
        self.ended.is_some()
            && self.was_writable(folder)
            && !known.any(|top| folder == &**top || folder == top.join(".git"))
            && nofollow::metadata(folder).is_ok_and(|found| !self.is_after_the_end(&found))
    }

    /// A hooks path is relative to each working tree, so the user's own setting arms a new one.
    pub(super) fn check_new_checkouts(&mut self, found: &[Finding]) {
        let journal = self.journal;
        let checkouts = found.iter().filter_map(Checkout::of);
        for checkout in checkouts.filter(|checkout| !journal.checkouts.contains(&*checkout.top)) {
            let outer = journal.git.outer_settings(&checkout.top);
            for (file, setting) in checkout.settings(&outer, &journal.git) {
                for named in setting.named(&file, &checkout.top) {
                    if named.path().exists() && !checkout.top.starts_with(named.path()) {
                        self.check_named(named.path());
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
        let is_closed = |path: &Path| {
            !path
                .ancestors()
                .any(|path| journal.opened.contains(path) && !journal.working.starts_with(path))
        };
        let triggers = journal
            .triggers
            .iter()
            .filter(|(path, _)| is_closed(path) && history.pathspec(path).is_some());
        let obeyed: Vec<_> = triggers
            .clone()
            .filter_map(|(path, _)| history.pathspec(path))
            .collect();
        if !obeyed.is_empty() {
            let changed = history.changes(&obeyed, Refs::All, &journal.git);
            let is_under = |file: &PathBuf, path: &Path| {
                Path::new(&file.as_os_str().to_ascii_lowercase())
                    .starts_with(path.as_os_str().to_ascii_lowercase())
            };
            for (path, trigger) in triggers {
                if changed
                    .as_ref()
                    .is_none_or(|changed| changed.iter().any(|file| is_under(file, path)))
                {
                    self.disarm_trigger(trigger);
                }
            }
            self.report.committed.extend(changed.into_iter().flatten());
        }

        let anywhere = names::obeyed().flat_map(|name| {
            ["", "/**"].map(|inner| OsString::from(format!(":(glob,icase)**/{name}{inner}")))
        });
        let named = journal
            .named
            .iter()
            .filter_map(|path| history.pathspec(path));
        match history.changes(&anywhere.chain(named).collect::<Vec<_>>(), Refs::Local, &journal.git) {
            Some(changed) => (self.report.committed).extend(changed.into_iter().filter(|file| is_closed(file))),
            None => (self.report.notes).push(
                "git cannot tell what the command committed; look at `git replace` and `git fsck` before you check out or merge".into(),
            ),
        }
    }

    fn disarm_trigger(&mut self, trigger: &Trigger) {
        match trigger {
            Trigger::Hook(hook) if hook.is_symlink() => self.disarm(hook),
            Trigger::Hook(_) => {}
            Trigger::Setting(file, key) => {
                self.disarm_settings(file, |setting| setting.key != *key)
            }
        }
    }

    /// The file keeps the settings that `stays` accepts, and the whole of it is saved beside it.
    fn disarm_settings(&mut self, file: &Path, stays: impl Fn(&Setting) -> bool) {
        let Some(settings) = self.journal.git.read(file) else {
            return self.disarm(file);
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = settings.into_iter().partition(stays);
        if dropped.is_empty() {
            return;
        }
        // A subsection may be a URL with a login.
        let keys = dropped.iter().map(|setting| match setting.parts() {
            (section, Some(_), name) => format!("{section}.*.{name}"),
            (_, None, _) => setting.key.clone(),
        });
        let keys = keys
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>();
        let outcome = nofollow::set_aside(file, names::DISARMED).and_then(|aside| {
            nofollow::replace(file, git::render(&kept).as_bytes())?;
            Ok(aside)
        });
        self.report.disarmed(file, keys.join(", "), outcome);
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
        // It would hide commits from `check_commits`.
        "info/grafts" => content.is_empty(),
        "rebase-merge/git-rebase-todo" => {
            let mut commands = content
                .split(|&byte| byte == b'\n')
                .map(<[u8]>::trim_ascii_start);
            !commands.any(|command| command.starts_with(b"x") || command.starts_with(b"exec"))
        }
        // A merge strategy with a slash in its name is a program in the working tree.
        _ => !content.contains(&b'/'),
    }
}

/// A push to a folder runs that repository's hooks, and those in the state folder are never swept.
fn may_lead_into(state_dir: &Path, git_folder: &Path, setting: &Setting) -> bool {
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
    // git expands and decodes these, and from another worktree a path means another folder.
    path.starts_with('~')
        || path.contains('%')
        || ["", ".git", "/.git"].iter().any(leads_there)
        || (state_dir.file_name())
            .is_some_and(|name| !path.starts_with('/') && names.any(|part| part == name))
}

/// `core.worktree` elsewhere would have a checkout write over any folder of the user's.
fn is_submodules_tree(git_folder: &Path, setting: &Setting) -> bool {
    let names_it_back = |top: PathBuf| {
        git::folder_named_by(&top.join(".git")).is_some_and(|to| to.real == git_folder)
    };
    setting.key == "core.worktree"
        && resolve(&git_folder.join(&setting.value)).is_ok_and(|top| names_it_back(top.real))
}
