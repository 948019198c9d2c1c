//! Cleans up after a run, from its journal. If the run was killed, the next run does it.

mod disarm;
mod report;

use std::fs;
use std::path::Path;

use super::host_fs::stubs;
use super::journal::Journal;
use super::mount_request::{EXIT_RECORD, ExitRecord};
use super::protect::settings;
use super::state::run_folder::RunFolder;
use super::state::write_history::WriteHistory;
use crate::sandbox::display_path;
use disarm::Disarmer;
use report::CleanupReport;

/// The run's folder stays if something could not be disarmed, so that the next run tries again.
/// `after_kill` says that the journal is that of an earlier run, which was killed.
pub fn clean_up(run: RunFolder, state_dir: &Path, after_kill: bool) -> CleanupReport {
    let mut report = CleanupReport::default();
    if let Err(error) = replay_journal(&run, state_dir, after_kill, &mut report) {
        report.fail(&error.context(format!("cannot finish {}", display_path(&run.path))));
    }
    if !report.has_failed() {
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
    let layers = settings::layers_in_use(&journal.project, journal.started);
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
