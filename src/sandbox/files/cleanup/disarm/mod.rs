//! Disarms the files that no mount could keep the command from writing. Disarming renames a file to
//! `NAME.disarmed`, so nothing is lost.

mod repository;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::Metadata;
use std::path::Path;
use std::time::SystemTime;

use super::CleanupReport;
use crate::sandbox::files::host_fs::nofollow::{self, Folder};
use crate::sandbox::files::host_fs::resolve;
use crate::sandbox::files::journal::{FileVersion, Journal};
use crate::sandbox::files::mount_request::ExitRecord;
use crate::sandbox::files::scan::{EntryKind, FolderScan, ScannedEntry, is_cache};
use crate::sandbox::files::{git, names};

const MAX_COPY_DEPTH: usize = 16;

pub struct Disarmer<'a> {
    journal: &'a Journal,
    state_dir: &'a Path,
    layout: BTreeMap<&'a Path, bool>,
    /// Files created after this time are the user's.
    ended: Option<SystemTime>,
    replaced: BTreeSet<&'a Path>,
    report: &'a mut CleanupReport,
}

impl<'a> Disarmer<'a> {
    /// `after_kill` says that the user may have worked in the folders since the command ended.
    pub fn new(
        journal: &'a Journal,
        exit_record: Option<&'a ExitRecord>,
        after_kill: bool,
        state_dir: &'a Path,
        report: &'a mut CleanupReport,
    ) -> Self {
        // From a namespace of its own, the command can replace a file just as the user would.
        let trusted = exit_record.filter(|_| !journal.nested);
        let replaced = trusted.into_iter().flat_map(|record| &record.replaced);
        Self {
            journal,
            state_dir,
            layout: journal.layout(),
            ended: exit_record.filter(|_| after_kill).map(|it| it.ended),
            replaced: replaced.map(|path| &**path).collect(),
            report,
        }
    }

    pub fn run(mut self) -> anyhow::Result<()> {
        let scan = FolderScan {
            descends_into: &|path| self.layout.get(path) != Some(&false),
            restores_access: true,
            inodes: &HashSet::new(),
            is_cache: &|root| {
                self.journal.opened.contains(root) && is_cache(root, &self.journal.working)
            },
        };
        let roots = self.layout.iter().filter(|(_, writable)| **writable);
        let found = scan.run(roots.map(|(path, _)| *path))?;
        let git_folders = found.iter().filter(|it| it.kind == EntryKind::GitFolder);
        let git_folders: BTreeSet<_> = git_folders.map(|finding| &*finding.path).collect();
        // Deepest first, so that no rename invalidates a later path.
        for finding in found.iter().rev() {
            self.check(finding, &git_folders);
        }
        for path in &self.journal.named {
            self.check_path(path);
        }
        self.check_new_checkouts(&found);
        self.check_commits();
        Ok(())
    }

    fn check(&mut self, finding: &ScannedEntry, git_folders: &BTreeSet<&Path>) {
        let path = &*finding.path;
        match finding.kind {
            EntryKind::GitFolder => self.check_git_folder(path, git_folders),
            EntryKind::Secrets(_)
            | EntryKind::HardLink(_)
            | EntryKind::Socket
            | EntryKind::Unreadable => {}
            _ if !self.is_new(path) => {}
            EntryKind::Settings => self.disarm_settings_file(path),
            EntryKind::GitLink => self.disarm(path),
            EntryKind::GitFile => {
                let is_scanned = git::read_gitfile(path).is_some_and(|to| {
                    git_folders.contains(&*to.real)
                        && !to.links.iter().any(|link| self.was_writable(&link.path))
                });
                // uv marks its cache with an empty `.git` file.
                if !is_scanned && !is_blank(path) {
                    self.disarm(path);
                }
            }
            EntryKind::StateLink => {
                if resolve(path).is_ok_and(|to| to.real.starts_with(self.state_dir)) {
                    self.disarm(path);
                }
            }
            EntryKind::TooDeep => {
                let outcome = Folder::open(path).and_then(|folder| folder.set_mode(0));
                self.report.made_unreadable(path, outcome);
            }
        }
    }

    fn check_path(&mut self, path: &Path) {
        let Ok(resolved) = resolve(path) else { return };
        let links = resolved.links.into_iter().map(|link| link.path);
        if !self.journal.opened.contains(path)
            && let Some(new) = links.chain([resolved.real]).find(|path| self.is_new(path))
        {
            self.disarm_settings_file(&new);
        }
    }

    fn disarm_settings_file(&mut self, path: &Path) {
        let journal = self.journal;
        let was_there = journal.covered.iter().any(|(known, _)| **known == *path);
        let asks_first =
            names::matches_any(names::PROMPTS_FIRST, path.file_name().unwrap_or_default());
        let was_the_users = was_there && !journal.stubs.iter().any(|stub| **stub == *path);
        if is_blank(path) || (was_the_users && asks_first) || self.is_the_users_copy(path) {
            return;
        }
        match self.replaced.contains(path) {
            true => drop(self.report.replaced.insert(path.into())),
            false => self.disarm(path),
        }
    }

    /// Whether `path`, in a new worktree or clone, is a copy of the user's own file.
    fn is_the_users_copy(&self, path: &Path) -> bool {
        let mut tops = path.ancestors().skip(1);
        let relative = tops
            .find(|top| top.join(".git").exists())
            .and_then(|top| path.strip_prefix(top).ok());
        let (Some(top), Some(relative)) = (&self.journal.top, relative) else {
            return false;
        };
        let original = top.join(relative);
        !self.was_writable(&original) && is_part_of(path, &original, 0)
    }

    fn disarm(&mut self, path: &Path) {
        let outcome = nofollow::rename_aside(path, names::DISARMED);
        self.report.report_disarmed(path, String::new(), outcome);
    }

    /// Whether the command may have created or changed `path`.
    fn is_new(&self, path: &Path) -> bool {
        let is_unprotected = |path: &Path| self.journal.opened.contains(path);
        let hooks = path.parent().filter(|folder| folder.ends_with("hooks"));
        self.was_writable(path)
            && !is_unprotected(path)
            && !hooks.is_some_and(is_unprotected)
            && nofollow::metadata(path).is_ok_and(|found| {
                !self.journal.unchanged.contains(&FileVersion::of(&found))
                    && !self.is_after_the_end(&found)
            })
    }

    fn was_writable(&self, path: &Path) -> bool {
        path.ancestors().find_map(|path| self.layout.get(path)) == Some(&true)
    }

    fn is_after_the_end(&self, found: &Metadata) -> bool {
        matches!((found.created(), self.ended), (Ok(created), Some(ended)) if created > ended)
    }
}

/// Whether `path` is an empty folder, an empty file or `{}`, as a stub is.
fn is_blank(path: &Path) -> bool {
    match Folder::open(path) {
        Ok(folder) => folder.entries().is_ok_and(|entries| entries.is_empty()),
        Err(_) => {
            nofollow::read(path, 8).is_ok_and(|content| matches!(content.trim_ascii(), b"" | b"{}"))
        }
    }
}

/// Whether `copy` holds nothing but regular files that `original` has too.
fn is_part_of(copy: &Path, original: &Path, depth: usize) -> bool {
    let read = |path| nofollow::read(path, git::MAX_CONFIG).ok();
    match nofollow::entries(copy) {
        Ok(entries) => {
            let mut names = entries.iter().map(|entry| &entry.name);
            depth < MAX_COPY_DEPTH
                && names.all(|name| is_part_of(&copy.join(name), &original.join(name), depth + 1))
        }
        Err(_) => read(copy).is_some_and(|content| Some(content) == read(original)),
    }
}
