//! Polls a policy's files, and tells which have stopped changing: half a file can be a valid, wider
//! policy. Contents are compared, since file watchers miss the symlink swaps of Kubernetes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;

use crate::config::{Digest, InputFile, PolicyInputs};

const POLL: Duration = Duration::from_millis(500);
const DEBOUNCE: Duration = Duration::from_secs(1);
/// A team's file can do no more than it was given, so it waits less.
const POLL_WITH_TEAMS: Duration = Duration::from_millis(200);
const DEBOUNCE_FOR_TEAMS: Duration = Duration::from_millis(400);
/// After SIGHUP, whose sender vouches that the files are complete.
pub const DEBOUNCE_AFTER_SIGHUP: Duration = Duration::from_millis(100);

pub type SettledFiles = BTreeMap<PathBuf, Digest>;

pub struct FileWatch {
    /// What the last attempt to load has read.
    used: PolicyInputs,
    /// Each file at the last poll, and when a poll last found it changed.
    seen: BTreeMap<PathBuf, (InputFile, Option<Instant>)>,
}

impl FileWatch {
    pub fn new(used: PolicyInputs) -> Self {
        let seen = BTreeMap::new();
        Self { used, seen }
    }

    pub fn interval(&self) -> Duration {
        if self.used.has_teams() {
            POLL_WITH_TEAMS
        } else {
            POLL
        }
    }

    pub async fn poll(&mut self) {
        let used = self.used.clone();
        let Ok(now) = spawn_blocking(move || used.read_again()).await else {
            return;
        };
        let before = std::mem::take(&mut self.seen);
        for (path, &file) in now.files() {
            let used = self.used.files().get(path).map(|&file| (file, None));
            let changed_at = match before.get(path).copied().or(used) {
                Some((old, changed_at)) if old.digest == file.digest => changed_at,
                _ => Some(Instant::now()),
            };
            self.seen.insert(path.clone(), (file, changed_at));
        }
    }

    /// `None` while a file other than a team's is changing. One team's edits hold up no other.
    pub fn settled(&self, is_requested: bool) -> Option<SettledFiles> {
        let mut settled = SettledFiles::new();
        for (path, (file, changed_at)) in &self.seen {
            let wait = match (is_requested, file.is_teams) {
                (true, _) => DEBOUNCE_AFTER_SIGHUP,
                (false, true) => DEBOUNCE_FOR_TEAMS,
                (false, false) => DEBOUNCE,
            };
            if changed_at.is_none_or(|at| at.elapsed() >= wait) {
                settled.insert(path.clone(), file.digest);
            } else if !file.is_teams {
                return None;
            }
        }
        Some(settled)
    }

    pub fn has_changed(&self, settled: &SettledFiles) -> bool {
        let used = |path| self.used.files().get(path).map(|file| file.digest);
        (settled.iter()).any(|(path, digest)| used(path) != Some(*digest))
    }

    pub fn loaded(&mut self, used: PolicyInputs) {
        self.used = used;
    }

    /// A load failed on these contents, so they are no longer a change.
    pub fn failed_on(&mut self, settled: &SettledFiles) {
        let seen = self
            .seen
            .iter()
            .filter(|(path, _)| settled.contains_key(*path));
        seen.for_each(|(path, (file, _))| self.used.set(path, *file));
    }
}

/// Whether a file other than a team's changed between the poll and the load.
pub fn was_overtaken(used: &PolicyInputs, settled: &SettledFiles) -> bool {
    let differs =
        |(path, file): (_, &InputFile)| settled.get(path).is_some_and(|it| *it != file.digest);
    used.files()
        .iter()
        .filter(|(_, file)| !file.is_teams)
        .any(differs)
}
