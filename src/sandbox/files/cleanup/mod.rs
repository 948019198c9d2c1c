//! Cleans up after a run, from its journal. If the run was killed, the next run does it.

mod disarm;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::host_fs::stubs;
use super::journal::Journal;
use super::mount_request::{EXIT_RECORD, ExitRecord};
use super::names::{self, SETTINGS_FOLDERS};
use super::state::RunFolder;
use super::state::write_history::WriteHistory;
use crate::common::text::{printable, truncate};
use crate::sandbox::display_path;
use disarm::Disarmer;

/// Files that agents write for their own use, which are not worth a message.
const AGENT_INTERNAL: &[&str] = &[
    ".gitignore",
    "*.local.json",
    "*.lock",
    "node_modules",
    "package*.json",
    "worktrees",
];

/// Limits on the output, since the command controls the number of files and their names.
const MAX_LISTED: usize = 50;
const MAX_NAME: usize = 300;

/// The run's folder stays if something could not be disarmed, so that the next run tries again.
/// `after_kill` says that the journal is that of an earlier run, which was killed.
pub fn clean_up(run: RunFolder, state_dir: &Path, after_kill: bool) -> CleanupReport {
    let mut report = CleanupReport::default();
    if let Err(error) = replay_journal(&run, state_dir, after_kill, &mut report) {
        let failure = format!("cannot finish {}: {error:#}", display_path(&run.path));
        report.failed.push(failure);
    }
    if report.failed.is_empty() {
        // The journal goes first, since the command can leave files that cannot be removed.
        let _ = Journal::remove(&run);
        let _ = run.remove();
    }
    report
}

fn replay_journal(
    run: &RunFolder,
    state_dir: &Path,
    after_kill: bool,
    report: &mut CleanupReport,
) -> anyhow::Result<()> {
    let Some(journal) = &Journal::load(run)? else {
        return Ok(());
    };
    report.working = journal.working.to_path_buf();
    let exit_record = fs::read(run.path.join(EXIT_RECORD)).unwrap_or_default();
    let exit_record: Option<ExitRecord> = serde_json::from_slice(&exit_record).ok();
    let disarmed =
        Disarmer::new(journal, exit_record.as_ref(), after_kill, state_dir, report).run();

    let mut all_saved = true;
    for config in &journal.configs {
        all_saved &= config.save(&journal.git);
    }
    if !all_saved {
        let note = "not all of the command's changes to git's settings could be saved";
        report.notes.push(note.into());
    }
    let mut all_released = true;
    for stub in &journal.stubs {
        all_released &= stubs::release(stub);
    }
    if let Some(exclusion) = journal.exclusion.as_ref().filter(|_| all_released) {
        let _ = exclusion.remove();
    }
    let layers = layers_in_use(&journal.project, journal.started);
    if !layers.is_empty() {
        report.notes.push(format!(
            "what the command wrote in {} holds only in the sandbox, and is kept in {}",
            layers.join(", "),
            display_path(&journal.project)
        ));
    }
    for folder in journal.writable() {
        let _ = WriteHistory::new(state_dir).end(folder);
    }
    disarmed
}

/// The messages that tell the user what the cleanup found and did.
#[derive(Default)]
pub struct CleanupReport {
    /// Paths are shown relative to this.
    pub working: PathBuf,
    disarmed: Vec<String>,
    failed: Vec<String>,
    pub replaced: BTreeSet<PathBuf>,
    pub committed: BTreeSet<PathBuf>,
    pub notes: Vec<String>,
}

impl CleanupReport {
    /// `keys` lists the settings that were removed. It is empty if the whole file was disarmed.
    pub fn report_disarmed(&mut self, path: &Path, keys: String, outcome: io::Result<PathBuf>) {
        let name = match &*keys {
            "" => self.name(path),
            keys => {
                let keys = printable(truncate(keys, MAX_NAME));
                format!("{keys} in {}", self.name(path))
            }
        };
        match outcome {
            Ok(aside) => (self.disarmed).push(format!("{name}, kept as {}", self.name(&aside))),
            // Another run has disarmed it first.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.failed.push(format!("{name}: {error}")),
        }
    }

    pub fn made_unreadable(&mut self, path: &Path, outcome: io::Result<()>) {
        let name = self.name(path);
        match outcome {
            Ok(()) => (self.disarmed).push(format!("{name}, too deep to search, has mode 000 now")),
            Err(error) => self.failed.push(format!("{name}: {error}")),
        }
    }

    /// Each is one message, which may have several lines.
    pub fn messages(&self) -> Vec<String> {
        let names = |paths: &BTreeSet<PathBuf>| paths.iter().map(|path| self.name(path)).collect();
        let lists: [(&str, Vec<String>); 4] = [
            (
                "NOT DISARMED; check these before you use git or an editor here:",
                self.failed.clone(),
            ),
            (
                "disarmed, since it could have run outside the sandbox (`--write PATH` allows it):",
                self.disarmed.clone(),
            ),
            (
                "protected files were committed or staged; read them before you check out or merge:",
                names(&self.committed),
            ),
            (
                "replaced during the run, and so unprotected for a moment; check that it is as you saved it:",
                names(&self.replaced),
            ),
        ];
        let mut messages = Vec::new();
        for (title, mut items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
            let rest = items.len().saturating_sub(MAX_LISTED);
            items.truncate(MAX_LISTED);
            items.extend((rest > 0).then(|| format!("and {rest} more")));
            messages.push(format!("{title}\n  {}", items.join("\n  ")));
        }
        [messages, self.notes.clone()].concat()
    }

    fn name(&self, path: &Path) -> String {
        let relative = path.strip_prefix(&self.working).unwrap_or(path);
        truncate(&display_path(relative), MAX_NAME).into()
    }
}

/// The names of the settings folders in whose writable layer the command has written since `since`.
fn layers_in_use(project: &Path, since: std::time::SystemTime) -> Vec<&'static str> {
    let is_new = |entry: fs::DirEntry| {
        let modified = entry.metadata().and_then(|found| found.modified());
        !names::matches_any(AGENT_INTERNAL, &entry.file_name())
            && modified.is_ok_and(|time| time >= since)
    };
    let is_in_use =
        |name: &&str| fs::read_dir(project.join(name)).is_ok_and(|all| all.flatten().any(is_new));
    SETTINGS_FOLDERS.iter().copied().filter(is_in_use).collect()
}
