//! The end of a run, done from its journal: by that run, or by the next if it was killed.

use std::fs;
use std::path::Path;

use super::journal::Journal;
use super::orders::{EPILOGUE, Epilogue};
use super::report::Report;
use super::run_folder::RunFolder;
use super::sweep::Sweep;
use super::written::Written;
use super::{settings, shown, stubs};

/// The run's folder stays if something could not be disarmed, so that the next run tries again.
pub fn clean_up(run: RunFolder, state_dir: &Path, is_late: bool) -> Report {
    let mut report = Report::default();
    let swept = Journal::load(&run).map_err(Into::into).and_then(|journal| {
        journal.map_or(Ok(()), |journal| {
            sweep(&journal, &run, state_dir, is_late, &mut report)
        })
    });
    if let Err(error) = swept {
        report.fail(&error.context(format!("cannot finish {}", shown(&run.path))));
    }
    if !report.has_failed() {
        // First, since the command can leave more in the folder than can be removed.
        let _ = Journal::remove(&run);
        let _ = run.remove();
    }
    report
}

fn sweep(
    journal: &Journal,
    run: &RunFolder,
    state_dir: &Path,
    is_late: bool,
    report: &mut Report,
) -> anyhow::Result<()> {
    report.working = journal.working.to_path_buf();
    let epilogue = fs::read(run.path.join(EPILOGUE)).unwrap_or_default();
    let epilogue: Option<Epilogue> = serde_json::from_slice(&epilogue).ok();
    let swept = Sweep::new(journal, epilogue.as_ref(), is_late, state_dir, report).run();

    let unsaved = journal
        .configs
        .iter()
        .filter(|config| !config.save(&journal.git));
    if unsaved.count() > 0 {
        report
            .notes
            .push("not all of the command's changes to git's settings could be saved".into());
    }
    let in_use = journal
        .stubs
        .iter()
        .filter(|stub| !stubs::release(stub))
        .count();
    if let Some(exclusion) = journal.exclusion.as_ref().filter(|_| in_use == 0) {
        let _ = exclusion.remove();
    }
    let layers = settings::layers_in_use(&journal.project, journal.started);
    if !layers.is_empty() {
        report.notes.push(format!(
            "what the command wrote in {} holds only in the sandbox, and is kept in {}",
            layers.join(", "),
            shown(&journal.project)
        ));
    }
    for folder in journal.writable() {
        let _ = Written::new(state_dir).end(folder);
    }
    swept
}
