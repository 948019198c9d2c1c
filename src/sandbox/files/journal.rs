//! The journal records the state of the command's folders before it runs. It is saved before the
//! command starts, so that a later run can clean up after one that was killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::git::commits::RefSnapshot;
use super::git::exclude::Exclusion;
use super::git::private_config::PrivateConfig;
use super::git::{Checkout, GitProgram, GitSetting, SourcedSetting};
use super::host_fs::{RawPath, nofollow, resolve};
use super::names::matches_any;
use super::plan::{Mount, MountPlan};
use super::scan::{EntryKind, ScannedEntry};
use super::state::RunFolder;

const FILE: &str = "journal.json";

/// The files in a git directory, apart from hooks, that can make git run a program.
pub const GIT_FILES: [&str; 7] = [
    "commondir",
    "config",
    "config.worktree",
    "info/grafts",
    "rebase-merge/git-rebase-todo",
    "rebase-merge/strategy",
    "sequencer/opts",
];

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub started: SystemTime,
    pub working: RawPath,
    /// The top of its repository's working tree.
    pub top: Option<RawPath>,
    /// This working folder's part of the state folder.
    pub project: RawPath,
    pub git: GitProgram,
    pub nested: bool,
    /// Each of the sandbox's mounts, and whether the command can write the host's files there.
    pub mounts: Vec<(RawPath, bool)>,
    /// The paths that the user named with `--write`.
    pub opened: BTreeSet<RawPath>,
    /// The paths that were overmounted to keep the command from changing them.
    pub covered: Vec<(RawPath, FileIdentity)>,
    /// Paths that are obeyed outside, to be checked at exit even if no list has their names.
    pub named: BTreeSet<RawPath>,
    /// The working trees that existed at the start. Their settings contributed to `named`.
    pub checkouts: BTreeSet<RawPath>,
    /// The versions of the relevant files at the start.
    pub unchanged: BTreeSet<FileVersion>,
    /// Digests of the potentially harmful settings that repositories had at the start.
    pub allowed: BTreeSet<String>,
    /// Each file that git runs or obeys, with the hook or setting that refers to it.
    pub triggers: Vec<(RawPath, ReferencedBy)>,
    pub history: Option<RefSnapshot>,
    pub configs: Vec<PrivateConfig>,
    pub stubs: Vec<RawPath>,
    pub exclusion: Option<Exclusion>,
}

#[derive(Serialize, Deserialize)]
pub enum ReferencedBy {
    Hook(RawPath),
    /// A config file and a key in it.
    Setting(RawPath, String),
}

/// An inode and its birth time, which tell a file from a later one with the same name.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct FileIdentity(u64, Option<SystemTime>);

/// An inode and its ctime, which no command can set.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileVersion(u64, i64, i64);

impl FileIdentity {
    pub fn of(found: &Metadata) -> Self {
        Self(found.ino(), found.created().ok())
    }
}

impl FileVersion {
    pub fn of(found: &Metadata) -> Self {
        Self(found.ino(), found.ctime(), found.ctime_nsec())
    }
}

impl Journal {
    pub fn new(plan: &MountPlan, project: &Path, nested: bool) -> Self {
        let is_writable =
            |(path, mount): (&PathBuf, &Mount)| (path.into(), *mount == Mount::ReadWrite);
        Self {
            started: SystemTime::now(),
            working: (&plan.working).into(),
            top: plan.repository.as_ref().map(|found| (&found.top).into()),
            project: project.into(),
            git: plan.git.clone(),
            nested,
            mounts: plan.mounts.iter().map(is_writable).collect(),
            opened: plan.unprotected.iter().map(Into::into).collect(),
            covered: Vec::new(),
            named: BTreeSet::new(),
            checkouts: BTreeSet::new(),
            unchanged: BTreeSet::new(),
            allowed: BTreeSet::new(),
            triggers: Vec::new(),
            history: None,
            configs: Vec::new(),
            stubs: Vec::new(),
            exclusion: None,
        }
    }

    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        let writable = self.mounts.iter().filter(|(_, writable)| *writable);
        writable.map(|(path, _)| &**path)
    }

    /// Records the existing files that the cleanup would otherwise attribute to the command.
    pub fn record_existing(
        &mut self,
        found: &[ScannedEntry],
        covered: impl Iterator<Item = PathBuf>,
    ) {
        let mut paths = Vec::new();
        for finding in found {
            paths.push(finding.path.clone());
            if finding.kind == EntryKind::GitFolder {
                paths.extend(GIT_FILES.map(|name| finding.path.join(name)));
                paths.extend(hooks(&finding.path));
            }
            if let Some(checkout) = Checkout::of(finding) {
                self.checkouts.insert(checkout.top.into());
            }
        }
        for resolved in self.named.iter().flat_map(|path| resolve(path)) {
            paths.extend(resolved.links.into_iter().map(|link| link.path));
            paths.push(resolved.real);
        }
        for found in paths.iter().flat_map(|path| nofollow::metadata(path)) {
            self.unchanged.insert(FileVersion::of(&found));
        }
        for path in covered {
            if let Ok(found) = nofollow::metadata(&path) {
                self.covered.push((path.into(), FileIdentity::of(&found)));
            }
        }
    }

    pub fn allow_settings<'a>(
        &mut self,
        git_folder: &Path,
        settings: impl Iterator<Item = &'a SourcedSetting>,
    ) {
        let active = settings
            .filter(|(_, setting)| !setting.is_harmless() || setting.local_remote().is_some());
        self.allowed
            .extend(active.map(|(_, setting)| setting_digest(git_folder, setting)));
    }

    pub fn had_setting(&self, git_folder: &Path, setting: &GitSetting) -> bool {
        self.allowed.contains(&setting_digest(git_folder, setting))
    }

    /// For each mount, and each overmount that stayed in place, whether the command could write
    /// there.
    pub fn layout(&self) -> BTreeMap<&Path, bool> {
        let mut layout: BTreeMap<_, _> = (self.mounts.iter())
            .map(|(path, writable)| (&**path, *writable))
            .collect();
        for (path, identity) in &self.covered {
            if nofollow::metadata(path).is_ok_and(|found| FileIdentity::of(&found) == *identity) {
                layout.insert(path, false);
            }
        }
        layout.extend(self.opened.iter().map(|path| (&**path, true)));
        layout
    }

    pub fn save(&self, run: &RunFolder) -> io::Result<()> {
        nofollow::replace(&run.path.join(FILE), &serde_json::to_vec(self)?)
    }

    pub fn remove(run: &RunFolder) -> io::Result<()> {
        fs::remove_file(run.path.join(FILE))
    }

    /// Returns `None` if the command never started.
    pub fn load(run: &RunFolder) -> io::Result<Option<Self>> {
        match fs::read(run.path.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            saved => Ok(Some(serde_json::from_slice(&saved?)?)),
        }
    }
}

pub fn hooks(git_folder: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = git_folder.join("hooks");
    (nofollow::entries(&folder).unwrap_or_default().into_iter())
        .filter(|entry| !matches_any(&["*.sample", "*.disarmed"], &entry.name))
        .map(move |entry| folder.join(entry.name))
}

/// The journal stores a digest, since a setting may hold a credential.
fn setting_digest(git_folder: &Path, setting: &GitSetting) -> String {
    let GitSetting { key, value } = setting;
    let text = format!("{}\0{key}\0{value}", git_folder.display());
    hex::encode(digest(&SHA256, text.as_bytes()))
}
