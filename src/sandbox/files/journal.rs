//! What was in the command's folders before it ran. It is saved before the command starts, so that a
//! later run can do the sweep for one that was killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::git::commits::History;
use super::git::exclude::Exclusion;
use super::git::private_config::PrivateConfig;
use super::git::{Git, Setting, Sourced};
use super::nofollow::{self, Folder};
use super::orders::RawPath;
use super::run_folder::RunFolder;
use super::survey::{Finding, Kind};
use super::view::{Mount, View};

const FILE: &str = "journal.json";

/// The files in a repository's own folder, apart from hooks, that can make git run something.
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
    pub git: Git,
    pub nested: bool,
    /// Each of the sandbox's mounts, and whether the command can write the host's files there.
    pub mounts: Vec<(RawPath, bool)>,
    /// What the user named with `--write`.
    pub opened: BTreeSet<RawPath>,
    pub covered: Vec<(RawPath, Identity)>,
    pub named: BTreeSet<RawPath>,
    /// The working trees whose settings are behind `named`.
    pub checkouts: BTreeSet<RawPath>,
    pub unchanged: BTreeSet<Version>,
    /// Digests of the settings that repositories had and that could do harm.
    pub allowed: BTreeSet<String>,
    /// For a file that git runs or obeys, what makes it do so.
    pub triggers: Vec<(RawPath, Trigger)>,
    pub history: Option<History>,
    pub configs: Vec<PrivateConfig>,
    pub stubs: Vec<RawPath>,
    pub exclusion: Option<Exclusion>,
}

#[derive(Serialize, Deserialize)]
pub enum Trigger {
    Hook(RawPath),
    /// A file and a key in it.
    Setting(RawPath, String),
}

/// Tells one file from the next that has its name.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Identity(u64, Option<SystemTime>);

/// An inode and the time of its last change, which no command can set.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(u64, i64, i64);

impl Identity {
    pub fn of(found: &Metadata) -> Self {
        Self(found.ino(), found.created().ok())
    }
}

impl Version {
    pub fn of(found: &Metadata) -> Self {
        Self(found.ino(), found.ctime(), found.ctime_nsec())
    }
}

impl Journal {
    pub fn new(view: &View, project: &Path, nested: bool) -> Self {
        let mounts = view
            .mounts
            .iter()
            .map(|(path, mount)| (path.into(), *mount == Mount::Write));
        Self {
            started: SystemTime::now(),
            working: (&view.working).into(),
            top: view.repository.as_ref().map(|found| (&found.top).into()),
            project: project.into(),
            git: view.git.clone(),
            nested,
            mounts: mounts.collect(),
            opened: view.opened.iter().map(Into::into).collect(),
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

    /// Notes everything that the sweep would otherwise take for the command's.
    pub fn note(&mut self, found: &[Finding], covered: impl Iterator<Item = PathBuf>) {
        let mut paths = Vec::new();
        for finding in found {
            paths.push(finding.path.clone());
            if finding.kind == Kind::GitFolder {
                paths.extend(GIT_FILES.map(|name| finding.path.join(name)));
                paths.extend(hooks(&finding.path));
            }
            self.checkouts.extend(
                super::repositories::Checkout::of(finding).map(|checkout| checkout.top.into()),
            );
        }
        for resolved in self
            .named
            .iter()
            .filter_map(|path| super::resolve::resolve(path).ok())
        {
            paths.extend(resolved.links.into_iter().map(|link| link.path));
            paths.push(resolved.real);
        }
        let present = paths
            .iter()
            .filter_map(|path| nofollow::metadata(path).ok());
        self.unchanged
            .extend(present.map(|found| Version::of(&found)));
        let identified =
            |path: PathBuf| Some((Identity::of(&nofollow::metadata(&path).ok()?), path));
        self.covered.extend(
            covered
                .filter_map(identified)
                .map(|(identity, path)| (path.into(), identity)),
        );
    }

    pub fn allow<'a>(&mut self, git_folder: &Path, settings: impl Iterator<Item = &'a Sourced>) {
        let active =
            settings.filter(|(_, setting)| !setting.is_inert() || setting.local_remote().is_some());
        self.allowed
            .extend(active.map(|(_, setting)| setting_digest(git_folder, setting)));
    }

    pub fn had(&self, git_folder: &Path, setting: &Setting) -> bool {
        self.allowed.contains(&setting_digest(git_folder, setting))
    }

    /// For each mount, and each cover that has held, whether the command could write there.
    pub fn layout(&self) -> BTreeMap<&Path, bool> {
        let mut layout: BTreeMap<_, _> = (self.mounts.iter())
            .map(|(path, writable)| (&**path, *writable))
            .collect();
        for (path, identity) in &self.covered {
            if nofollow::metadata(path).is_ok_and(|found| Identity::of(&found) == *identity) {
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

    /// None if the command never started.
    pub fn load(run: &RunFolder) -> io::Result<Option<Self>> {
        match fs::read(run.path.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            saved => Ok(Some(serde_json::from_slice(&saved?)?)),
        }
    }
}

pub fn hooks(git_folder: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = git_folder.join("hooks");
    let entries = Folder::open(&folder).and_then(|folder| folder.entries());
    (entries.unwrap_or_default().into_iter())
        .filter(|entry| !super::names::is_among(&["*.sample", "*.disarmed"], &entry.name))
        .map(move |entry| folder.join(entry.name))
}

/// A setting may hold a login, which the journal should not.
fn setting_digest(git_folder: &Path, setting: &Setting) -> String {
    let text = format!(
        "{}\0{}\0{}",
        git_folder.display(),
        setting.key,
        setting.value
    );
    hex::encode(digest(&SHA256, text.as_bytes()))
}
